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
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from chunkdata.readers.base import PieceReader
from chunkdata.tasks.protocol import Task

USUAL_STREAMS = 64

PIECE_BYTES = 1 << 20
_PIECE_SAMPLES = 128
_PLAIN_BLOCK_BYTES = 3 << 20
_PLAIN_BLOCK_SAMPLES = 512
# What a custom reader's sample is taken to weigh where that cannot be seen.
BYTES_PER_SAMPLE = 1536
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


class StreamCount(Struct, frozen=True):
    """Of a whole run, over all its sources."""

    number: int = USUAL_STREAMS
    is_fixed: bool = False  # by the user. If not, a source takes fewer where that is better.


ONE_STREAM = StreamCount(1, True)


class Geometry(Struct, frozen=True):
    """A stream's sizes. The first three are in its reader's unit."""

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
    sample_bytes: int = BYTES_PER_SAMPLE  # for a custom reader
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
    def piece_samples(self) -> int:
        return max(1, min(_PIECE_SAMPLES, self.cache // 4))

    @property
    def _most_streams(self) -> int:
        streams = max(1, round(self.count.number * self.share))
        if self.task and self.task.group_by_length and not self.reader.is_custom:
            streams = min(streams, 1 + self.reader.size // _LEAST_GROUPED_BYTES)
        return streams

    @property
    def least_bytes(self) -> int:
        """Of a block that pads little."""
        task = self.task
        least = max(_LEAST_BYTES_PER_POSITION * task.seq_len if task else 0, _LEAST_BLOCK_BYTES)
        # Many small sources, with a stream each, pad a little more to need less memory.
        scale = min(1.0, max(0.5, self.count.number * self.share * 2))
        return min(int(least * scale), task.block_bytes if task else least)

    def divide(self, profile: Profile, parts: int = 1) -> Division:
        """Each of the `parts` of a pass needs a stream."""
        chunks = max(1, len(self.reader))
        unit_bytes = self.reader.in_unit(bytes=1, samples=profile.sample_bytes)
        least = max(1, min(self.least_bytes // unit_bytes, self.cache))
        if profile.image_row:
            least = max(1, min(int(IMAGE_BLOCK_ROWS * profile.image_row), self.cache))
        # What a transform loads is in no cache.
        loaded = int(IMAGE_BLOCK_ROWS * profile.image_row_bytes) * self.has_transform
        streams, loaded = self._most_streams, min(loaded, _ALL_MADE_BYTES)
        if not self.count.is_fixed:
            # Bytes leave the cache as their block is built, so the next fill's room serves too.
            # Those of images stay, in the rows.
            room = self.budget * (1 if self.reader.is_custom or profile.image_row_bytes else 2)
            fitting = min(room // max(least, profile.piece), 2 * room // max(1, profile.held))
            fitting = min(fitting, 2 * _ALL_MADE_BYTES // loaded) if loaded else fitting
            filled = profile.size / least if self.task else math.inf
            streams = max(1, int(min(streams, chunks, 4 * profile.chunks, filled, max(2, fitting))))
        streams, readers, hand = max(streams, parts), max(min(streams, chunks), parts), 1
        if not self.shuffle:
            # A hand makes one block. Without a task nothing pads, so every stream can have a hand.
            hand = max(1, math.ceil(least * chunks / max(1, profile.size)))
            hand = min(hand, chunks if self.task else chunks // readers) if readers > 1 else chunks
        geometry = self._geometry(readers, least, unit_bytes, profile.are_ids)
        if profile.image_row:
            made = geometry.made_bytes and max(geometry.made_bytes, 2 * loaded)
            geometry = replace(geometry, block=least, made_bytes=made)
        return Division(streams, hand, geometry)

    def _geometry(self, streams: int, least: int, unit_bytes: int, are_ids: bool) -> Geometry:
        task, cache = self.task, max(self.budget // streams, least)
        piece_bytes = min(PIECE_BYTES, cache if are_ids else cache // 5)
        piece = self.reader.in_unit(bytes=piece_bytes, samples=self.piece_samples)
        block = self.reader.in_unit(bytes=_PLAIN_BLOCK_BYTES, samples=_PLAIN_BLOCK_SAMPLES)
        made, records = int(_ALL_MADE_BYTES * self.share / streams), _PLAIN_BLOCK_SAMPLES
        if task:
            records = task.bytes_per_sample and max(1, made // task.bytes_per_sample)
            block = max(1, task.block_bytes // unit_bytes)
        block = min(block, cache)
        made = (
            2 * block * unit_bytes if task else max(min(made, _MOST_MADE_BYTES), _LEAST_BLOCK_BYTES)
        )
        wave = min(max(64, 128 // streams * 8), 512) if task and task.group_by_length else 0
        made = max(made, 2 * self.least_bytes) if self.has_transform else 0
        return Geometry(cache, max(1, piece), block, records, made, wave)
