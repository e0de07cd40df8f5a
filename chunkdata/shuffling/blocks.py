"""Blocks: a fill's shuffled records in portions, each parsed and made into rows on its own."""

import inspect
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from chunkdata.digests import digest
from chunkdata.errors import BadSample, ChunkDataError, warn
from chunkdata.readers.pieces import Decoder, Origin, reject
from chunkdata.seeding import Ints, Rngs, derive, permutation
from chunkdata.shuffling.chunks import lock_for
from chunkdata.shuffling.places import LENIENT, Cursor, Geometry, Place
from chunkdata.shuffling.windows import Fill
from chunkdata.tally import Tally
from chunkdata.tasks.protocol import BlockContext, Task
from chunkdata.tasks.rows import Rows, objects

# Progress is summed in whole numbers, so that it does not depend on how the steps were grouped.
EXTENT_SCALE = 1000
_CHECKED_SAMPLES = 4
# Ids, labels, positions and segments, as int64.
_TENSOR_BYTES_PER_POSITION = 32


class Job(NamedTuple):
    """All that a thread or worker process needs to build one block."""

    records: list[Any]
    pieces: Ints  # of each record
    positions: Ints
    headers: list[tuple[str, str, Decoder | None]]  # source, unit and decoder of each piece
    key: int

    def origin(self, index: int) -> Origin:
        source, unit, _ = self.headers[self.pieces[index]]
        return Origin(source, unit, int(self.positions[index]))


class Built(NamedTuple):
    rows: Rows
    tally: Tally
    check: str
    row_bytes: int


class Mark(NamedTuple):
    """What the ledger knows of a block."""

    cursor: Cursor  # at its first row that has not been delivered
    end: int = 0  # its number of rows
    closes_window: bool = False
    extent: int = 0  # its part of the reader's size, times EXTENT_SCALE
    row_bytes: int = 0
    tally: Tally | None = None  # None once counted

    @property
    def left(self) -> int:
        return self.end - self.cursor.row

    def extent_before(self, row: int) -> int:
        return self.extent * row // self.end if self.end else self.extent

    @property
    def counted(self) -> int:
        """The extent of the rows that have been delivered."""
        return self.extent_before(self.cursor.row) if self.end else 0

    def advance(self, place: Place, rows: int, deal: int) -> Place:
        """A lane's place after so many more of this block's rows."""
        cursor = self.cursor._replace(row=self.cursor.row + rows)
        return place.moved_to(cursor, self.closes_window and rows == self.left, deal)


class Block(NamedTuple):
    mark: Mark
    rows: Rows


def cut_jobs(fill: Fill, geometry: Geometry, shuffle: bool, key: int) -> Iterator[tuple[Mark, Job]]:
    """The jobs of a fill from its resume point on, each with a mark for `finish_block`."""
    pieces = fill.pieces
    key = derive(key, *fill.window, fill.number)
    records = list(chain.from_iterable(piece.records for piece in pieces))
    order = permutation(len(records), key) if shuffle else np.arange(len(records))
    owners = np.repeat(np.arange(len(pieces)), [len(piece.records) for piece in pieces])
    positions = np.concatenate([piece.positions for piece in pieces])
    headers = [(piece.source, piece.unit, piece.decoder) for piece in pieces]
    cuts = _cuts(np.concatenate([piece.sizes for piece in pieces])[order], geometry)
    count = len(cuts) - 1
    extent = int(sum(piece.extent for piece in pieces) * EXTENT_SCALE) // count
    tally = Tally()
    for piece in pieces:
        if piece.tally:
            tally.add(piece.tally)

    resume = fill.resume_at
    if resume and resume.block >= count:
        raise _changed(resume, f"{count} blocks", f"more than {resume.block}")
    for block in range(resume.block if resume else 0, count):
        chosen = order[cuts[block] : cuts[block + 1]]
        cursor = Cursor(fill.window, fill.number, block, 0, "")
        mark = Mark(
            resume if resume and block == resume.block else cursor,
            closes_window=fill.closes_window and block == count - 1,
            extent=extent,
            tally=Tally() if block else tally,
        )
        block_key = derive(key, block)
        taken = [records[index] for index in chosen.tolist()]
        job = Job(taken, owners[chosen], positions[chosen], headers, block_key)
        yield mark, job


def _cuts(sizes: Ints, geometry: Geometry) -> list[int]:
    ends = np.cumsum(sizes)
    total = int(sizes.sum())
    count = max(1, total // geometry.block)
    if geometry.block_records:
        count = max(count, -(-len(sizes) // geometry.block_records))
    inner = np.searchsorted(ends, total * np.arange(1, count) // count, "right")
    return [0, *inner.tolist(), len(sizes)]


def finish_block(mark: Mark, built: Built) -> Block:
    """Join a built block to its mark, and leave out what was delivered before a resume."""
    cursor = mark.cursor
    tally: Tally | None = None
    if not cursor.check:
        tally = built.tally
        tally.add(mark.tally or Tally())
    elif cursor.check.removeprefix(LENIENT) != built.check:
        if not cursor.check.startswith(LENIENT):
            raise _changed(cursor, f"check value {built.check}", cursor.check)
        warn("A block that was open in the state has changed. It starts over, so samples repeat.")
        cursor = cursor._replace(row=0)
    mark = mark._replace(
        cursor=cursor._replace(check=built.check),
        end=len(built.rows),
        row_bytes=built.row_bytes,
        tally=tally or None,
    )
    return Block(mark, built.rows[cursor.row :])


def _changed(cursor: Cursor, found: str, saved: str) -> ChunkDataError:
    return ChunkDataError(
        f"The rows that were open when the state was saved are not the same now ({cursor.window}, "
        f"block {cursor.block}): now {found}, saved {saved}. The data, reader or transform has "
        "changed, or is random. Restore them, let a random transform take `rngs`, or load the "
        "state with force_override_state_dict=True."
    )


@dataclass(frozen=True)
class BlockBuilder:
    task: Task | None
    transform: Callable[..., Any] | None
    shuffle: bool
    on_error: str
    track_origins: bool
    # The transform runs under the locks of these objects. Worker processes need none.
    exclusive: tuple[object, ...] = ()

    def build(self, job: Job) -> Built:
        tally = Tally()
        samples, kept = self._decode(job, tally)
        check = None if self.task else digest(samples[:_CHECKED_SAMPLES], outline=True)
        if self.transform is not None:
            samples, kept = self._transform(self.transform, samples, kept, job, tally)
        context = BlockContext(
            lambda index: job.origin(kept[index]), tally, self.on_error, self.track_origins
        )
        if self.task is None:
            origins = context.origin_column([index] for index in range(len(samples)))
            rows = Rows.of({"sample": objects(samples)} | origins)
            return Built(rows, tally, f"{len(rows)}-{check}", _bytes_of(samples[:1]))
        rows = self.task.build(samples, context)
        check = f"{len(rows)}-{_checksum(rows):08x}"
        if self.shuffle:
            rows = rows[permutation(len(rows), job.key)]
        return Built(rows, tally, check, self.task.seq_len * _TENSOR_BYTES_PER_POSITION)

    def _decode(self, job: Job, tally: Tally) -> tuple[list[Any], list[int] | range]:
        decoders = {decoder for source, _, decoder in job.headers if source}
        if len(decoders) == 1:
            decoder = decoders.pop()
            try:
                samples = decoder.decode_clean(job.records) if decoder else job.records
                return samples, range(len(samples))
            except (ValueError, RecursionError):
                pass  # Some record needs repair or an error of its own, as follows.
        samples, kept = [], []
        for index, (record, piece) in enumerate(zip(job.records, job.pieces.tolist(), strict=True)):
            decoder = job.headers[piece][2]
            try:
                samples.append(decoder.decode(record, tally) if decoder else record)
                kept.append(index)
            except BadSample as error:
                reject(error, job.origin(index), self.on_error, tally)
        return samples, kept

    def _transform(
        self,
        transform: Callable[..., Any],
        samples: list[Any],
        indices: list[int] | range,
        job: Job,
        tally: Tally,
    ) -> tuple[list[Any], list[int]]:
        options = {"rngs": Rngs(job.key)} if takes_rngs(transform) else {}
        results, kept = [], []
        with ExitStack() as locks:
            for owner in self.exclusive:
                locks.enter_context(lock_for(owner))
            for index, sample in zip(indices, samples, strict=True):
                try:
                    # A reader may keep its samples, and transforms often edit a dict in place.
                    result = transform(sample.copy() if type(sample) is dict else sample, **options)
                except Exception as error:
                    raise ChunkDataError(
                        f"{job.origin(index).with_line()}: the transform failed with "
                        f"{type(error).__name__}: {error}. To drop a sample, return None."
                    ) from error
                if result is None:
                    tally.left_out["transform"] += 1
                else:
                    results.append(result)
                    kept.append(index)
        return results, kept


def takes_rngs(function: Callable[..., Any]) -> bool:
    try:
        return "rngs" in inspect.signature(function).parameters
    except ValueError:  # built-ins may have no signature
        return False


def _checksum(rows: Rows) -> int:
    """Covers every row's counts, and the token ids of a few rows."""
    value = zlib.crc32(rows.counts.astype("<i8").tobytes())
    ids = rows.columns.get("ids", ())
    for row in ids[:: max(1, len(rows) // _CHECKED_SAMPLES)]:
        value = zlib.crc32(np.asarray(row, "<i4").tobytes(), value)
    return value


def _bytes_of(value: Any) -> int:
    """Roughly; it only limits how far loaders look ahead."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_bytes_of, value[:16])) * max(1, len(value) // 16)
    size = getattr(value, "nbytes", None)
    return size if isinstance(size, int) else sys.getsizeof(value)
