"""Trainers under phases that set the shape of a step, for torchrun and for one process."""

import torch
from accelerate import Accelerator
from transformers import TrainerCallback

import chunkdata as cd
from chunkdata.integrations.accelerate import prepare_loader
from tests.integrations.huggingface_job import sft_trainer, trainer
from tests.integrations.training import (
    PAD,
    RATE,
    SEQ_LEN,
    make_model,
    pieces_of,
    recording,
)
from tests.support.data import NumberTokenizer

BOTH = {"large": 2, "small": 1}
# Two steps each. On 2 ranks a step has 1, 3, 2 and 1 batches, and on 1 rank 1, 5, 3 and 2.
SHAPES = [
    {"tokens": 4 * SEQ_LEN, "global_batch": 2, "weights": {"large": 1}},
    {"tokens": 18 * SEQ_LEN, "global_batch": 9, "weights": BOTH},
    {"tokens": 12 * SEQ_LEN, "global_batch": 3, "seq_len": 2 * SEQ_LEN, "weights": BOTH},
    {"tokens": 8 * SEQ_LEN, "global_batch": 4, "weights": BOTH},
]
STEPS = 8


def phased(folder, phases=SHAPES, batch_size=2, **options):
    task = cd.Pretrain(NumberTokenizer(), SEQ_LEN, pad_token_id=PAD)
    sources = {name: cd.open_dataset(folder / f"{name}.jsonl", task) for name in BOTH}
    return cd.ChunkLoader(cd.CombinedDataset(sources, phases=phases), batch_size, **options)


def plain_steps(loader, after_step=lambda step, loader: None):
    """What a loop with no adapter gets."""
    steps, pieces = [], []
    for batch in loader:
        pieces += pieces_of(batch["input_ids"], batch["position_ids"])
        if loader.ends_optimizer_step:
            steps.append(sorted(pieces))
            pieces = []
            after_step(len(steps), loader)
    return steps


def steer(step, loader):
    if step == 2:
        loader.set_weights({"large": 0, "small": 1})
        loader.exclude(["small.jsonl:2", "small.jsonl:4"])


class Begun(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_begin(self, args, state, control, **objects):
        self.steps.append(state.global_step)


def with_trainer(folder, make=trainer, resume=None, **settings):
    model, begun, output = make_model(), Begun(), folder / make.__name__
    args = {"output": output, "max_steps": -1, "logging_steps": 1}
    args |= {"save_strategy": "no" if resume else "steps"} | settings
    made = make(model, args, train_dataset=phased(folder), callbacks=[begun])
    with recording(model) as run:
        made.train(resume and str(output / f"checkpoint-{resume}"))
    rates = [log["learning_rate"] / RATE for log in made.state.log_history if "loss" in log]
    run.notes = {"begun": begun.steps, "rates": rates}
    return run


def with_accelerate(folder, resume=None, accumulation=1):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    llama = make_model()
    optimizer = torch.optim.SGD(llama.parameters(), RATE)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    model, optimizer, scheduler = accelerator.prepare(llama, optimizer, scheduler)
    batches = prepare_loader(accelerator, phased(folder))
    if resume:
        accelerator.load_state(folder / f"accelerate-{resume}")
    with recording(llama) as run:
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch.for_model(model)).loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and not resume:
                accelerator.save_state(folder / f"accelerate-{len(run.steps)}")
    run.notes["scheduled"] = scheduler.scheduler.last_epoch
    return run


def main(folder):
    results = {"trainer": with_trainer(folder), "accelerate": with_accelerate(folder)}
    results["trl"] = with_trainer(
        folder, sft_trainer, max_steps=STEPS, gradient_accumulation_steps=2
    )
    return results
