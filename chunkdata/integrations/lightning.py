"""PyTorch Lightning."""

import traceback
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from chunkdata.errors import require
from chunkdata.integrations.accumulation import refuse_varying_steps
from chunkdata.integrations.feeding import (
    Feed,
    Position,
    check_loader,
    check_ranks,
    first_epoch,
    follow_accumulation,
    for_averaging,
    refuse_trained_files,
    unfinished_epoch,
)
from chunkdata.integrations.hooks import check_hooks
from chunkdata.loader.adapting import has_phases, is_spent, phase_steps_left
from chunkdata.loader.loader import ChunkLoader

require("lightning", "lightning", "ChunkDataModule")
from lightning.pytorch import LightningDataModule  # noqa: E402
from lightning.pytorch.strategies import DeepSpeedStrategy  # noqa: E402

from chunkdata.integrations.lightning_losses import LogLossBySource  # noqa: E402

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
        self._position = Position(train, force_override_state_dict, adapt)
        self._first_request = True
        self._loaded: dict[str, Any] | None = None

    def setup(self, stage: str) -> None:
        check_hooks(self.trainer.fit_loop, "_combined_loader", "_data_fetcher")
        self._first_request = True
        if stage == "fit":
            LogLossBySource.attach(self.trainer, self._train)

    def teardown(self, stage: str) -> None:
        LogLossBySource.attach(self.trainer, None)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def train_dataloader(self) -> Any:
        steps, limit = self.trainer.accumulate_grad_batches, self.trainer.limit_train_batches
        if isinstance(limit, int) and limit % steps and not self.trainer.fast_dev_run:
            raise ValueError(
                f"limit_train_batches={limit} ends inside an optimizer step, whose batches would "
                f"repeat. Make it a multiple of accumulate_grad_batches={steps}."
            )
        follow_accumulation(self._train, steps, "accumulate_grad_batches")
        self._check_ranks(self._train)
        if not _is_running(self.trainer.fit_loop):
            # `estimated_stepping_batches` asks before a checkpoint is restored, and Lightning would
            # keep the batch that it reads now.
            _ask_again(self.trainer.fit_loop)
            return _Length(self._train) if self.trainer.max_steps < 0 else iter(())
        if steps > 1 and isinstance(self.trainer.strategy, DeepSpeedStrategy):
            _accumulate_as_ddp_does(self.trainer)
        if self._first_request and self.trainer.ckpt_path:
            self._resume()
        if self._first_request and has_phases(self._train):
            self._refuse_steps_beyond_phases()
        self._first_request, self._loaded = False, None
        return Feed(self._train, self._training_batches)

    def val_dataloader(self) -> Any:
        if self._val is None:
            return []
        if isinstance(self._val, Mapping):
            return {name: self._evaluation_feed(each) for name, each in self._val.items()}
        return self._evaluation_feed(self._val)

    def _evaluation_feed(self, loader: ChunkLoader) -> Feed:
        self._check_ranks(loader)
        return Feed(loader, first_epoch)

    def _check_ranks(self, loader: ChunkLoader) -> None:
        check_ranks(loader, (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1))

    def _resume(self) -> None:
        if self._loaded is None:
            self._position.refuse_missing()
        if self._loaded and (position := self._loaded["position"]):
            self._position.load_state_dict(position)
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
        self._position.go_on()
        progress, batches = loop.epoch_loop.batch_progress, unfinished_epoch(loader)
        for batch in self._position.following(batches, lambda: progress.total.processed):
            is_empty = False
            if loader.ends_optimizer_step and loader.peek() is None:
                loop._data_fetcher.done = True
                next(batches, None)  # The loader moves on to its next epoch.
            yield for_averaging(batch, loader.accumulation_steps)
        if is_empty and is_spent(loader):
            self.trainer.should_stop = True


class _Length:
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


def _is_running(fit_loop: Any) -> bool:
    run = type(fit_loop).run.__code__
    return any(frame.f_code is run for frame, _ in traceback.walk_stack(None))


def _ask_again(fit_loop: Any) -> None:
    """Make the loop forget its data when it starts. No hook lies between that and the restore."""

    def run() -> None:
        del fit_loop.run
        fit_loop._combined_loader = None
        fit_loop.run()

    fit_loop.run = run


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
