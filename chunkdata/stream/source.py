"""A source: a dataset's settings fixed for one epoch, and the streams that it can open."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from chunkdata.randomness import derive
from chunkdata.readers.base import PieceReader
from chunkdata.readers.listings import ListedFile
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Piece
from chunkdata.readers.probing import probe
from chunkdata.readers.shelves import Shelf
from chunkdata.stream.blocks import cut_blocks
from chunkdata.stream.builder import Builder, PiecesOf
from chunkdata.stream.excluding import Excluded
from chunkdata.stream.geometry import (
    ONE_STREAM,
    Division,
    Geometry,
    Profile,
    Sizing,
    StreamCount,
)
from chunkdata.stream.judging import Judge
from chunkdata.stream.order import Dealt, Order, SeededOrder, replay_deals
from chunkdata.stream.position import EXTENT_SCALE, Position, Route
from chunkdata.stream.profiling import Profiler
from chunkdata.stream.reading import Reading
from chunkdata.stream.window import StartRead, read_in_place
from chunkdata.tasks.rows import TOKENS, Rows

_PROBES = 384
_PROBE_BYTES = 128 << 10
_PROBED_CHUNKS = 128
_MOST_GUESSED_SAMPLES = 200_000
_FEW_SOURCES = 4
# Of records as they are unpacked, an estimate builds this much, and reads that much: unless it has
# got through so few stored bytes that a decompressor's read-ahead would blur their number.
_MOST_BUILT, _MOST_READ, _LEAST_EXTENT = 96 << 20, 768 << 20, 1 << 20


class Part(NamedTuple):
    """Files that joined a pass together: those it began with, and those of each later addition."""

    streams: int
    hand: int = 1
    history: tuple[Dealt, ...] = ()
    pace: float = 1.0  # the rows that it gives, against those of the other parts
    files: str = ""  # as `PieceReader.listing` has them; empty for the reader's own
    entries: Sequence[ListedFile] = ()  # those files, as they were found on loading. Never saved.
    follows: int | None = None  # for files that came back, the part whose order they had

    def unopened(self) -> list[Route]:
        return [(Position(len(self.history), seat),) for seat in range(self.streams)]

    def turn_of(self, at: Position) -> tuple[int, int, int]:
        """Unshuffled windows come in this order."""
        hand = self.history[at.deal].hand if at.deal < len(self.history) else self.hand
        return at.deal, at.first // hand, at.seat


class Volume(NamedTuple):
    rows: int
    tokens: int

    @classmethod
    def of(cls, rows: Rows) -> "Volume":
        return cls(len(rows), int(rows.counts[:, TOKENS].sum()))

    @classmethod
    def total(cls, sizes: Sequence["Volume"]) -> "Volume":
        return cls(sum(each.rows for each in sizes), sum(each.tokens for each in sizes))


@dataclass(frozen=True)
class Source:
    reader: PieceReader
    builder: Builder
    cache: int  # in the reader's unit
    seed: int
    # The sampler's order for an epoch, a number of ranks and a number of chunks.
    order: Callable[[int, int, int], Order]
    excluded: Excluded | None = None

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.reader, self.builder)

    @property
    def shelf(self) -> tuple[Shelf, Needs]:
        """Where its documents are found by their names."""
        return Shelf(self.reader), self.builder.needs()

    def sizing(self, share: float = 1, count: StreamCount = ONE_STREAM) -> Sizing:
        task, transform, shuffle = self.builder.task, self.builder.transform, self.builder.shuffle
        return Sizing(self.reader, task, transform is not None, shuffle, self.cache, share, count)

    def profile(
        self,
        sizing: Sizing,
        start_read: StartRead = read_in_place,
        pieces_of: PiecesOf | None = None,
    ) -> Profile:
        return Profiler(sizing, self.builder, start_read, pieces_of).profile()

    def division(self, sizing: Sizing) -> Division:
        """As a new pass gets it."""
        return sizing.divide(self.profile(sizing))

    def geometry(self, share: float = 1) -> Geometry:
        """Of a stream that has this share of the cache to itself."""
        return self.sizing(share).divide(Profile()).geometry

    def reading(
        self,
        part: Part,
        geometry: Geometry,
        epoch: int,
        lap: int = 0,
        number: int = 0,
        *,
        order_ranks: int = 1,
        is_alone: bool = False,
    ) -> Reading:
        """That of part `number`. `lap` counts the passes of a cycling source within an epoch.

        A sampler subclass is asked for its order on `order_ranks` ranks. A stream that `is_alone`
        takes no turns with the others.
        """
        reader = self.reader.as_listed(part.entries) if part.files else self.reader
        key, shuffle = derive(self.seed, _epoch_of(epoch, lap), "cache"), self.builder.shuffle
        if ordered_as := number if part.follows is None else part.follows:
            key = derive(key, "part", ordered_as)
            order: Order = SeededOrder(len(reader), key if shuffle else None)
        else:
            order = self.order_of(part, epoch, lap, order_ranks)
        deals = replay_deals(order, part.history, part.streams, part.hand)
        by_hands = not shuffle and not is_alone
        watch = partial(self.judge.watch, not (epoch or lap or number))
        options = self.cache, by_hands, watch, self.excluded
        return Reading(reader, self.builder, deals, geometry, key, *options)

    def order_of(self, part: Part, epoch: int, lap: int, ranks: int) -> Order:
        """The sampler's, for the first part of a pass."""
        chunks = sum(entry.chunks for entry in part.entries) if part.files else len(self.reader)
        return self.order(_epoch_of(epoch, lap), ranks, chunks)

    def has_rows(self) -> bool:
        """Reads as far as the first."""
        blocks = self.reading(Part(1), self.geometry(), 0).blocks((Position(0, 0),))
        return any(len(block.rows) for block in blocks)

    def count(
        self,
        division: Division,
        epoch: int,
        streams: Sequence[int],
        advance: Callable[[float], object] = lambda _: None,
    ) -> Volume:
        """What these streams make in an epoch. `advance` hears of each block's stored size."""
        self.reader.refuse_one_shot()
        reading = self.reading(Part(division.streams, division.hand), division.geometry, epoch)
        sizes = []
        for stream in streams:
            for block in reading.blocks((Position(0, stream),)):
                sizes.append(Volume.of(block.rows))
                advance(block.mark.extent_of(block.mark.end) / EXTENT_SCALE)
        return Volume.total(sizes)

    def estimate(self, division: Division, epoch: int, reach: int = 1) -> Volume:
        """Scale up what evenly spaced probes make. Data no larger than the probes is counted."""
        self.reader.refuse_one_shot()
        in_bytes, geometry = not self.reader.is_custom, division.geometry
        probes, width = (_PROBES, _PROBE_BYTES) if in_bytes else (_PROBED_CHUNKS, 1)
        is_small = self.reader.size <= probes * width
        pieces = self._probe(probes, width, geometry, reach)
        if in_bytes:
            kept, is_all = _thinned(pieces, _MOST_BUILT)
            pieces, is_small = iter(kept), is_small and is_all
        if is_small:
            return self.count(division, epoch, range(division.streams))
        sizes, extent = [], 0.0
        for fill in _in_fills(pieces, geometry.cache):
            extent += sum(piece.extent for piece in fill)
            sizes.append(self._size_of(fill, geometry))
        return Volume(*(round(each * self.reader.size / extent) for each in Volume.total(sizes)))

    def guess_rows(self, among: int = 1) -> float:
        """Rougher and quicker: the records of a few probes, and the rows that some of them make.

        Each `among` many sources gets smaller probes. Bad samples are left for the run to report.
        """
        if self.reader.is_one_shot:
            return self.cache
        in_bytes, geometry = not self.reader.is_custom, self.geometry()
        probes, width = (16, _PROBE_BYTES) if in_bytes else (32, 1)
        width //= 4 if in_bytes and among > _FEW_SOURCES else 1
        lenient = replace(self, builder=replace(self.builder, on_error="skip"))
        pieces = lenient._probe(probes, width, geometry)
        if in_bytes:
            built, _ = _thinned(pieces, geometry.block)
            extent = sum(piece.extent for piece in built)
            return lenient._size_of(built, geometry).rows * self.reader.size / (extent or np.inf)
        built, records, extent, room = [], 0, 0.0, geometry.block
        for piece in pieces:
            records, extent = records + len(piece.records), extent + piece.extent
            if room > 0:
                built.append(piece)
                room -= int(piece.sizes.sum())
            if records > _MOST_GUESSED_SAMPLES:
                break  # Chunks this long tell their size only by being read.
        if not records:
            return 0
        rows = lenient._size_of(built, geometry).rows
        density = rows / max(1, sum(len(each.records) for each in built))
        return records * density * self.reader.size / max(extent, 1)

    def _probe(
        self, probes: int, width: int, geometry: Geometry, reach: int = 1
    ) -> Iterator[Piece]:
        needs = self.builder.needs(width, geometry.piece)

        def pieces_of(index: int) -> Iterator[Piece]:
            return self.builder.pieces(self.reader, needs, index)

        return probe(pieces_of, self.reader.chunk_extents(), probes * width, probes, reach)

    def _size_of(self, pieces: list[Piece], geometry: Geometry) -> Volume:
        jobs = cut_blocks(Position(0, 0), pieces, True, geometry, True, 0)
        sizes = []
        while jobs:
            job = self.excluded.marked(jobs.pop()) if self.excluded else jobs.pop()
            block = self.builder.build(job)
            jobs += job.after(block.mark.position)
            sizes.append(Volume.of(block.rows))
        return Volume.total(sizes)


def _epoch_of(epoch: int, lap: int) -> int:
    return derive(epoch, lap) % 2**31 if lap else epoch


def _thinned(pieces: Iterator[Piece], room: int) -> tuple[list[Piece], bool]:
    """Evenly spread ones that fit in `room`, with their share of the extent; and if that is all."""
    kept, every, held, read, extent = list[Piece](), 1, 0, 0, 0.0
    for number, piece in enumerate(pieces):
        size = int(piece.sizes.sum())
        read, extent = read + size, extent + piece.extent
        if not number:
            first = read, extent
        if not number % every:
            if held > room and len(kept) % 2 == 0:
                kept, every = kept[::2], 2 * every
                held = sum(int(each.sizes.sum()) for each in kept)
            kept.append(piece)
            held += size
        if read > _MOST_READ and extent > _LEAST_EXTENT + first[1]:
            read, extent = read - first[0], extent - first[1]  # It was charged for the read-ahead.
            break
    if every > 1:
        kept = [replace(each, extent=extent * int(each.sizes.sum()) / read) for each in kept]
    return kept, every == 1


def _in_fills(pieces: Iterator[Piece], budget: int) -> Iterator[list[Piece]]:
    fill, used = [], 0
    for piece in pieces:
        fill.append(piece)
        used += int(piece.sizes.sum())
        if used >= budget:
            yield fill
            fill, used = [], 0
    if fill:
        yield fill
