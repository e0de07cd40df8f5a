"""A source: a dataset's settings fixed for one epoch, and the streams that it can open."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from chunkdata.hashing import derive
from chunkdata.readers.base import PieceReader, probe
from chunkdata.readers.listings import Entry
from chunkdata.readers.pieces import Piece
from chunkdata.stream.blocks import Builder, cut_blocks
from chunkdata.stream.order import Order, SeededOrder, replay_deals
from chunkdata.stream.position import EXTENT_SCALE, Geometry, Position, Route
from chunkdata.stream.stream import Streams
from chunkdata.tasks.protocol import TOKENS, Rows

_PIECE_BYTES = 1 << 20
_PIECE_SAMPLES = 128
_PLAIN_BLOCK_BYTES = 3 << 20
_PLAIN_BLOCK_SAMPLES = 512
# What a custom reader's sample is taken to weigh, when a task asks for a block size in bytes.
_BYTES_PER_SAMPLE = 1536
_LEAST_SHARED_BYTES = 4 << 20
_LEAST_SHARED_SAMPLES = 2048
# A block pads half a row. With this much text for each position, that is about 0.35%.
_SMALL_BLOCK_BYTES_PER_POSITION = 640
_LEAST_SMALL_BLOCK_BYTES = 256 << 10

_PROBES = 384
_PROBE_BYTES = 128 << 10
_PROBED_CHUNKS = 128
# A part's streams take a turn once in so many ticks, unless they joined a pass that was under way.
PERIOD = 1024


class Part(NamedTuple):
    """Files that joined a pass together: those it began with, and those of each later addition."""

    lanes: int  # its number of streams
    geometries: tuple[Geometry, ...]  # of each deal
    # For each earlier deal, the number of chunks that each of its lanes opened.
    history: tuple[tuple[int, ...], ...] = ()
    files: str = ""  # as `PieceReader.listing` has them; empty for the reader's own
    period: int = PERIOD
    entries: Sequence[Entry] = ()  # those files, as they were found on loading. Never saved.

    @property
    def memory(self) -> int:
        """The cache of all its streams, or of one rank's."""
        return self.geometries[-1].cache * (self.lanes if self.geometries[-1].small else 1)

    def unopened(self) -> list[Route]:
        return [(Position(len(self.history), lane),) for lane in range(self.lanes)]


class Size(NamedTuple):
    rows: int
    tokens: int

    @classmethod
    def of(cls, rows: Rows) -> "Size":
        return cls(len(rows), int(rows.counts[:, TOKENS].sum()))

    @classmethod
    def total(cls, sizes: Sequence["Size"]) -> "Size":
        return cls(sum(each.rows for each in sizes), sum(each.tokens for each in sizes))


@dataclass(frozen=True)
class Source:
    reader: PieceReader
    builder: Builder
    cache: int  # in bytes, or in samples for a custom reader
    seed: int
    # The sampler's order for an epoch, a number of ranks and a number of chunks.
    order: Callable[[int, int, int], Order]

    def geometry(self, share: float = 1, streams: int | None = None, scale: float = 1) -> Geometry:
        """With this share of the cache: a rank's sizes, or those of one of `streams`."""
        task, in_bytes = self.builder.task, self.reader.weighs_bytes
        unit = 1 if in_bytes else _BYTES_PER_SAMPLE
        piece = _PIECE_BYTES if in_bytes else _PIECE_SAMPLES
        plain_block = _PLAIN_BLOCK_BYTES if in_bytes else _PLAIN_BLOCK_SAMPLES
        block = task.block_bytes // unit if task else plain_block
        records = 0 if task else _PLAIN_BLOCK_SAMPLES
        if streams is None:
            least = _LEAST_SHARED_BYTES if in_bytes else _LEAST_SHARED_SAMPLES
            cache = max(int(self.cache * share), min(self.cache, least))
            return Geometry(cache, max(1, min(piece, cache // 4)), min(block, cache), records)
        least = _SMALL_BLOCK_BYTES_PER_POSITION * task.seq_len if task else 0
        least = min(block, int(scale * max(least, _LEAST_SMALL_BLOCK_BYTES)) // unit, self.cache)
        streams = min(streams, len(self.reader) or 1)
        cache = max(int(self.cache * share / streams), least)
        piece = max(1, min(piece, cache // 5))
        return Geometry(cache, piece, min(block, cache), records, max(64, 64 // streams * 8), True)

    def streams(
        self, part: Part, epoch: int, lap: int = 0, number: int = 0, ranks: int | None = None
    ) -> Streams:
        """Those of part `number`. `lap` counts the passes of a cycling source within an epoch."""
        if lap:
            epoch = derive(epoch, lap) % 2**31
        reader = self.reader.as_listed(part.entries) if part.files else self.reader
        key = derive(self.seed, epoch, "cache")
        if number:
            key = derive(key, "part", number)
            order: Order = SeededOrder(len(reader), key if self.builder.shuffle else None)
        else:
            ranks = ranks or (len(part.history[0]) if part.history else part.lanes)
            order = self.order(epoch, ranks, len(reader))
        deals = replay_deals(order, part.history, part.lanes)
        return Streams(reader, self.builder, deals, part.geometries, key)

    def count(
        self,
        part: Part,
        epoch: int,
        lanes: Sequence[int],
        advance: Callable[[float], object] = lambda _: None,
    ) -> Size:
        """What these streams make in an epoch. `advance` hears of each block's stored size."""
        self.reader.refuse_one_shot()
        streams, sizes = self.streams(part, epoch), []
        for lane in lanes:
            for block in streams.blocks((Position(0, lane),)):
                sizes.append(Size.of(block.rows))
                advance(block.mark.extent / EXTENT_SCALE)
        return Size.total(sizes)

    def estimate(self, part: Part, epoch: int, reach: int = 1) -> Size:
        """Scale up what evenly spaced probes make. Data no larger than the probes is counted."""
        self.reader.refuse_one_shot()
        in_bytes, geometry = self.reader.weighs_bytes, part.geometries[-1]
        probes, width = (_PROBES, _PROBE_BYTES) if in_bytes else (_PROBED_CHUNKS, 1)
        if self.reader.size <= probes * width:
            return self.count(part, epoch, range(part.lanes))
        pieces = self._probe(probes, width, geometry, reach)
        sizes, extent = [], 0.0
        for fill in _in_fills(pieces, geometry.cache):
            extent += sum(piece.extent for piece in fill)
            sizes.append(self._size_of(fill, geometry))
        return Size(*(round(each * self.reader.size / extent) for each in Size.total(sizes)))

    def guess_rows(self) -> float:
        """Rougher and quicker: the records of a few probes, and the rows that some of them make."""
        if self.reader.is_one_shot:
            return self.cache
        in_bytes, geometry = self.reader.weighs_bytes, self.geometry()
        probes, width = (16, _PROBE_BYTES) if in_bytes else (32, 1)
        built: list[Piece] = []
        records, extent, room = 0, 0.0, geometry.block
        for piece in self._probe(probes, width, geometry):
            records, extent = records + len(piece.records), extent + piece.extent
            if room > 0:
                built.append(piece)
                room -= int(piece.sizes.sum())
            if not in_bytes and records > 100 * _LEAST_SHARED_SAMPLES:
                break  # Chunks this long tell their size only by being read.
        if not records:
            return 0
        rows = self._size_of(built, geometry).rows
        density = rows / max(1, sum(len(each.records) for each in built))
        return records * density * self.reader.size / max(extent, 1)

    def _probe(
        self, probes: int, width: int, geometry: Geometry, reach: int = 1
    ) -> Iterator[Piece]:
        piece_size = width if self.reader.weighs_bytes else geometry.piece
        pieces_of = partial(self.builder.pieces, self.reader, piece_size)
        return probe(pieces_of, self.reader.chunk_extents(), probes * width, probes, reach)

    def _size_of(self, pieces: list[Piece], geometry: Geometry) -> Size:
        jobs = cut_blocks(Position(0, 0), "", pieces, True, geometry, True, 0) or ()
        return Size.total([Size.of(self.builder.build(job()).rows) for job in jobs])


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
