"""The dataset: a sampler's chunks, read, shuffled and made into samples."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from chunkdata.arguments import check_bytes, check_choice, check_int
from chunkdata.data.epochs import EpochDataset
from chunkdata.data.guards import refuse_second_sharding
from chunkdata.data.iteration import ItemIterator
from chunkdata.data.sampler import DistributedChunkSampler, chunk_order, refuse_missing_rank
from chunkdata.errors import warn
from chunkdata.processes import launched_ranks, process_group_started
from chunkdata.readers.base import Reader, as_piece_reader
from chunkdata.readers.filters import Filters
from chunkdata.readers.subset import adapted, unsplit
from chunkdata.shared_int import SharedInt
from chunkdata.stream.beginning import with_settled_fields
from chunkdata.stream.builder import Builder
from chunkdata.stream.excluding import Excluded, Names, names_by_source
from chunkdata.stream.source import Source
from chunkdata.tasks.custom import AnyTask, as_task
from chunkdata.tasks.protocol import Task


class ChunkDataset(EpochDataset):
    """The samples of this rank's chunks, shuffled in a cache.

    Args:
        shuffle_cache: Whether to shuffle samples across the chunks that are open together.
        task: Makes rows of tokens from the samples, such as `Pretrain`.
        transform: Maps a sample before the task, or drops it by returning None. If it has a
            parameter named `rngs`, it gets seeded generators.
        filters: Keeps the rows that meet all conditions, such as `[("score", ">=", 3)]`.
        exclude: Documents whose tokens become padding, named as `trace` prints them, such as
            `["a.jsonl:17"]`; or the path of a file with such a name in each line.
        cache_bytes: The cache's size for built-in readers. The next fill is read beside it.
        cache_samples: Its size for custom readers.
        on_error: "raise" or "skip", for bad samples. By default the reader's.
    """

    _is_paired = False
    excluded: Excluded | None = None

    def __init__(
        self,
        chunk_sampler: DistributedChunkSampler,
        chunk_reader: Reader,
        shuffle_cache: bool = True,
        *,
        task: AnyTask | None = None,
        transform: Callable[..., Any] | None = None,
        filters: Sequence[Any] | None = None,
        exclude: Any = None,
        cache_bytes: int | str = "68MiB",
        cache_samples: int = 10_000,
        on_error: str | None = None,
    ) -> None:
        if not isinstance(chunk_sampler, DistributedChunkSampler):
            raise ValueError(
                "chunk_sampler must be a DistributedChunkSampler or a subclass, "
                f"not a {type(chunk_sampler).__name__}: other samplers pad or skip."
            )
        if not callable(chunk_reader):
            raise ValueError("chunk_reader must be a ChunkDataReader. For paths, use open_reader.")
        task = as_task(task)
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function, not {transform!r}.")
        chunks = chunk_sampler.num_chunks
        if isinstance(chunk_reader, Sized) and len(chunk_reader) != chunks:
            raise ValueError(
                f"The sampler has num_chunks={chunks} but the reader has {len(chunk_reader)} "
                "chunks, so data would be lost. Pass num_chunks=len(reader)."
            )
        if not chunks and not isinstance(chunk_reader, Sized):
            raise ValueError("The sampler has num_chunks=0. Pass the reader's number of chunks.")
        self.chunk_sampler = chunk_sampler
        self.chunk_reader = chunk_reader
        self.shuffle_cache = bool(shuffle_cache)
        self.task = task
        self.transform = transform
        self.filters = Filters.of(filters)
        self.cache_bytes = check_bytes("cache_bytes", cache_bytes)
        self.cache_samples = check_int("cache_samples", cache_samples)
        self.on_error: str = on_error or str(getattr(chunk_reader, "on_error", "raise"))
        check_choice("on_error", self.on_error, ("raise", "skip"))
        self._warned = SharedInt()
        if task and not task.carried.is_settled:
            source = self.source()
            self.task = with_settled_fields(task, source.reader, source.builder)
        self.exclude = Names()
        if exclude is not None:
            self.read_exclusions(exclude)

    def read_exclusions(
        self, documents: Any, folder: str = "", others: Collection[str] = ()
    ) -> None:
        """Sets `exclude`, the names, and `excluded`, which finds their documents in a block."""
        shelf = self.source().shelf
        self.exclude = names_by_source(documents, {"": shelf}, folder, others).get("", Names())
        self.excluded = Excluded([self.exclude], *shelf)

    def __repr__(self) -> str:
        reader, chunks = type(self.chunk_reader).__name__, self.chunk_sampler.num_chunks
        task = f", task={self.task!r}" if self.task else ""
        return (
            f"ChunkDataset({reader.lstrip('_')} with {chunks} chunks{task}, "
            f"shuffle={self.chunk_sampler.shuffle}, seed={self.chunk_sampler.seed})"
        )

    @property
    def _samplers(self) -> list[DistributedChunkSampler]:
        return [self.chunk_sampler]

    def _iterate(self) -> ItemIterator:
        return self.iterate_lap(0)

    def iterate_lap(self, lap: int, share: float = 1, is_whole: bool = False) -> ItemIterator:
        """This rank's share or this worker's part of it, with no lockstep; or the whole epoch."""
        sampler, worker = self.chunk_sampler, get_worker_info()
        if sampler.follows_group and process_group_started():
            sampler.rank, sampler.num_replicas = launched_ranks()
        refuse_missing_rank(sampler)
        self._refuse_second_sharding()
        if sampler.num_replicas > 1 and not (worker and worker.id) and not self._warned.get():
            self._warned.set(1)
            warn(
                "Outside a ChunkLoader, ranks get different numbers of batches, and DDP hangs when "
                "the first runs out. Use ChunkLoader, or torch's Join."
            )
        if is_whole:
            return ItemIterator(self, share, self.epoch, lap)
        return ItemIterator(self, share, self.epoch, lap, sampler.num_replicas, *self.own_stream())

    def own_stream(self) -> tuple[int, int]:
        """Outside a loader, each worker of each rank reads one. Its number, and their count."""
        sampler, worker = self.chunk_sampler, get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        return sampler.rank + sampler.num_replicas * number, sampler.num_replicas * workers

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker cannot see what wraps its DataLoader, but the pickling for it can.
        self._refuse_second_sharding()
        return super().__getstate__()

    def _refuse_second_sharding(self) -> None:
        if self.chunk_sampler.num_replicas > 1:
            refuse_second_sharding()

    def source(self, track_origins: bool = False) -> Source:
        """The settings as they are now. Here a user's reader is adapted to the protocol of ours."""
        sampler = self.chunk_sampler
        reader = adapted(self.chunk_reader, sampler.num_chunks)
        # A user's reader and transform may share state, so they take turns.
        shares_state = reader.is_custom and not reader.thread_safe
        exclusive = (*[unsplit(self.chunk_reader)] * shares_state, self.transform)
        has_images = self.task and self.task.processor
        builder = Builder(
            self.task,
            self.transform,
            self.shuffle_cache,
            self.on_error,
            track_origins,
            exclusive,
            notes_gaps=self._is_paired,
            filters=self.filters,
            access=getattr(unsplit(self.chunk_reader), "access", None) if has_images else None,
        )
        cache = reader.in_unit(bytes=self.cache_bytes, samples=self.cache_samples)
        order = partial(chunk_order, sampler)
        return Source(reader, builder, cache, sampler.seed, order, self.excluded)

    def paired(self) -> "ChunkDataset":
        """A copy whose row n must be line n, so that it counts blank lines as left out."""
        dataset = copy.copy(self)
        dataset._is_paired = True
        return dataset

    def with_task(self, task: Task) -> "ChunkDataset":
        """A copy that shares its epoch."""
        dataset = copy.copy(self)
        dataset.task = task
        return dataset

    def at_length(self, seq_len: int) -> "ChunkDataset":
        """Rows that overlap do so by as many tokens as before."""
        assert self.task is not None
        own, stride = self.task.lengths
        return self.with_task(self.task.at_length(seq_len, stride and seq_len - own + stride))

    def data_settings(self) -> dict[str, Any]:
        """What decides which samples a position stands for."""
        fingerprint = getattr(self.chunk_reader, "fingerprint", None)
        return {
            "data": str(fingerprint()) if fingerprint else None,
            "chunks": self.chunk_sampler.num_chunks,
            "seed": self.chunk_sampler.seed,
            "shuffle": self.chunk_sampler.shuffle,
            "shuffle_cache": self.shuffle_cache,
        }

    def row_settings(self) -> dict[str, Any]:
        """What decides the rows that those samples become."""
        own = self.task.settings() if self.task else {}
        return self.released_defaults() | {"cache": self.source().cache} | own

    def released_defaults(self) -> dict[str, Any]:
        """The row settings that an old state may lack."""
        # No release had filters, and one of its runs may need them to go on.
        filters = {"filters": self.filters and str(self.filters)}
        return filters | dict(self.task.released_defaults if self.task else {})

    def as_saved(self, settings: Mapping[str, Any], listing: str = "") -> "ChunkDataset":
        """With a state's value of each option that is unset, and whose default has changed.

        It is this dataset if there is none, and else a copy that shares its epoch.
        """
        task, reader = self.task, as_piece_reader(self.chunk_reader)
        saved, own = self.released_defaults() | dict(settings), self.row_settings()
        changes: dict[str, object] = {}
        if task and (values := {n: saved[n] for n in task.unset if saved[n] != own[n]}):
            changes = {"task": task.with_settings(values)}
        if reader is not None and reader.fingerprint() != saved.get("data"):
            released = reader.as_released()
            fits = released.fingerprint() == saved.get("data")
            if released is not reader and listing and not fits:  # Files have changed too.
                then, now = (len(each.compare([listing]).removed) for each in (released, reader))
                fits = then < now
            if fits:
                sampler = copy.copy(self.chunk_sampler)
                sampler.num_chunks = len(released)
                changes |= {"chunk_reader": released, "chunk_sampler": sampler}
        if not changes:
            return self
        dataset = copy.copy(self)
        vars(dataset).update(changes)
        return dataset
