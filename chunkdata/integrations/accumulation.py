"""Trainers count on a fixed number of batches to an optimizer step. A loader's steps may differ."""

from collections.abc import Iterable, Iterator
from typing import Any

from chunkdata.loader.loader import ChunkLoader


def with_step_sizes(loader: ChunkLoader, batches: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    """Each batch, and the number of batches that its optimizer step has, unless that is short."""
    size, is_first = loader.accumulation_steps, True
    for batch in batches:
        if is_first and loader.sets_accumulation:
            size = 1 + loader.batches_left_in_step
        is_first = loader.ends_optimizer_step
        yield batch, size


def refuse_varying_steps(loader: ChunkLoader, trainer: str) -> None:
    if loader.sets_accumulation:
        raise ValueError(
            f"A phase names global_batch or seq_len, and {trainer} keeps the shape of a step for "
            "the whole run. Leave those out of the phases, or train with ChunkTrainer, Accelerate, "
            "DeepSpeed or a loop of your own."
        )


class StepSize(int):
    """For Trainer's `gradient_accumulation_steps`, in a step that begins after `before` batches.

    Trainer begins and ends a step where its count of batches, modulo that setting, is 0.
    """

    before = 0

    def __rmod__(self, count: int) -> int:
        return (int(count) - self.before) % int(self)

    def __reduce__(self) -> tuple[Any, ...]:  # Checkpoints hold the arguments.
        return int, (int(self),)


class EndOfStep(int):
    """For Trainer's `steps_in_epoch`, at which it ends a step too, and before 5.27 a short one.

    An epoch's length is not known ahead, so this one equals the number of the last fetched batch.
    """

    fetched = 0
    __hash__ = int.__hash__

    def __eq__(self, number: object) -> bool:
        return number == self.fetched
