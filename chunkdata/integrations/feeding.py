"""What every adapter does between a loader and a trainer."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch.distributed as dist

from chunkdata.batch.batch import Batch
from chunkdata.errors import ChunkDataError
from chunkdata.loader.adapting import is_spent, rewind_alone
from chunkdata.loader.loader import ChunkLoader
from chunkdata.readers.files import FileReader
from chunkdata.readers.origins import Origin
from chunkdata.readers.subset import unsplit
from chunkdata.storage.files import File
from chunkdata.stream.beginning import first_blocks

_END = object()

_FIRST_ITEMS = 32


def check_loader(name: str, loader: object) -> None:
    if not isinstance(loader, ChunkLoader):
        raise ValueError(
            f"{name} must be a ChunkLoader, not a {type(loader).__name__}. "
            "Make one with chunkdata.load(...) or ChunkLoader(dataset, batch_size)."
        )


def sources_of(loader: ChunkLoader) -> list[Any]:
    """Its dataset, or those that it mixes."""
    return list(getattr(loader.dataset, "datasets", {"": loader.dataset}).values())


def fields_of(loader: ChunkLoader) -> frozenset[str]:
    """The names in its tasks' `fields`."""
    tasks = (each.task for each in sources_of(loader))
    return frozenset().union(*(task.carried.names for task in tasks if task))


def first_items(loader: ChunkLoader) -> Iterator[tuple[Any, list[Origin]]]:
    """Some of each source's first rows, the same on all ranks. The loader stays where it is."""
    for dataset in sources_of(loader):
        source = dataset.source(track_origins=True)
        blocks = (block.rows for block, _ in first_blocks(source.reader, source.builder))
        pairs = (zip(dataset.task.items(e), e.columns["origins"], strict=True) for e in blocks)
        yield from islice(chain.from_iterable(pairs), _FIRST_ITEMS)


def refuse_trained_files(train: ChunkLoader, evaluation: object) -> None:
    """Those of an evaluation loader, or of a dict of them, that a folder or glob gave `train`."""
    loaders = evaluation.values() if isinstance(evaluation, Mapping) else [evaluation]
    for loader in (each for each in loaders if isinstance(each, ChunkLoader)):
        held_out = [file for source in sources_of(loader) for file in _files_of(source)]
        sizes = {file.size for file in held_out}
        for source in sources_of(train):
            files = _files_of(source)
            places = {_place_of(file) for file in files if file.size in sizes and not file.named}
            both = [file.path for file in held_out if _place_of(file) in places]
            # With the very same files, the two differ by a split or a filter, or are meant not to.
            if both and not (len(both) == len(files) or _is_split(source, loader)):
                raise ChunkDataError(
                    f"{both[0]} is evaluated on, but the training loader's folder or glob holds it "
                    "too, so it is not held out. Move it or narrow the glob. To train on it all "
                    "the same, list the training files by name."
                )


def _files_of(source: Any) -> list[File]:
    reader = unsplit(source.chunk_reader)
    return [file for file, _ in reader.files] if isinstance(reader, FileReader) else []


def _place_of(file: File) -> str:
    return os.path.realpath(file.path) if file.is_local else file.identity


def _is_split(source: Any, loader: ChunkLoader) -> bool:
    datasets = source, *sources_of(loader)
    return all(
        each.filters or unsplit(each.chunk_reader) is not each.chunk_reader for each in datasets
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
    if isinstance(batch, Batch) and "num_items_in_batch" in batch:
        batch["num_items_in_batch"] = batch["num_items_in_batch"] / steps
    return batch


def unfinished_epoch(loader: ChunkLoader, end: float = math.inf) -> Iterator[Any]:
    """The rest of the epoch, or the next epoch after a state saved at the last step.

    Trainers take an empty iterator for an empty dataset. Epochs from `end` on are not begun.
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


class Feed:
    """An iterable that has none of the attributes by which trainers take over a loader."""

    def __init__(
        self, loader: ChunkLoader, batches: Callable[[ChunkLoader], Iterator[Any]]
    ) -> None:
        self.loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches(self.loader)


class Position:
    """A loader's position in a trainer's checkpoint, loaded as the user asked.

    A checkpoint holds no gradients. So inside an optimizer step the position is that of the step's
    start. Between steps it is the loader's own, with whatever a callback has changed since.
    """

    def __init__(self, loader: ChunkLoader, force: bool = False, adapt: bool = False) -> None:
        self.loader, self.force, self.adapt = loader, force, adapt
        self._step_start: Callable[[], dict[str, Any]] | None = None
        self._progress: Callable[[], int] = int
        self._fetched_at = 0

    def following(self, batches: Iterator[Any], progress: Callable[[], int]) -> Iterator[Any]:
        """`progress` is a count of the trainer's that moves on once it has trained what it took."""
        self._progress = progress
        while True:
            start = self._open_step() or self.loader.bookmark()
            if (batch := next(batches, _END)) is _END:
                return
            self._step_start, self._fetched_at = start, progress()
            yield batch

    @property
    def is_inside_step(self) -> bool:
        return self._open_step() is not None

    def _open_step(self) -> Callable[[], dict[str, Any]] | None:
        is_trained = self.loader.ends_optimizer_step and self._progress() != self._fetched_at
        return None if is_trained else self._step_start

    def go_on(self) -> None:
        """Make the next `iter()` begin after the last optimizer step, wherever the trainer left."""
        if self.is_inside_step or (self._step_start and self.loader.rewind and self.loader.step):
            self.loader.load_state_dict(self.state_dict())
        self._step_start = None

    def state_dict(self) -> dict[str, Any]:
        return (self._open_step() or self.loader.bookmark())()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step_start = None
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
