"""Phases that set the shape of a step, their end, and changes that callbacks make on the way."""

from functools import partial

import lightning
import pytest
import torch
from accelerate import Accelerator
from transformers import TrainerCallback
from trl import DPOConfig, GRPOConfig

import chunkdata as cd
from chunkdata.integrations.accelerate import prepare_loader
from chunkdata.integrations.lightning import ChunkDataModule
from chunkdata.integrations.trl import ChunkDPOTrainer, ChunkGRPOTrainer
from tests.integrations.huggingface_job import arguments, sft_trainer, trainer
from tests.integrations.launching import Job
from tests.integrations.lightning_job import Module, make_trainer
from tests.integrations.phases_job import (
    BOTH,
    STEPS,
    phased,
    plain_steps,
    steer,
    with_accelerate,
    with_trainer,
)
from tests.integrations.training import (
    SEQ_LEN,
    check_weights,
    make_model,
    pieces_of,
    recording,
)
from tests.integrations.trl_job import PAIRS, length_of, make_tokenizer, pair_setup

# Six steps of four rows.
PLAIN = [{"tokens": 24 * SEQ_LEN, "weights": BOTH}]
RESUMING = {
    "trainer": with_trainer,
    "trl": partial(with_trainer, make=sft_trainer),
    "accelerate": with_accelerate,
}

JOB = Job("tests.integrations.phases_job")


def in_order(run):
    return [sorted(step) for step in run.steps]


@pytest.mark.parametrize("name", ["trainer", "trl", "accelerate"])
def test_two_ranks_take_the_phases_steps_and_learn_what_one_plain_process_does(job, name):
    run = job[name]
    assert len(run.steps) == STEPS and in_order(run) == plain_steps(phased(job["folder"]))
    check_weights(run.steps, run.weights)
    if name == "accelerate":
        assert run.notes["scheduled"] == STEPS
    else:
        assert run.notes["begun"] == list(range(STEPS))


@pytest.mark.parametrize("step", [2, 5])
@pytest.mark.parametrize("name", RESUMING)
def test_one_rank_finishes_the_phases_that_two_began(job, name, step):
    whole, resumed = job[name], RESUMING[name](job["folder"], resume=step)
    assert in_order(resumed) == in_order(whole)[step:]
    check_weights(whole.steps, resumed.weights)


@pytest.mark.parametrize("max_steps", [-1, STEPS, 100])
def test_trainers_schedule_ends_with_the_phases(folder, max_steps):
    settings = {"max_steps": max_steps, "lr_scheduler_type": "linear"}
    expected = pytest.approx([1 - step / STEPS for step in range(STEPS)])
    assert with_trainer(folder, **settings).notes["rates"] == expected
    for step in (3, STEPS):
        resumed = with_trainer(folder, resume=step, gradient_accumulation_steps=3, **settings)
        assert resumed.notes["rates"] == expected and len(resumed.steps) == STEPS - step


def test_max_steps_ends_with_the_phases_also_after_a_resume_with_larger_steps(folder):
    def steps(accumulation, resume=None):
        args = {"output": folder, "max_steps": 6, "gradient_accumulation_steps": accumulation}
        made = trainer(make_model(), args, train_dataset=(loader := phased(folder, PLAIN)))
        return made.train(resume).global_step, loader.stats.rows

    assert steps(2) == (6, 24)
    assert steps(4, str(folder / "checkpoint-2")) == (4, 24)


def pairs_in_phases(task, **shape):
    source = cd.open_dataset(cd.SequenceReader(PAIRS), task(make_tokenizer(), 64))
    phases = [{"tokens": 64 * 10, "weights": {"a": 1}, **shape}]
    return cd.CombinedDataset({"a": source}, phases=phases)


def test_dpo_follows_a_global_batch(tmp_path):
    def train(batch_size, **shape):
        _, model, options = pair_setup("dpo")
        loader = cd.ChunkLoader(pairs_in_phases(cd.Preference, **shape), batch_size)
        args = arguments(tmp_path, DPOConfig, max_steps=-1, save_strategy="no")
        made = ChunkDPOTrainer(model, args=args, train_dataset=loader, **options)
        assert made.train().global_step == 2
        return model.state_dict()

    torch.testing.assert_close(train(2, global_batch=5), train(5), atol=1e-5, rtol=1e-4)


def test_trainers_whose_steps_have_one_shape_refuse_at_the_start(folder):
    with pytest.raises(ValueError, match="and Lightning keeps the shape"):
        ChunkDataModule(phased(folder))
    loader = cd.ChunkLoader(pairs_in_phases(cd.Prompts, global_batch=4), 2)
    with pytest.raises(ValueError, match="and GRPOTrainer keeps the shape"):
        ChunkGRPOTrainer(
            make_model(), length_of, arguments(folder, GRPOConfig), train_dataset=loader
        )


def test_lightning_repeats_phases_only_if_max_epochs_says_so(folder):
    def steps(**limits):
        made = make_trainer(accumulate_grad_batches=2, **limits)
        made.fit(Module(), ChunkDataModule(phased(folder, PLAIN)))
        return made.global_step

    with pytest.raises(ValueError, match="end at step 6, so max_steps=7 would start them over"):
        steps(max_steps=7)
    assert (steps(max_steps=6), steps(max_steps=7, max_epochs=2)) == (6, 7)


def steered_trainer(folder, resume):
    class Steer(TrainerCallback):
        def on_log(self, args, state, control, **objects):  # The last event before a save.
            steer(state.global_step, loader)

    model, loader = make_model(), phased(folder, PLAIN)
    args = {"output": folder, "max_steps": 6, "gradient_accumulation_steps": 2, "logging_steps": 1}
    made = trainer(model, args, train_dataset=loader, callbacks=[] if resume else [Steer()])
    with recording(model) as run:
        made.train(str(folder / "checkpoint-2") if resume else None)
    return in_order(run)


def steered_lightning(folder, resume):
    class Steer(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if loader.ends_optimizer_step:
                steer(trainer.global_step, loader)

    module, loader = Module(), phased(folder, PLAIN)
    made = make_trainer(folder, accumulate_grad_batches=2, max_steps=6)
    made.callbacks[:0] = [] if resume else [Steer()]
    with recording(module.model) as run:
        saved = folder / "batch-4.ckpt" if resume else None
        made.fit(module, ChunkDataModule(loader), ckpt_path=saved)
    return in_order(run)


def steered_accelerate(folder, resume):
    accelerator, loader = (
        Accelerator(cpu=True, gradient_accumulation_steps=2),
        phased(folder, PLAIN),
    )
    batches, steps = prepare_loader(accelerator, loader), [[]]
    if resume:
        accelerator.load_state(folder / "saved")
    for batch in batches:
        with accelerator.accumulate():
            steps[-1] += pieces_of(batch["input_ids"], batch["position_ids"])
        if accelerator.sync_gradients:
            if len(steps) == 2 and not resume:
                steer(2, loader)
                accelerator.save_state(folder / "saved")
            steps.append([])
    return [sorted(step) for step in steps[:-1]]


@pytest.mark.parametrize("train", [steered_trainer, steered_lightning, steered_accelerate])
def test_a_callbacks_change_holds_from_the_next_step_and_after_a_resume(folder, train):
    expected = plain_steps(phased(folder, PLAIN, 4), steer)
    assert expected[2] != plain_steps(phased(folder, PLAIN, 4))[2]
    assert train(folder, False) == expected
    assert train(folder, True) == expected[2:]
