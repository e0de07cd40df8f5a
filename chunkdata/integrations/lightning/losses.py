"""The callback by which `ChunkDataModule` logs a mixture's training loss by source."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback

from chunkdata.integrations.training_losses import TrainingLosses, is_worth_logging
from chunkdata.loader.loader import ChunkLoader


class LogLossBySource(Callback):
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
