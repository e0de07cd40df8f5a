"""What every adapter does between a loader and a trainer."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from chunkdata.errors import ChunkDataError
from chunkdata.loader.loader import ChunkLoader
from chunkdata.tasks.batch import Batch


def check_loader(name: str, loader: object) -> None:
    if not isinstance(loader, ChunkLoader):
        raise ValueError(
            f"{name} must be a ChunkLoader, not a {type(loader).__name__}. "
            "Make one with chunkdata.load(...) or ChunkLoader(dataset, batch_size)."
        )


def sources_of(loader: ChunkLoader) -> list[Any]:
    """Its dataset, or those that it mixes."""
    return list(getattr(loader.dataset, "datasets", {"": loader.dataset}).values())


def check_ranks(loader: ChunkLoader, data_parallel_ranks: int) -> None:
    ranks = loader.num_replicas
    if ranks != data_parallel_ranks:
        raise ChunkDataError(
            f"The loader shares its data among {ranks} ranks, but the trainer has "
            f"{data_parallel_ranks} data-parallel ranks, so samples would repeat or be mixed up. "
            "Give the loader the data-parallel group=, and leave distributed=True."
        )


def follow_accumulation(loader: ChunkLoader, steps: int, setting: str) -> None:
    """A loader left at the default takes the trainer's number of batches to an optimizer step."""
    if loader.accumulation_steps not in (1, steps):
        raise ValueError(
            f"The loader has accumulation_steps={loader.accumulation_steps} but the trainer has "
            f"{setting}={steps}, so the loss would be scaled wrongly. Set only {setting}."
        )
    loader.accumulation_steps = steps


def for_averaging(batch: Any, steps: int) -> Any:
    """For trainers that divide each loss by `steps`, which `num_items_in_batch` covers already."""
    if isinstance(batch, Batch):
        batch["num_items_in_batch"] = batch["num_items_in_batch"] / steps
    return batch


def unfinished_epoch(loader: ChunkLoader, end: float = math.inf) -> Iterator[Any]:
    """The rest of the epoch, or the next epoch after a state saved at the last step.

    Trainers take an empty iterator for an empty dataset. Epochs from `end` on are not begun.
    """
    empty = True
    for _ in range(2):
        if empty and loader.epoch < end:
            for batch in loader:
                empty = False
                yield batch


def first_epoch(loader: ChunkLoader) -> Iterator[Any]:
    """Every evaluation sees the same rows."""
    loader.dataset.reset(0)
    empty = True
    for batch in loader:
        empty = False
        yield batch
    if empty:
        raise ChunkDataError(
            "The evaluation loader has no batches, so there is no loss to report. Give its split a "
            "larger share, leave drop_last off, or train without it."
        )


class Feed:
    """An iterable that has none of the attributes by which trainers take over a loader."""

    def __init__(
        self, loader: ChunkLoader, batches: Callable[[ChunkLoader], Iterator[Any]]
    ) -> None:
        self.loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches(self.loader)


@dataclass
class Position:
    """A loader's position in a trainer's checkpoint, loaded as the user asked."""

    loader: ChunkLoader
    force: bool = False
    adapt: bool = False

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        options = {"adapt": self.adapt, "force_override_state_dict": self.force}
        if (changes := self.loader.load_state_dict(state, **options)) is not None:
            tell(str(changes))

    def refuse_missing(self) -> None:
        if not self.force:
            raise ChunkDataError(
                "The checkpoint does not hold a ChunkLoader's position, so its samples would be "
                "trained on again. Pass force_override_state_dict=True to start the data from the "
                "beginning."
            )


def tell(message: str) -> None:
    """One line in the job's log, for what is no fault."""
    if not dist.is_initialized() or not dist.get_rank():
        logging.getLogger("chunkdata").warning(message)
