"""PyTorch Lightning."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch

from chunkdata.errors import require
from chunkdata.integrations.checks import (
    check_hooks,
    check_loader,
    check_ranks,
    refuse_varying_steps,
)
from chunkdata.integrations.link import (
    Relay,
    TrainerLink,
    first_epoch,
    for_averaging,
    unfinished_epoch,
)
from chunkdata.integrations.sources import refuse_trained_files
from chunkdata.integrations.training_losses import TrainingLosses, is_worth_logging
from chunkdata.loader.adapting import has_phases, is_spent, phase_steps_left
from chunkdata.loader.loader import ChunkLoader

require("lightning", "lightning", "ChunkDataModule")
from lightning.pytorch import Callback, LightningDataModule  # noqa: E402
from lightning.pytorch.strategies import DeepSpeedStrategy  # noqa: E402

__all__ = ["ChunkDataModule"]


class ChunkDataModule(LightningDataModule):
    """Feeds `trainer.fit` from ChunkLoaders, and keeps the position in its checkpoints.

    Args:
        val: A loader, or a dict of them such as `load_validation` gives.
        force_override_state_dict: Resume from a checkpoint of other data or settings.
        adapt: Resume with changed files or `seq_len`, without losing the place.
    """

    trainer: Any

    def __init__(
        self,
        train: ChunkLoader,
        val: ChunkLoader | Mapping[str, ChunkLoader] | None = None,
        *,
        force_override_state_dict: bool = False,
        adapt: bool = False,
    ) -> None:
        super().__init__()
        check_loader("train", train)
        refuse_varying_steps(train, "Lightning")
        if val is not None:
            for each in val.values() if isinstance(val, Mapping) else [val]:
                check_loader("val", each)
            refuse_trained_files(train, val)
        self._train, self._val = train, val
        self._link = TrainerLink(train, force_override_state_dict, adapt)
        self._first_request = True
        self._is_loop_running: bool | None = None  # None until `setup`
        self._loaded: dict[str, Any] | None = None

    def setup(self, stage: str) -> None:
        check_hooks(self.trainer.fit_loop, "_combined_loader", "_data_fetcher")
        self._first_request, self._is_loop_running = True, False
        self.trainer.fit_loop.run = partial(self._run_fit_loop, self.trainer.fit_loop)
        if stage == "fit":
            _LogLossBySource.attach(self.trainer, self._train)

    def teardown(self, stage: str) -> None:
        vars(self.trainer.fit_loop).pop("run", None)
        _LogLossBySource.attach(self.trainer, None)

    def _run_fit_loop(self, loop: Any) -> None:
        """No hook lies between the restoring of a checkpoint and the loop's asking for data."""
        loop._combined_loader = None  # It may have been given a stand-in.
        self._is_loop_running = True
        try:
            type(loop).run(loop)
        finally:
            self._is_loop_running = False

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._link.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def train_dataloader(self) -> Any:
        if self._is_loop_running is None:
            raise ValueError(
                "ChunkDataModule.setup has not run. Pass the module as datamodule=, and in a "
                "subclass call super().setup(stage)."
            )
        steps, limit = self.trainer.accumulate_grad_batches, self.trainer.limit_train_batches
        if isinstance(limit, int) and limit % steps and not self.trainer.fast_dev_run:
            raise ValueError(
                f"limit_train_batches={limit} ends inside an optimizer step, whose batches would "
                f"repeat. Make it a multiple of accumulate_grad_batches={steps}."
            )
        self._link.fit(self._ranks, steps, "accumulate_grad_batches")
        if not self._is_loop_running:
            # `estimated_stepping_batches` asks before a checkpoint is restored, and Lightning would
            # keep the batch that it reads now.
            return _EpochStandIn(self._train) if self.trainer.max_steps < 0 else iter(())
        if steps > 1 and isinstance(self.trainer.strategy, DeepSpeedStrategy):
            _accumulate_as_ddp_does(self.trainer)
        if self._first_request and self.trainer.ckpt_path:
            self._resume()
        if self._first_request and has_phases(self._train):
            self._refuse_steps_beyond_phases()
        self._first_request, self._loaded = False, None
        return Relay(self._train, self._training_batches)

    def val_dataloader(self) -> Any:
        if self._val is None:
            return []
        if isinstance(self._val, Mapping):
            return {name: self._evaluation_relay(each) for name, each in self._val.items()}
        return self._evaluation_relay(self._val)

    def _evaluation_relay(self, loader: ChunkLoader) -> Relay:
        check_ranks(loader, self._ranks)
        return Relay(loader, first_epoch)

    @property
    def _ranks(self) -> int:
        return int((self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1))

    def _resume(self) -> None:
        if self._loaded is None:
            self._link.load_state_dict(None)
        elif position := self._loaded.get("position"):
            self._link.load_state_dict(position)
        _align_counters(self.trainer.fit_loop, self._train.accumulation_steps)

    def _refuse_steps_beyond_phases(self) -> None:
        """The module has made its schedule by now, so a shorter run would not finish that."""
        trainer = self.trainer
        end = trainer.global_step + phase_steps_left(self._train)
        if trainer.max_epochs in (None, -1) and trainer.max_steps > end:
            raise ValueError(
                f"The loader's phases end at step {end}, so max_steps={trainer.max_steps} would "
                f"start them over. Set max_steps={end}, or say with max_epochs how often to train "
                "them."
            )

    def _training_batches(self, loader: ChunkLoader) -> Iterator[Any]:
        # Lightning would read a batch ahead, only to see where the epoch ends. A callback's change
        # to the loader would then come a step late.
        if (fetcher := self.trainer.fit_loop._data_fetcher) is not None:
            fetcher.prefetch_batches = 0
        return self._telling_the_last(loader)

    def _telling_the_last(self, loader: ChunkLoader) -> Iterator[Any]:
        loop, is_empty = self.trainer.fit_loop, True
        progress = loop.epoch_loop.batch_progress
        self._link.go_on()
        batches = self._link.following(unfinished_epoch(loader), lambda: progress.total.processed)
        for batch in batches:
            is_empty = False
            if loader.ends_optimizer_step and loader.peek() is None:
                loop._data_fetcher.done = True
                next(batches, None)  # The loader moves on to its next epoch.
            yield for_averaging(batch, loader.accumulation_steps)
        if is_empty and is_spent(loader):
            self.trainer.should_stop = True


class _EpochStandIn:
    """No batches, but the number that an epoch has, counted if Lightning asks."""

    def __init__(self, loader: ChunkLoader) -> None:
        self._loader = loader

    @cached_property
    def _batches(self) -> int:
        return self._loader.estimate_steps(exact=True)

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _accumulate_as_ddp_does(trainer: Any) -> None:
    """DeepSpeed's own count runs on across epochs, and it divides the loss as Lightning has."""
    loop, precision = trainer.fit_loop.epoch_loop, trainer.strategy.precision_plugin
    check_hooks(
        loop, "_should_accumulate", "_accumulated_batches_reached", "_num_ready_batches_reached"
    )

    def should_accumulate() -> bool:  # Lightning asks before each training step.
        ends = loop._accumulated_batches_reached() or loop._num_ready_batches_reached()
        trainer.model.set_gradient_accumulation_boundary(ends)
        return not ends

    def backward(loss: Any, *args: Any, **options: Any) -> None:
        type(precision).backward(
            precision, loss * trainer.accumulate_grad_batches, *args, **options
        )

    loop._should_accumulate, precision.backward = should_accumulate, backward


def _align_counters(fit_loop: Any, accumulation_steps: int) -> None:
    """Put Lightning's restored counters where the loader goes on.

    With no length to go by, Lightning skips an epoch after a checkpoint of a last batch, and takes
    an epoch that `max_steps` cut short for a whole one.
    """
    batches, epochs = fit_loop.epoch_loop.batch_progress, fit_loop.epoch_progress
    done, epoch_is_over = batches.current.processed, batches.is_last_batch
    if not done:
        return
    # Gradients are not in a checkpoint, so an unfinished optimizer step starts over.
    undone = done if epoch_is_over else done % accumulation_steps
    for stage in ("ready", "started", "processed", "completed"):
        setattr(batches.current, stage, getattr(batches.current, stage) - undone)
    batches.is_last_batch = False
    for counter in (epochs.total, epochs.current):
        counter.processed = counter.completed = counter.started - (not epoch_is_over)
    fit_loop.restarting = True


class _LogLossBySource(Callback):
    def __init__(self, loader: ChunkLoader) -> None:
        self._losses, self._watch = TrainingLosses(loader), ExitStack()
        self._step_before = 0

    @classmethod
    def attach(cls, trainer: Any, loader: ChunkLoader | None) -> None:
        """In place of an earlier one. It comes first, so that other callbacks see its figures."""
        others = [each for each in trainer.callbacks if not isinstance(each, cls)]
        if loader is not None and is_worth_logging(loader) and trainer.log_every_n_steps:
            others.insert(0, cls(loader))
        trainer.callbacks = others

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._step_before = trainer.global_step
        self._watch.enter_context(self._losses.watching(_models_in(module), batch))

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._watch.close()
        every = trainer.log_every_n_steps
        if trainer.global_step // every > self._step_before // every:
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        self._log(trainer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._watch.__exit__(type(exception), exception, exception.__traceback__)

    def _log(self, trainer: Any) -> None:
        """Not by `module.log`, which would repeat the last figure of a source that has paused."""
        if means := self._losses.take():
            trainer.callback_metrics.update({k: torch.tensor(mean) for k, mean in means.items()})
            for logger in trainer.loggers:
                logger.log_metrics(means, step=trainer.global_step - 1)


def _models_in(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Its parts, and the transformers models that lie deeper. Those inside one give no logits."""
    for child in module.children():
        yield child
        if not hasattr(child, "config"):
            yield from (each for each in _models_in(child) if hasattr(each, "config"))
