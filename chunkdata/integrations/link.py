"""What every adapter does between a loader and a trainer."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from chunkdata.batch.batch import Batch
from chunkdata.errors import ChunkDataError
from chunkdata.integrations.checks import check_loader, check_ranks, follow_accumulation
from chunkdata.loader.adapting import is_spent, rewind_alone
from chunkdata.loader.loader import ChunkLoader

_END = object()


class TrainerLink:
    """Hands a trainer its batches, and keeps the loader's position for its checkpoints.

    A checkpoint holds no gradients. So inside an optimizer step the position is that of the step's
    start. Between steps it is the loader's own, with whatever a callback has changed since.

    `progress`, where a method takes it, is a count of the trainer's that moves on once it has
    trained on what it took. Without one, a batch counts as trained when it is handed out.

    Args:
        force: The user's `force_override_state_dict`. It and `adapt` go to `load_state_dict`.
    """

    def __init__(self, loader: ChunkLoader, force: bool = False, adapt: bool = False) -> None:
        check_loader("loader", loader)
        self.loader, self.force, self.adapt = loader, force, adapt
        self.step_size = 1  # the batches in the optimizer step at hand, unless that is short
        self._step_start: Callable[[], dict[str, Any]] | None = None
        self._progress: Callable[[], int] | None = None
        self._fetched_at = 0

    def fit(self, ranks: int, accumulation: int, setting: str) -> None:
        """To the trainer's data-parallel ranks, and to its accumulation, which `setting` names."""
        check_ranks(self.loader, ranks)
        follow_accumulation(self.loader, accumulation, setting)

    def rest_of_epoch(self, progress: Callable[[], int] | None = None) -> Iterator[Any]:
        """It never turns to the next. So after a state from an epoch's last step it is empty."""
        if not is_spent(self.loader):
            yield from self.following(iter(self.loader), progress)

    def following(
        self, batches: Iterator[Any], progress: Callable[[], int] | None
    ) -> Iterator[Any]:
        """Nothing is read ahead, or a callback's change to the loader would come a step late."""
        loader, begins_step = self.loader, True
        self._progress, self.step_size = progress, loader.accumulation_steps
        while True:
            start = self._open_step() or loader.bookmark()
            if (batch := next(batches, _END)) is _END:
                return
            self._step_start, self._fetched_at = start, progress() if progress else 0
            if loader.sets_accumulation:
                if begins_step:
                    self.step_size = 1 + loader.batches_left_in_step
                begins_step = loader.ends_optimizer_step
            yield batch

    @property
    def is_inside_step(self) -> bool:
        return self._open_step() is not None

    def _open_step(self) -> Callable[[], dict[str, Any]] | None:
        is_trained = self._progress is None or self._progress() != self._fetched_at
        return None if is_trained and self.loader.ends_optimizer_step else self._step_start

    def go_on(self) -> None:
        """Make the next `iter()` begin after the last optimizer step, wherever the trainer left."""
        if self.is_inside_step or (self._step_start and self.loader.rewind and self.loader.step):
            self.loader.load_state_dict(self.state_dict())
        self._step_start = None

    def state_dict(self) -> dict[str, Any]:
        return (self._open_step() or self.loader.bookmark())()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """None stands for a checkpoint that holds no position."""
        if state is not None:
            self._step_start = None
            options = {"adapt": self.adapt, "force_override_state_dict": self.force}
            if (changes := self.loader.load_state_dict(state, **options)) is not None:
                tell(str(changes))
        elif not self.force:
            raise ChunkDataError(
                "The checkpoint does not hold a ChunkLoader's position, so its samples would be "
                "trained on again. Pass force_override_state_dict=True to start the data from the "
                "beginning."
            )


class Relay:
    """An iterable that has none of the attributes by which trainers take over a loader."""

    def __init__(
        self, loader: ChunkLoader, batches: Callable[[ChunkLoader], Iterator[Any]]
    ) -> None:
        self.loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches(self.loader)


def unfinished_epoch(loader: ChunkLoader, end: float = math.inf) -> Iterator[Any]:
    """The rest of the epoch, or the next epoch after a state saved at the last step.

    It is for trainers that take an empty iterator for an empty dataset. One that enters its saved
    epoch again would train an epoch too many. Epochs from `end` on are not begun.
    """
    empty = True
    for _ in range(2):
        if empty and loader.epoch < end and not is_spent(loader):
            for batch in loader:
                empty = False
                yield batch


def first_epoch(loader: ChunkLoader) -> Iterator[Any]:
    """Every evaluation sees the same rows."""
    rewind_alone(loader)
    yield from loader


def for_averaging(batch: Any, steps: int) -> Any:
    """For trainers that divide each loss by `steps`, which `num_items_in_batch` covers already."""
    if isinstance(batch, Batch) and "num_items_in_batch" in batch:
        batch["num_items_in_batch"] = batch["num_items_in_batch"] / steps
    return batch


def tell(message: str) -> None:
    """One line in the job's log, for what is no fault."""
    if not dist.is_initialized() or not dist.get_rank():
        logging.getLogger("chunkdata").warning(message)
