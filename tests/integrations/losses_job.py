"""Trainers on a mixture, for torchrun. They learn nothing, so one model gives every loss."""

from lightning.pytorch.loggers import Logger

import chunkdata as cd
from chunkdata.integrations.lightning import ChunkDataModule
from tests.integrations import lightning_job
from tests.integrations.huggingface_job import sft_trainer, trainer
from tests.integrations.training import PAD, SEQ_LEN, make_model, recording
from tests.support.data import NumberTokenizer

EVERY = 2  # optimizer steps to a log


def make_mixture(folder):
    task = cd.Pretrain(NumberTokenizer(), SEQ_LEN, pad_token_id=PAD, packing="best_fit")
    sources = {name: cd.open_dataset(folder / f"{name}.jsonl", task) for name in ("large", "small")}
    phases = [
        {"tokens": 8 * SEQ_LEN, "weights": {"large": 1, "small": 1}},
        {"tokens": 32 * SEQ_LEN, "weights": {"large": 1}},
    ]
    return cd.ChunkLoader(cd.CombinedDataset(sources, phases=phases), 2)


def by_source(logs):
    return [own for log in logs if (own := {k: v for k, v in log.items() if "loss/" in k})]


def run_trainer(make, folder, model):
    args = {"output": folder / "out", "learning_rate": 0.0, "save_strategy": "no", "max_steps": 4}
    args |= {"gradient_accumulation_steps": 2, "logging_steps": EVERY}
    made = make(model, args, train_dataset=make_mixture(folder))
    with recording(model) as run:
        made.train()
    return run.steps, by_source(made.state.log_history)


class Notes(Logger):
    name = version = "notes"

    def __init__(self):
        self.logs = []

    def log_metrics(self, metrics, step=None):
        self.logs.append(metrics)

    def log_hyperparams(self, *args, **options):
        pass


class Still(lightning_job.Module):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.param_groups[0]["lr"] = 0
        return optimizer


def run_lightning(folder, model):
    module, settings = Still(), {"accumulate_grad_batches": 2, "log_every_n_steps": EVERY}
    module.model, made = model, lightning_job.make_trainer(max_steps=4, **settings)
    made.logger = notes = Notes()
    with recording(model) as run:
        made.fit(module, datamodule=ChunkDataModule(make_mixture(folder)))
    return run.steps, by_source(notes.logs)


RUNS = {
    "trainer": lambda *args: run_trainer(trainer, *args),
    "trl": lambda *args: run_trainer(sft_trainer, *args),
    "lightning": run_lightning,
}


def main(folder):
    return {name: run(folder, make_model()) for name, run in RUNS.items()}
