"""A dataset's settings, fixed for one run: how to read its chunks and build its blocks."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from chunkdata.readers.base import as_piece_reader
from chunkdata.readers.pieces import Needs
from chunkdata.shuffling.blocks import Block, Jobs, cut_jobs, finish_block
from chunkdata.shuffling.building import BlockBuilder
from chunkdata.shuffling.chunks import OpenChunks, Reader
from chunkdata.shuffling.deals import Deal
from chunkdata.shuffling.places import Geometry, Place
from chunkdata.shuffling.windows import FillReader, StartRead

_PIECE_BYTES = 1 << 20
_PIECE_SAMPLES = 128
_PLAIN_BLOCK_BYTES = 3 << 20
_PLAIN_BLOCK_SAMPLES = 512
# What a custom reader's sample is taken to weigh, when a task asks for a block size in bytes.
_BYTES_PER_SAMPLE = 1536
_LEAST_SHARED_BYTES = 4 << 20
_LEAST_SHARED_SAMPLES = 2048


@dataclass(frozen=True)
class Recipe:
    reader: Reader
    builder: BlockBuilder
    cache: int  # in bytes, or in samples for a custom reader

    @property
    def is_custom(self) -> bool:
        return as_piece_reader(self.reader) is None

    @property
    def concurrency(self) -> int:
        reader = as_piece_reader(self.reader)
        return 1 if reader is None else reader.concurrency

    def geometry(self, share: float = 1) -> Geometry:
        """The sizes for a source that gets this share of the cache."""
        task = self.builder.task
        least = _LEAST_SHARED_SAMPLES if self.is_custom else _LEAST_SHARED_BYTES
        cache = max(int(self.cache * share), min(self.cache, least))
        if self.is_custom:
            piece = _PIECE_SAMPLES
            block = task.block_bytes // _BYTES_PER_SAMPLE if task else _PLAIN_BLOCK_SAMPLES
        else:
            piece, block = _PIECE_BYTES, task.block_bytes if task else _PLAIN_BLOCK_BYTES
        records = 0 if task else _PLAIN_BLOCK_SAMPLES
        return Geometry(cache, max(1, min(piece, cache // 4)), min(block, cache), records)

    def open_chunks(self) -> OpenChunks:
        task = self.builder.task
        needs = task.needs if task else Needs()
        # A transform may read any column.
        return OpenChunks(
            self.reader, replace(needs, columns=None) if self.builder.transform else needs
        )


@dataclass(frozen=True)
class Route:
    """One lane's way through one pass of a source."""

    recipe: Recipe
    deals: Sequence[Deal]
    lane: int
    place: Place
    geometry: Geometry
    key: int

    def jobs(self, start_read: StartRead, ahead: int = 1) -> Iterator[Jobs]:
        """For each fill, which is read when it is asked for, the jobs of its blocks."""
        shuffle = self.recipe.builder.shuffle
        reader = FillReader(self.deals, self.lane, self.geometry, shuffle, start_read, ahead)
        cut = partial(cut_jobs, geometry=self.geometry, shuffle=shuffle, key=self.key)
        return map(cut, reader.fills(self.place))

    def blocks(self) -> Iterator[Block]:
        """With no prefetch: only reads from object storage overlap."""
        chunks, ahead = self.recipe.open_chunks(), self.recipe.concurrency
        pool = ThreadPoolExecutor(ahead, "chunkdata-read")

        def start_read(ticket: int, index: int) -> Callable[[], Any]:
            read = partial(chunks.next_piece, ticket, index, self.geometry.piece)
            return pool.submit(read).result if ahead > 1 else read

        try:
            for jobs in self.jobs(start_read, ahead):
                for mark, job in jobs:
                    yield finish_block(mark, self.recipe.builder.build(job()))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
