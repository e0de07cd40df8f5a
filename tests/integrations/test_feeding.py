from itertools import islice

import pytest
from accelerate import Accelerator

import chunkdata as cd
from chunkdata.integrations.accelerate import prepare_loader
from chunkdata.integrations.lightning import ChunkDataModule
from tests.integrations.huggingface_job import trainer
from tests.integrations.lightning_job import Module, make_trainer
from tests.integrations.training import TEXTS, make_loader, make_model, recording, write_corpus
from tests.support.data import ids_of, real_tokens, write_jsonl


def test_a_bookmark_gives_the_state_as_of_its_call(tmp_path):
    loader = make_loader(write_corpus(tmp_path))
    marks = [(loader.bookmark(), loader.state_dict())]
    for _ in range(2):
        marks += [(loader.bookmark(), loader.state_dict()) for _ in loader]
        marks.append((loader.bookmark(), loader.state_dict()))
    assert [bookmark() for bookmark, _ in marks] == [state for _, state in marks]


def tokens_of(run):
    return [token for step in run.steps for piece in step for token in piece]


def with_trainer(folder, resume, **options):
    model, args = make_model(), {"output": folder, "max_steps": -1 if resume else 2}
    made = trainer(
        model, args | {"num_train_epochs": 1}, train_dataset=make_loader(folder), **options
    )
    with recording(model) as run:
        made.train(resume)
    return tokens_of(run)


def with_accelerate(folder, resume, **options):
    accelerator = Accelerator(cpu=True)
    batches = prepare_loader(accelerator, make_loader(folder), **options)
    if resume:
        accelerator.load_state(folder / "saved")
    taken = list(islice(batches, None if resume else 2))
    accelerator.save_state(folder / "saved")
    return [token for batch in taken for token in real_tokens(batch)]


def with_lightning(folder, resume, **options):
    module, data = Module(), ChunkDataModule(make_loader(folder), **options)
    made = make_trainer(max_epochs=1, max_steps=-1 if resume else 2)
    with recording(module.model) as run:
        made.fit(module, data, ckpt_path=folder / "saved.ckpt" if resume else None)
    made.save_checkpoint(folder / "saved.ckpt")
    return tokens_of(run)


@pytest.mark.parametrize("run", [with_trainer, with_accelerate, with_lightning])
def test_a_new_file_joins_the_epoch_only_with_adapt(run, tmp_path, caplog):
    before, new = run(write_corpus(tmp_path), False), "190 191 192 193"
    write_jsonl(tmp_path / "new.jsonl", [{"text": new}])
    with pytest.raises(cd.ChunkDataError, match="adapt"):
        run(tmp_path, True)
    assert sorted(before + run(tmp_path, True, adapt=True)) == sorted(ids_of([*TEXTS, new]))
    assert "new.jsonl" in caplog.text
