import pytest
from accelerate import Accelerator

import chunkdata as cd
from chunkdata.integrations.accelerate import prepare_loader
from chunkdata.integrations.lightning import ChunkDataModule
from tests.integrations.huggingface_job import trainer
from tests.integrations.lightning_job import Module, make_trainer
from tests.integrations.training import make_loader, make_model, write_corpus


def test_a_bookmark_gives_the_state_as_of_its_call(tmp_path):
    loader = make_loader(write_corpus(tmp_path))
    marks = [(loader.bookmark(), loader.state_dict())]
    for _ in range(2):
        marks += [(loader.bookmark(), loader.state_dict()) for _ in loader]
        marks.append((loader.bookmark(), loader.state_dict()))
    assert [bookmark() for bookmark, _ in marks] == [state for _, state in marks]


def with_trainer(folder, resume, **options):
    args = {"output": folder, "max_steps": 1 + resume}
    trainer(make_model(), args, train_dataset=make_loader(folder), **options).train(resume)


def with_accelerate(folder, resume, **options):
    accelerator = Accelerator(cpu=True)
    prepare_loader(accelerator, make_loader(folder), **options)
    (accelerator.load_state if resume else accelerator.save_state)(folder / "saved")


def with_lightning(folder, resume, **options):
    made, data = make_trainer(max_steps=1 + resume), ChunkDataModule(make_loader(folder), **options)
    made.fit(Module(), data, ckpt_path=folder / "saved.ckpt" if resume else None)
    made.save_checkpoint(folder / "saved.ckpt")


@pytest.mark.parametrize("run", [with_trainer, with_accelerate, with_lightning])
def test_adapt_reaches_the_loader_and_its_account_the_log(run, tmp_path, monkeypatch, caplog):
    run(write_corpus(tmp_path), False)
    load = cd.ChunkLoader.load_state_dict

    def adapting(loader, state, adapt=False, **options):
        load(loader, state, **options)
        return adapt and "what changed"

    monkeypatch.setattr(cd.ChunkLoader, "load_state_dict", adapting)
    run(tmp_path, True, adapt=True)
    assert caplog.messages.count("what changed") == 1
