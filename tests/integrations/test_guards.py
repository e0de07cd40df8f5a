"""The guards know the libraries' modules and classes by name, so each name is tried here.

Accelerate's dispatcher needs real ranks, and is in test_huggingface.py.
"""

import pytest
from accelerate import data_loader
from torch.utils.data import ChainDataset
from transformers import trainer_pt_utils

import chunkdata as cd
from tests.integrations.lightning_job import Module, make_trainer
from tests.integrations.training import evaluation_loss, make_loader
from tests.support.data import real_tokens


@pytest.mark.parametrize("library", [data_loader, trainer_pt_utils])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_ranks_share_is_not_sharded_again(library, is_wrapped):
    reader = cd.SequenceReader(list(range(8)))
    dataset = cd.ChunkDataset(cd.DistributedChunkSampler(2, 0, len(reader)), reader)
    dataset = ChainDataset([dataset]) if is_wrapped else dataset
    with pytest.raises(cd.ChunkDataError, match="only 1 sample in 2"):
        list(library.IterableDatasetShard(dataset, num_processes=2))


class Sized(cd.ChunkLoader):
    """Lightning takes its first batch in another of its loops."""

    def __len__(self):
        return 3


@pytest.mark.parametrize("kind", [cd.ChunkLoader, Sized])
def test_a_bare_loader_is_refused_for_fitting(folder, kind):
    with pytest.raises(RuntimeError) as caught:
        make_trainer(max_epochs=1).fit(Module(), kind(make_loader(folder).dataset, 2))
    # Lightning's teardown may raise an error of its own on top.
    assert "reads a batch ahead" in str(caught.value)


def test_a_bare_loader_may_be_validated_on(folder):
    module = Module()
    (metrics,) = make_trainer().validate(module, make_loader(folder, "best_fit"))
    expected = evaluation_loss(module.model.state_dict())
    assert metrics["val_loss"] == pytest.approx(expected, rel=1e-5)


class Predicting(Module):
    def predict_step(self, batch):
        return real_tokens(batch)


@pytest.mark.parametrize("loop", ["validate", "predict"])
def test_a_bare_loader_is_evaluated_on_the_same_rows_each_time(folder, loop):
    trainer, loader = (
        make_trainer(limit_val_batches=2, limit_predict_batches=2),
        make_loader(folder),
    )
    first, second = (getattr(trainer, loop)(Predicting(), loader) for _ in range(2))
    assert first and first == second
