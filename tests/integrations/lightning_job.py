"""Lightning, for torchrun."""

import os

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel

from chunkdata.integrations.lightning import ChunkDataModule
from tests.integrations.training import RATE, make_loader, make_model, recording

# For each number of batches to an optimizer step, checkpoints and the optimizer steps they hold.
RESUMES = {
    2: {"batch-2": 1, "batch-6": 3, "validated-6": 3, "epoch-6": 3, "batch-9": 4},
    4: {"batch-5": 1, "batch-6": 2, "start-6": 2},
}
LIMITS = {"epochs": {"max_epochs": 2}, "steps": {"max_epochs": 2, "max_steps": 100}}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch):
        return self.model(**batch.for_model(self.model)).loss

    def validation_step(self, batch):
        loss = self.model(**batch.for_model(self.model)).loss
        self.log("val_loss", loss, batch_size=batch["num_items_in_batch"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


class Scheduling(Module):
    """Asking for the number of steps makes Lightning open its data before it restores the rest."""

    def configure_optimizers(self):
        self.expected_steps = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class LateDDP(DDPStrategy):
    restore_checkpoint_after_setup = True  # as DeepSpeed's and FSDP's


class CpuFSDP(FSDPStrategy):
    def _setup_model(self, model):  # Its own passes the device's index, which a CPU has not.
        return FullyShardedDataParallel(
            model, device_id=self.root_device, mixed_precision=self.mixed_precision_config
        )


class Noting(Module):
    def training_step(self, batch):
        self.noted.append((batch["num_items_in_batch"], batch.origins))
        return super().training_step(batch)


def batches_under_fsdp(folder):
    """What the module got, and what the loader gave."""
    module, loader = Noting(), make_loader(folder, track_origins=True)
    module.noted, given = [], list(make_loader(folder, track_origins=True))
    settings = {"precision": "bf16-true", "max_epochs": 1}
    make_trainer(strategy=CpuFSDP(), **settings).fit(module, datamodule=ChunkDataModule(loader))
    return module.noted, [(batch["num_items_in_batch"], batch.origins) for batch in given]


class SaveEverywhere(Checkpoint):
    """At each point where ModelCheckpoint or a user may save."""

    def __init__(self, output):
        self.output = output

    def save(self, trainer, point):
        batches = trainer.fit_loop.total_batch_idx + 1
        trainer.save_checkpoint(self.output / f"{point}-{batches}.ckpt")

    def on_train_epoch_start(self, trainer, *_):
        self.save(trainer, "start")

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, *_):
        self.save(trainer, "validated")

    def on_train_epoch_end(self, trainer, *_):
        self.save(trainer, "epoch")


def make_trainer(output=None, **settings):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    return lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=settings.pop("strategy", "ddp" if ranks > 1 else "auto"),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=output is not None,
        callbacks=[SaveEverywhere(output)] if output else [],
        **settings,
    )


def fit(folder, accumulation, checkpoint=None, output=None, kind=Module, **settings):
    module = kind()
    trainer = make_trainer(output, accumulate_grad_batches=accumulation, **settings)
    data = ChunkDataModule(make_loader(folder), make_loader(folder, "best_fit"))
    with recording(module.model) as run:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint)
    run.notes = {name: value.item() for name, value in trainer.callback_metrics.items()}
    run.notes["expected steps"] = getattr(module, "expected_steps", None)
    return run


def main(folder):
    results = {}
    for accumulation, names in RESUMES.items():
        output = folder / str(accumulation)
        results[accumulation] = fit(folder, accumulation, output=output, max_epochs=2)
        for name in names:
            for limit, settings in LIMITS.items():
                checkpoint = output / f"{name}.ckpt"
                results[accumulation, name, limit] = fit(
                    folder, accumulation, checkpoint, **settings
                )
    for limit, settings in LIMITS.items():
        for name, strategy in {"early": "ddp", "late": LateDDP()}.items():
            first, output = folder / "2" / "batch-2.ckpt", folder / f"{name}-{limit}"
            options = settings | {"kind": Scheduling, "strategy": strategy}
            results[name, limit] = fit(folder, 2, first, output, **options)
            results[name, limit, "again"] = fit(folder, 2, output / "batch-5.ckpt", **settings)
    results["fsdp"] = batches_under_fsdp(folder)
    return results
