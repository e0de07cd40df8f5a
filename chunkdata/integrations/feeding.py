"""What every adapter does between a loader and a trainer."""

from collections.abc import Callable, Iterator
from typing import Any

from chunkdata.errors import ChunkDataError
from chunkdata.loading.loader import ChunkLoader
from chunkdata.tasks.batch import Batch


def check_loader(name: str, loader: object) -> None:
    if not isinstance(loader, ChunkLoader):
        raise ValueError(
            f"{name} must be a ChunkLoader, not a {type(loader).__name__}. "
            "Make one with chunkdata.load(...) or ChunkLoader(dataset, batch_size)."
        )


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


def unfinished_epoch(loader: ChunkLoader) -> Iterator[Any]:
    """The rest of the epoch, or the next epoch after a state saved at the last step.

    Trainers take an empty iterator for an empty dataset.
    """
    empty = True
    for batch in loader:
        empty = False
        yield batch
    if empty:
        yield from loader


def first_epoch(loader: ChunkLoader) -> Iterator[Any]:
    """Every evaluation sees the same rows."""
    loader.dataset.reset(0)
    yield from loader


class Feed:
    """An iterable that has none of the attributes by which trainers take over a loader."""

    def __init__(
        self, loader: ChunkLoader, batches: Callable[[ChunkLoader], Iterator[Any]]
    ) -> None:
        self.loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches(self.loader)


def missing_position() -> ChunkDataError:
    return ChunkDataError(
        "The checkpoint does not hold a ChunkLoader's position, so its samples would be trained on "
        "again. Pass force_override_state_dict=True to start the data from the beginning."
    )
