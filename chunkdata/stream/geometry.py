"""Into how many streams a source is divided, and how much each of them reads and builds at once.

More streams mix better, and spread over more ranks. But each pads the last row of its blocks, and
holds a cache and some open chunks. So the number follows from the data and the settings, and never
from the hardware: a few chunks are probed, and the least of these bounds is taken.

    the run's streams, times the source's share of the rows
    its chunks, of which a huge one counts for many
    the blocks that its data fills
    the blocks, whole chunks and decoders that its cache can hold
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from chunkdata.errors import ChunkDataError
from chunkdata.readers.base import PieceReader
from chunkdata.readers.ids import IdDecoder
from chunkdata.readers.pieces import Piece
from chunkdata.tasks.protocol import TOKENS, Rows, Task

USUAL_STREAMS = 64

_PIECE_BYTES = 1 << 20
_PIECE_SAMPLES = 128
_PLAIN_BLOCK_BYTES = 3 << 20
_PLAIN_BLOCK_SAMPLES = 512
# What a custom reader's sample is taken to weigh where that cannot be seen.
_BYTES_PER_SAMPLE = 1536
# A block pads half a row. With this much text for each position, that is about 0.35%.
_LEAST_BYTES_PER_POSITION = 640
_LEAST_BLOCK_BYTES = 256 << 10
# A stream of few rows has too few of like length.
_LEAST_GROUPED_BYTES = 2 << 20
# What a transform or a task may make of one block of each stream, and of any one block.
_ALL_MADE_BYTES = 64 << 20
_MOST_MADE_BYTES = 8 << 20
# A conversation with images has 50 times fewer bytes for a token than text has, if it names them,
# and 50 times more if it holds them. So its blocks go by rows, and pad about 2%.
IMAGE_BLOCK_ROWS = 32
_UNPACKED_ROW = 8  # records

_PROBES = 3
_PROBE_BYTES = 128 << 10
_WEIGHED_ITEMS = 8
_BUILT_RECORDS = 32

# Starts a read, here or in another thread. The result waits for its piece.
StartRead = Callable[[Callable[[], Piece]], Callable[[], Piece]]


class StreamCount(Struct, frozen=True):
    """Of a whole run, over all its sources."""

    number: int = USUAL_STREAMS
    is_fixed: bool = False  # by the user. If not, a source takes fewer where that is better.


ONE_STREAM = StreamCount(1, True)


class Geometry(Struct, frozen=True):
    """A stream's sizes: in bytes, or in samples for a custom reader."""

    cache: int
    piece: int
    block: int
    block_records: int = 0  # the most records in a block; 0 for no limit
    made_bytes: int = 0  # a block ends once its transform has made so much; 0 for no limit
    wave: int = 0  # under `group_by_length`, the rows in which lengths rise and fall once


class Division(NamedTuple):
    streams: int
    hand: int  # the chunks that each is dealt at a time
    geometry: Geometry


class Profile(NamedTuple):
    """What a few chunks show of all. Sizes are in the reader's unit, as the cache counts them."""

    size: float = math.inf
    piece: int = 0  # the most that came at once, such as a list or a row group
    held: int = 0  # by an open chunk's decoder
    chunks: float = math.inf  # if all were as large as the largest
    unit: int = _BYTES_PER_SAMPLE  # bytes, for a custom reader
    are_ids: bool = False  # which need no parsing, so that their cost lies in the number of reads
    image_row: float = 0  # the records that fill a row, if they have images
    image_row_bytes: float = 0  # of the images that such a row keeps in memory


@dataclass(frozen=True)
class Sizing:
    """Of one source, which has this `share` of the run's rows and so of its streams and memory."""

    reader: PieceReader
    task: Task | None
    has_transform: bool
    shuffle: bool
    cache: int
    share: float = 1
    count: StreamCount = ONE_STREAM

    @property
    def budget(self) -> int:
        """The cache of all its streams. More than the usual number mean more machines."""
        machines = 1 if self.count.is_fixed else self.count.number / USUAL_STREAMS
        return max(1, int(self.cache * self.share * machines))

    @property
    def needs_profile(self) -> bool:
        return min(self._most_streams, len(self.reader)) > 1

    @property
    def _most_streams(self) -> int:
        streams = max(1, round(self.count.number * self.share))
        if self.task and self.task.group_by_length and self.reader.weighs_bytes:
            streams = min(streams, 1 + self.reader.size // _LEAST_GROUPED_BYTES)
        return streams

    @property
    def _least_bytes(self) -> int:
        """Of a block that pads little."""
        task = self.task
        least = max(_LEAST_BYTES_PER_POSITION * task.seq_len if task else 0, _LEAST_BLOCK_BYTES)
        # Many small sources, with a stream each, pad a little more to need less memory.
        scale = min(1.0, max(0.5, self.count.number * self.share * 2))
        return min(int(least * scale), task.block_bytes if task else least)

    def divide(self, profile: Profile, parts: int = 1) -> Division:
        """Each of the `parts` of a pass needs a stream."""
        in_bytes, chunks = self.reader.weighs_bytes, max(1, len(self.reader))
        unit = 1 if in_bytes else profile.unit
        least = max(1, min(self._least_bytes // unit, self.cache))
        if profile.image_row:
            least = max(1, min(int(IMAGE_BLOCK_ROWS * profile.image_row), self.cache))
        # What a transform loads is in no cache.
        loaded = int(IMAGE_BLOCK_ROWS * profile.image_row_bytes) * self.has_transform
        streams, loaded = self._most_streams, min(loaded, _ALL_MADE_BYTES)
        if not self.count.is_fixed:
            # Bytes leave the cache as their block is built, so the next fill's room serves too.
            # Those of images stay, in the rows.
            room = self.budget * (2 if in_bytes and not profile.image_row_bytes else 1)
            fitting = min(room // max(least, profile.piece), 2 * room // max(1, profile.held))
            fitting = min(fitting, 2 * _ALL_MADE_BYTES // loaded) if loaded else fitting
            filled = profile.size / least if self.task else math.inf
            streams = max(1, int(min(streams, chunks, 4 * profile.chunks, filled, max(2, fitting))))
        streams, readers, hand = max(streams, parts), max(min(streams, chunks), parts), 1
        if not self.shuffle:
            # A hand makes one block. Without a task nothing pads, so every stream can have a hand.
            hand = max(1, math.ceil(least * chunks / max(1, profile.size)))
            hand = min(hand, chunks if self.task else chunks // readers) if readers > 1 else chunks
        geometry = self._geometry(readers, least, unit, profile.are_ids)
        if profile.image_row:
            made = geometry.made_bytes and max(geometry.made_bytes, 2 * loaded)
            geometry = replace(geometry, block=least, made_bytes=made)
        return Division(streams, hand, geometry)

    def _geometry(self, streams: int, least: int, unit: int, are_ids: bool) -> Geometry:
        task, cache = self.task, max(self.budget // streams, least)
        if self.reader.weighs_bytes:
            piece, block = min(_PIECE_BYTES, cache if are_ids else cache // 5), _PLAIN_BLOCK_BYTES
        else:
            piece, block = min(_PIECE_SAMPLES, self.cache // 4), _PLAIN_BLOCK_SAMPLES
        made, records = int(_ALL_MADE_BYTES * self.share / streams), _PLAIN_BLOCK_SAMPLES
        if task:
            records = task.bytes_per_sample and max(1, made // task.bytes_per_sample)
            block = max(1, task.block_bytes // unit)
        block = min(block, cache)
        made = 2 * block * unit if task else max(min(made, _MOST_MADE_BYTES), _LEAST_BLOCK_BYTES)
        wave = min(max(64, 128 // streams * 8), 512) if task and task.group_by_length else 0
        made = max(made, 2 * self._least_bytes) if self.has_transform else 0
        return Geometry(cache, max(1, piece), block, records, made, wave)

    @property
    def _probed(self) -> list[int]:
        return sorted({len(self.reader) * (2 * n + 1) // (2 * _PROBES) for n in range(_PROBES)})

    def with_images(
        self,
        profile: Profile,
        pieces_of: Callable[[int, int], Iterator[Piece]],
        start_read: StartRead,
        build: Callable[[Piece], Rows],
    ) -> Profile:
        """Builds a few records, if the task has a processor, to see how many fill a row."""
        task, in_bytes = self.task, self.reader.weighs_bytes
        # A custom reader's only chunk may not give its samples twice.
        if not task or not task.processor or len(self.reader) < 2 - in_bytes:
            return profile
        size, records, tokens, images = 0, 0, 0, list[int]()
        for index in self._probed:
            opening = pieces_of(_PIECE_BYTES if in_bytes else _BUILT_RECORDS, index)
            piece = start_read(partial(_next_piece, opening))()
            piece = piece.split(_BUILT_RECORDS)[0] if len(piece.records) > _BUILT_RECORDS else piece
            with suppress(ChunkDataError):  # It is raised at the step that needs this chunk.
                rows = build(piece)
                size, records = size + int(piece.sizes.sum()), records + len(piece.records)
                tokens += int(rows.counts[:, TOKENS].sum())
                images += [image.nbytes for image in task.images_in(rows)]
        if not images:
            return profile
        per_row = task.seq_len / tokens if getattr(task, "pack", False) else _UNPACKED_ROW / records
        return profile._replace(image_row=size * per_row, image_row_bytes=sum(images) * per_row)

    def probe(
        self, pieces_of: Callable[[int, int], Iterator[Piece]], start_read: StartRead
    ) -> Profile:
        """Read the start of a few chunks. `pieces_of` takes the size of a piece, and a chunk."""
        indices, in_bytes = self._probed, self.reader.weighs_bytes
        size = _PROBE_BYTES if in_bytes else max(1, min(_PIECE_SAMPLES, self.cache // 4))
        openings = (pieces_of(size, index) for index in indices)
        if not in_bytes:
            return self._count_samples(openings, start_read)
        reads = [start_read(partial(_next_piece, each)) for each in openings]
        pieces, extents = [read() for read in reads], self.reader.chunk_extents()
        sizes = [int(piece.sizes.sum()) for piece in pieces]
        density = sum(sizes) / max(1, sum(piece.extent for piece in pieces))
        held = max(piece.held * (not piece.last) for piece in pieces)
        equals = extents.sum() / max(1, extents.max())
        are_ids = all(isinstance(piece.decoder, IdDecoder) for piece in pieces)
        return Profile((density or 1) * self.reader.size, max(sizes), held, equals, are_ids=are_ids)

    def _count_samples(self, openings: Iterator[Iterator[Piece]], start_read: StartRead) -> Profile:
        """A custom reader's chunk tells its length only by being read. One block is enough."""
        counts, weights, most = list[int](), list[int](), 0
        for pieces in openings:
            count, weight, piece = 0, 0, None
            while not piece or (not piece.last and self.task and weight < self._least_bytes):
                piece = start_read(partial(_next_piece, pieces))()
                count, most = count + len(piece.records), max(most, len(piece.records))
                weight += weight_of(piece.records)
                if count >= self.cache:
                    break
            counts.append(count)
            weights.append(weight)
            if 2 * sum(counts) >= self.cache:
                break
        unit = max(1, sum(weights) // max(1, sum(counts)))
        if self.has_transform or not self.task or not any(counts):
            unit = max(unit, _BYTES_PER_SAMPLE) if self.task else _BYTES_PER_SAMPLE
        size = sum(counts) * len(self.reader) / len(counts) or math.inf
        return Profile(size, most, unit=unit)


def _next_piece(pieces: Iterator[Piece]) -> Piece:
    try:
        return next(pieces, None) or Piece.empty()
    except ChunkDataError:  # It is raised on all ranks, at the step that needs this chunk.
        return Piece.empty()


def weight_of(value: Any, depth: int = 6) -> int:
    """About the bytes that a sample holds. Equal in every Python, since blocks end by it."""
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if value is None or isinstance(value, int | float) or not depth:
        return 4
    if isinstance(value, Mapping):
        return sum([weight_of(each, depth - 1) for each in value.values()])
    if isinstance(value, list | tuple):
        some = value[:: len(value) // _WEIGHED_ITEMS + 1]
        return sum([weight_of(each, depth - 1) for each in some]) * len(value) // max(1, len(some))
    if isinstance(size := getattr(value, "nbytes", None), int | np.integer):
        return int(size)
    if hasattr(value, "getbands"):  # a PIL image, whose pixels no attribute shows
        return int(value.width * value.height * len(value.getbands()))
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return 16 + weight_of(getattr(value, "__dict__", slots), depth - 1)
