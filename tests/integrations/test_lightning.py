import math
import os
from unittest import mock

import lightning
import pytest
import torch

import chunkdata as cd
from chunkdata.integrations.lightning import ChunkDataModule
from tests.integrations.launching import Job
from tests.integrations.lightning_job import LIMITS, RESUMES, Module, Scheduling, fit, make_trainer
from tests.integrations.training import (
    BATCHES,
    TEXTS,
    check_epochs,
    check_resumed,
    check_weights,
    evaluation_loss,
    make_loader,
    recording,
)
from tests.support.data import ids_of, real_tokens

JOB = Job("tests.integrations.lightning_job")


@pytest.mark.parametrize("accumulation", RESUMES)
def test_two_ranks_see_each_token_once_and_learn_what_one_plain_process_does(job, accumulation):
    run = job[accumulation]
    assert len(run.steps) == 2 * math.ceil(BATCHES / accumulation)
    check_epochs(run.steps, 2)
    check_weights(run.steps, run.weights)


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize(("accumulation", "name"), [(n, k) for n in RESUMES for k in RESUMES[n]])
def test_a_resume_continues_identically_wherever_it_was_saved(job, accumulation, name, limit):
    check_resumed(job[accumulation], job[accumulation, name, limit], RESUMES[accumulation][name])


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("restore", ["early", "late"])
def test_a_module_that_asks_for_the_number_of_steps_resumes_identically(job, restore, limit):
    check_resumed(job[2], job[restore, limit], 1)
    check_resumed(job[2], job[restore, limit, "again"], 2)
    assert job[restore, limit].notes["expected steps"] == {"epochs": 6, "steps": 100}[limit]


def test_a_new_run_that_asks_for_the_number_of_steps_encodes_no_state(folder, monkeypatch):
    monkeypatch.delattr(cd.ChunkLoader, "state_dict")
    run = fit(folder, 4, kind=Scheduling, max_epochs=2)
    check_epochs(run.steps, 2)
    assert run.notes["expected steps"] == len(run.steps)


def test_the_validation_loss_is_the_loss_per_target(job):
    assert job[2].notes["val_loss"] == pytest.approx(evaluation_loss(job[2].weights), rel=1e-5)


def test_under_fsdp_in_half_precision_a_module_gets_batches_with_their_count_and_origins(job):
    got, given = job["fsdp"]
    assert len(got) == BATCHES and got == given
    assert all(count.dtype == torch.float32 and origins for count, origins in got)


def test_one_rank_finishes_the_epochs_that_two_began(job):
    resumed = fit(job["folder"], 2, job["folder"] / "2" / "batch-3.ckpt", max_epochs=2)
    steps = job[2].steps[:1] + resumed.steps
    check_epochs(steps, 2)
    check_weights(steps, resumed.weights)


def test_an_epoch_cut_short_by_max_steps_goes_on_through_a_chain_of_resumes(folder):
    steps, checkpoint = [], None
    for number, most in enumerate([2, 5, 6, 8, -1]):
        output = folder / str(number)
        steps += fit(folder, 2, checkpoint, output, max_steps=most, max_epochs=2).steps
        checkpoint = max(output.glob("epoch-*"), key=lambda path: int(path.stem.split("-")[1]))
    assert steps == fit(folder, 2, max_epochs=2).steps


def test_limit_train_batches_moves_on_through_the_data(folder):
    limited = fit(folder, 2, limit_train_batches=4, max_epochs=2)
    assert limited.steps == fit(folder, 2, max_steps=4).steps
    with pytest.raises(ValueError, match="multiple of accumulate_grad_batches=2"):
        fit(folder, 2, limit_train_batches=3, max_epochs=2)


def test_a_checkpoint_without_a_position_is_refused_unless_overridden(folder):
    trainer = make_trainer(max_epochs=1, limit_val_batches=0)
    trainer.fit(Module(), iter(list(make_loader(folder))))
    trainer.save_checkpoint(folder / "plain.ckpt")

    def resume(**options):
        module, data = Module(), ChunkDataModule(make_loader(folder), **options)
        with recording(module.model) as run:
            make_trainer(max_epochs=2).fit(module, data, ckpt_path=folder / "plain.ckpt")
        return run

    with pytest.raises(cd.ChunkDataError, match="does not hold a ChunkLoader's position"):
        resume()
    check_epochs(resume(force_override_state_dict=True).steps, 1)


def test_a_subclass_that_passes_over_setup_is_refused(folder):
    class Mine(ChunkDataModule):
        def setup(self, stage):
            pass

    with pytest.raises(ValueError, match=r"call super\(\)\.setup"):
        make_trainer(max_epochs=1).fit(Module(), Mine(make_loader(folder)))


@pytest.mark.filterwarnings("ignore:.*max_passes")
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 40}])
def test_max_passes_holds_whatever_the_length_of_the_run(folder, limit):
    mixture = cd.CombinedDataset([make_loader(folder).dataset], [1], cycle=True, max_passes=1)
    module, data = Module(), ChunkDataModule(cd.ChunkLoader(mixture, 2))
    with recording(module.model) as run:
        make_trainer(**limit).fit(module, datamodule=data)
    check_epochs(run.steps, 1)


def test_a_validation_file_in_the_training_folder_is_refused(folder):
    with pytest.raises(cd.ChunkDataError, match=r"small\.jsonl is evaluated on"):
        ChunkDataModule(make_loader(folder), cd.load(folder / "small.jsonl", batch_size=2))


class Saving(Module):
    def on_train_start(self):
        self.seen = []

    def training_step(self, batch):
        self.seen += real_tokens(batch)
        return super().training_step(batch)

    def on_train_end(self):
        torch.save(self.seen, f"{self.trainer.default_root_dir}/{self.global_rank}.pt")


@mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1")  # Lightning leaves its port there too.
def test_ddp_spawn_trains_each_token_once(folder):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    layout = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn"}
    trainer = lightning.Trainer(max_epochs=1, default_root_dir=folder, **layout, **quiet)
    trainer.fit(Saving(), datamodule=ChunkDataModule(make_loader(folder)))
    seen = [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]
    assert all(seen) and sorted(seen[0] + seen[1]) == sorted(ids_of(TEXTS))
