"""The data module that feeds `trainer.fit`."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.strategies import DeepSpeedStrategy

from chunkdata.integrations.checks import (
    check_hooks,
    check_loader,
    check_ranks,
    refuse_varying_steps,
)
from chunkdata.integrations.lightning.loops import accumulate_as_ddp_does, align_counters
from chunkdata.integrations.lightning.losses import LogLossBySource
from chunkdata.integrations.link import Relay, TrainerLink, first_epoch, for_averaging
from chunkdata.integrations.sources import refuse_trained_files
from chunkdata.loader.adapting import has_phases, is_spent, phase_steps_left
from chunkdata.loader.loader import ChunkLoader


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
            LogLossBySource.attach(self.trainer, self._train)

    def teardown(self, stage: str) -> None:
        vars(self.trainer.fit_loop).pop("run", None)
        LogLossBySource.attach(self.trainer, None)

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
            accumulate_as_ddp_does(self.trainer)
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
        align_counters(self.trainer.fit_loop, self._train.accumulation_steps)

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
        batches = self._link.epoch(lambda: progress.total.processed)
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
