"""LossBySource. A target's loss is a function of its id, so the documents give each mean."""

import json
import math
import random

import pytest
import torch

import chunkdata as cd
from tests.support.torchrun import torchrun

_draw = random.Random(0)
DOCUMENTS = {
    "web": [[_draw.randrange(1, 100) for _ in range(_draw.randrange(2, 9))] for _ in range(30)],
    "code": [[_draw.randrange(100, 200) for _ in range(_draw.randrange(2, 9))] for _ in range(7)],
    "words": [[5], [6]],  # which have no target
}
MEANS = {
    name: sum(sum(ids[1:]) for ids in own) / sum(len(ids) - 1 for ids in own)
    for name, own in DOCUMENTS.items()
    if name != "words"
}


def dataset(name):
    task = cd.Pretrain(None, 8, add_eos=False, packing="best_fit")
    return cd.open_dataset([{"input_ids": ids} for ids in DOCUMENTS[name]], task)


def mixture(batch_size, **options):
    sources = {name: dataset(name) for name in DOCUMENTS}
    return cd.ChunkLoader(cd.CombinedDataset(sources), batch_size, **options)


def losses_of(batch):
    labels = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][:, 1:]
    return labels.float().where(labels != -100, math.nan)


def as_one_row(batch):
    return batch.map(lambda tensor: tensor.reshape(1, -1))


FORMS = {
    "rows": lambda batch: (batch, losses_of(batch)),
    "flat": lambda batch: (batch, losses_of(batch).flatten()),
    "bfloat16": lambda batch: (batch, losses_of(batch).bfloat16()),
    "float16": lambda batch: (batch, losses_of(batch).half().requires_grad_()),
    "a dict": lambda batch: (dict(batch.to("cpu")), losses_of(batch)),
    "the model had one row": lambda batch: (batch, losses_of(as_one_row(batch))),
    "the batch is one row": lambda batch: (as_one_row(batch), losses_of(as_one_row(batch))),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_source_gets_the_mean_over_its_targets(form):
    loader = mixture(5)
    losses = cd.LossBySource(loader)
    for batch in loader:
        losses.update(*FORMS[form](batch))
    assert losses.compute() == losses.compute() == pytest.approx(MEANS, rel=1e-12)
    losses.reset()
    assert losses.compute() == {}


def test_a_plain_dataset_is_one_source_and_sums_pass_between_modes():
    loader = cd.ChunkLoader(dataset("web"), 4)
    losses = cd.LossBySource(loader)
    for number, batch in enumerate(loader):
        with torch.inference_mode(not number):
            losses.update(batch, losses_of(batch))
    assert losses.compute() == {"0": pytest.approx(MEANS["web"])}


def test_a_nan_among_the_targets_shows_in_its_source_alone():
    loader = mixture(64)
    losses, (batch,) = cd.LossBySource(loader), loader
    losses.update(batch, losses_of(batch).where(batch["labels"][:, 1:] < 100, math.nan))
    assert losses.compute() == pytest.approx(MEANS | {"code": math.nan}, nan_ok=True)


def test_an_update_reads_nothing_from_the_device():
    """Meta tensors have no values, so whatever would wait for a GPU fails on them."""
    loader = mixture(4)
    losses, batch = cd.LossBySource(loader), loader.peek()
    for given in (batch, batch.to("meta"), batch.shard_sequence(0, 2)):
        losses.update(given, losses_of(given).to("meta"))
    with pytest.raises(NotImplementedError, match="meta tensor"):
        losses.compute()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_nothing_waits_and_nccl_adds_up(request):
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    request.addfinalizer(torch.distributed.destroy_process_group)
    loader = mixture(4)
    losses = cd.LossBySource(loader, group=torch.distributed.group.WORLD)
    assert losses.compute() == {}
    pairs = [(batch, losses_of(batch).cuda()) for batch in loader]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for pair in pairs:
            losses.update(*pair)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.compute() == pytest.approx(MEANS)


def test_losses_that_do_not_fit_the_batch_are_refused():
    loader = mixture(4)
    losses, batch = cd.LossBySource(loader), loader.peek()
    for shape in [(), (4,), (4, 8), (32,), (7, 4), (4, 7, 1)]:
        with pytest.raises(ValueError, match=r"labels\[:, 1:\], which are \[4, 7\]"):
            losses.update(batch, torch.zeros(shape))
    with pytest.raises(ValueError, match=r"shift_labels, which are \[4, 4\]"):
        losses.update(batch.shard_sequence(0, 2), torch.zeros(4, 3))
    with pytest.raises(ValueError, match="no source_ids"):
        losses.update({"labels": batch["labels"]}, losses_of(batch))
    with pytest.raises(ValueError, match="has 2 source_ids"):
        losses.update(batch | {"source_ids": torch.zeros(2)}, losses_of(batch))
    with pytest.raises(ValueError, match="no labels"):
        losses.update({"input_ids": batch["input_ids"]}, losses_of(batch))
    assert losses.compute() == {}


def test_real_ranks_agree_however_they_divide_rows_and_columns(tmp_path):
    torchrun(4, "tests/jobs/losses.py", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    assert list(map(len, ranks)) == [5, 5, 4, 5]
    for name, means in (pair for results in ranks for pair in results.items()):
        assert means == pytest.approx(MEANS, rel=1e-12), name
