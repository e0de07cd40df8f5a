"""Trainer counts on a fixed number of batches to an optimizer step. A loader's steps may differ."""

from typing import Any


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
