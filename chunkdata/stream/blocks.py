"""Blocks: a fill's shuffled records in portions, each parsed, transformed and made into rows.

A block is a pure function of its position, so it does not matter who builds it, or when.
"""

import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkdata.arrays import Ints, objects
from chunkdata.errors import BadSample, ChunkDataError, CorruptFile, warn
from chunkdata.hashing import Rngs, derive, digest, permutation, takes_rngs
from chunkdata.readers.base import PieceReader, lock_for
from chunkdata.readers.pieces import Decoder, Needs, Origin, Piece, Records, gatherer, reject
from chunkdata.reporting import Tally
from chunkdata.stream.position import EXTENT_SCALE, LENIENT, Geometry, Mark, Position
from chunkdata.tasks.protocol import BlockContext, Rows, Task

_CHECKED_SAMPLES = 4
_RUN = 8
# Ids, labels, positions and segments, as int64.
_TENSOR_BYTES_PER_POSITION = 32


class Job(NamedTuple):
    """All that a thread or worker process needs to build one block."""

    mark: Mark
    records: Records
    pieces: Ints  # of each record
    positions: Ints
    headers: list[tuple[str, str, Decoder | None]]  # source, unit and decoder of each piece
    key: int
    wave: int

    @classmethod
    def of(cls, piece: Piece, key: int) -> "Job":
        """A piece as it is, outside any stream."""
        header = piece.source, piece.unit, piece.decoder
        owners = np.zeros(len(piece.records), np.int64)
        return cls(Mark(Position(0, 0)), piece.records, owners, piece.positions, [header], key, 0)

    def origin(self, index: int) -> Origin:
        source, unit, _ = self.headers[self.pieces[index]]
        return Origin(source, unit, int(self.positions[index]))


class Block(NamedTuple):
    mark: Mark
    rows: Rows
    check: str = ""  # as found, and
    wave: int = 0  # of its geometry: both only until `finish`


# Whoever builds a block calls its function, which copies the records out of the cache.
Fill = deque[Callable[[], Job]]
# Reads a chunk somewhere else, in place of `PieceReader.pieces`.
PiecesOf = Callable[[int, Needs], Iterator[Piece]]


def cut_blocks(
    at: Position,
    layout: str,
    parts: Sequence[Piece | int],
    closes_window: bool,
    geometry: Geometry,
    shuffle: bool,
    key: int,
) -> Fill | None:
    """The jobs of a fill from `at` on, or None if it has no such block.

    A number in place of a piece stands for so many records of a file that has been removed. They
    keep their places in the shuffle, so that the other records do.
    """
    pieces = [part for part in parts if isinstance(part, Piece)] or [Piece.empty()]
    counts = [len(part.records) if isinstance(part, Piece) else part for part in parts]
    order = permutation(sum(counts), key) if shuffle else np.arange(sum(counts))
    exists = np.repeat([isinstance(part, Piece) for part in parts], counts)
    order = np.where(exists, np.cumsum(exists) - 1, -1)[order]
    sizes = np.concatenate([*(piece.sizes for piece in pieces), [0]])
    cuts = _cuts(sizes[order], geometry)
    extent = int(sum(piece.extent for piece in pieces) * EXTENT_SCALE) // (len(cuts) - 1)
    if not at.layout:
        if at.block >= len(cuts) - 1:
            return None
        cuts = cuts[at.block :]
    elif cuts[at.block + 1 : at.block + 2] == [at.stop]:
        cuts = [at.start, *cuts[at.block + 1 :]]
    else:
        cuts = [at.start, at.stop, *(cut for cut in cuts if cut > at.stop)]

    owners = np.repeat(np.arange(len(pieces)), [len(piece.records) for piece in pieces])
    gather = gatherer([piece.records for piece in pieces])
    positions = np.concatenate([piece.positions for piece in pieces])
    headers = [(piece.source, piece.unit, piece.decoder) for piece in pieces]
    tally = Tally()
    for piece in pieces:
        if piece.tally:
            tally.add(piece.tally)

    def job(number: int) -> Job:
        block, (start, stop) = at.block + number, cuts[number : number + 2]
        position = Position(*at.window, at.fill, block) if number else at
        position = position._replace(layout=layout, start=start, stop=stop)
        last = closes_window and number == len(cuts) - 2
        mark = Mark(position, last, extent, None if block else tally)
        chosen = order[start:stop]
        chosen = chosen[chosen >= 0]
        records, block_key = gather(chosen), derive(key, block)
        return Job(
            mark, records, owners[chosen], positions[chosen], headers, block_key, geometry.wave
        )

    return deque(partial(job, n) for n in range(int(at.is_between_blocks), len(cuts) - 1))


def _cuts(sizes: Ints, geometry: Geometry) -> list[int]:
    ends = np.cumsum(sizes)
    total = int(sizes.sum())
    count = max(1, total // geometry.block)
    if geometry.block_records:
        count = max(count, -(-len(sizes) // geometry.block_records))
    inner = np.searchsorted(ends, total * np.arange(1, count) // count, "right")
    return [0, *inner.tolist(), len(sizes)]


def changed(at: Position, found: str) -> ChunkDataError:
    return ChunkDataError(
        f"The rows that were open when the state was saved are not the same now (stream {at.lane}, "
        f"fill {at.fill}, block {at.block}): now {found}, saved check value {at.check}. The data, "
        "reader, transform or task has changed, or is random. Restore them, let a transform take "
        "`rngs` for randomness, or load the state with force_override_state_dict=True."
    )


@dataclass(frozen=True)
class Builder:
    task: Task | None
    transform: Callable[..., Any] | None
    shuffle: bool
    on_error: str
    track_origins: bool
    # The transform runs under the locks of these objects. Worker processes need none.
    exclusive: tuple[object, ...] = ()

    def needs(self, piece_size: int) -> Needs:
        needs = replace(self.task.needs if self.task else Needs(), piece_bytes=piece_size)
        # A transform may read any column.
        return replace(needs, columns=None) if self.transform else needs

    def pieces(
        self, reader: PieceReader, piece_size: int, index: int, pieces_of: PiecesOf | None = None
    ) -> Iterator[Piece]:
        """A chunk's. Under "skip", an empty one stands for what a corrupt file does not give."""
        extent = 0.0
        try:
            for piece in (pieces_of or reader.pieces)(index, self.needs(piece_size)):
                extent += piece.extent
                yield _moved(piece)
        except CorruptFile as error:
            if self.on_error == "raise":
                raise
            rest = Piece.empty(max(1.0, reader.chunk_extents()[index] - extent))
            # The message begins with the file, and each gets a warning of its own.
            rest.tally.examples[str(error).partition(",")[0].partition(" is ")[0]] = str(error)
            rest.tally.left_out["unreadable_bytes"] = round(rest.extent)
            yield rest

    def build(self, job: Job, go_on: Callable[[], None] = lambda: None) -> Block:
        """All rows of a block. `go_on` raises if they are no longer wanted."""
        tally = Tally()
        samples, context, check = self.samples(job, tally, go_on)
        if (task := self.task) is None:
            origins = context.origin_column([index] for index in range(len(samples)))
            rows = Rows.of({"sample": objects(samples)} | origins)
            row_bytes = _bytes_of(samples[:1])
        else:
            if job.mark.position.earlier:
                rows = self._rebuild(task, samples, context, job)
            else:
                rows = task.build(samples, context)
            check, row_bytes = f"{_checksum(rows):08x}", task.seq_len * _TENSOR_BYTES_PER_POSITION
            if self.shuffle:
                rows = rows[permutation(len(rows), job.key)]
        if job.mark.tally and not job.mark.position.earlier:
            tally.add(job.mark.tally)
        mark = job.mark._replace(tally=tally or None, end=len(rows), row_bytes=row_bytes)
        return Block(mark, rows, f"{len(rows)}-{check}", job.wave)

    def samples(
        self, job: Job, tally: Tally, go_on: Callable[[], None] = lambda: None
    ) -> tuple[Sequence[Any], BlockContext, str]:
        """A block's records, parsed and transformed. Without a task, also a check value of them."""
        samples, kept = self._decode(job, tally)
        check = "" if self.task else digest(samples[:_CHECKED_SAMPLES], outline=True)
        if self.transform is not None:
            samples, kept = self._transform(samples, kept, job, tally, go_on)
        context = BlockContext(
            lambda index: job.origin(kept[index]), tally, self.on_error, self.track_origins
        )
        return samples, context, check

    def finish(self, block: Block, rows_before: int) -> Block:
        """Leave out what was delivered before a resume. `rows_before` counts its stream's rows."""
        mark, rows, check, wave = block
        at = mark.position
        if at.check and (at.row or not at.earlier):
            mark = mark._replace(tally=None)
        if at.check and at.check.removeprefix(LENIENT) != check:
            if not at.check.startswith(LENIENT):
                raise changed(at, f"check value {check}")
            if at.row:
                warn("A block that was open in the state has changed. It starts over, and repeats.")
            at = at._replace(row=0)
        if self.task and self.task.group_by_length:
            at = at if at.row else at._replace(phase=rows_before % wave)
            rows = rows[_in_waves(self.task.row_widths(rows), at.phase, wave)]
        return Block(mark._replace(position=at._replace(check=check)), rows[at.row :])

    def _rebuild(self, task: Task, samples: Sequence[Any], context: BlockContext, job: Job) -> Rows:
        """The block has been counted, so its tally keeps only what the new length adds to that."""
        earlier = [
            (seq_len, stride, partial(self._delivered, job, count, phase))
            for seq_len, stride, count, phase in job.mark.position.earlier
        ]
        tally, before = context.tally, context.tally.copy()
        rows = task.rebuild(samples, context, earlier)
        counted = replace(context, tally=before, on_error="skip")
        task.at_length(*earlier[-1][:2]).rebuild(samples, counted, earlier)
        tally.left_out -= before.left_out
        tally.changed -= before.changed
        return rows

    def _delivered(self, job: Job, count: int, phase: int, rows: Rows) -> Ints:
        """Which of the rows that the task built were the first `count` to be delivered."""
        order = permutation(len(rows), job.key) if self.shuffle else np.arange(len(rows))
        if self.task and self.task.group_by_length:
            order = order[_in_waves(self.task.row_widths(rows[order]), phase, job.wave)]
        return order[:count]

    def _decode(self, job: Job, tally: Tally) -> tuple[Sequence[Any], Sequence[int]]:
        """The samples, and the number of each one's record."""
        decoders = {decoder for source, _, decoder in job.headers if source}
        if len(decoders) == 1:
            decoder = decoders.pop()
            clean = decoder.decode_clean(job.records) if decoder else list(job.records)
            if clean is not None:
                return clean, range(len(clean))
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
        samples: Sequence[Any],
        indices: Sequence[int],
        job: Job,
        tally: Tally,
        go_on: Callable[[], None],
    ) -> tuple[list[Any], list[int]]:
        transform = self.transform
        assert transform is not None
        options = {"rngs": Rngs(job.key)} if takes_rngs(transform) else {}
        results, kept = [], []
        with ExitStack() as locks:
            for owner in self.exclusive:
                locks.enter_context(lock_for(owner))
            for index, sample in zip(indices, samples, strict=True):
                go_on()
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


def _moved(piece: Piece) -> Piece:
    """A paused reader still refers to its last piece, which in hundreds of open chunks adds up."""
    moved, piece.records = replace(piece), []
    return moved


def _in_waves(widths: Ints, phase: int, wave: int) -> Ints:
    """An order whose widths fall and rise once in every `wave` rows, in step on all streams.

    Rows stay in their wave, so they stay shuffled. A run of `_RUN` holds neighbours in width.
    A block that is shorter than a wave is one of its own. With runs of 2:

        widths    8 9 | 4 5 | 0 1 | 2 3 | 6 7
    """
    if len(widths) < wave:
        phase, wave = 0, len(widths) + -len(widths) % _RUN or _RUN
    waves, places = np.divmod(np.arange(len(widths)) + phase, wave)
    heights = np.abs(4 * (places // _RUN) + 1 - 2 * (wave // _RUN))
    if len(widths) % _RUN and not waves[-1]:
        heights[places // _RUN == places[-1] // _RUN] = -1  # A short last batch gets filler rows.
    order = np.empty(len(widths), np.int64)
    order[np.lexsort((heights, waves))] = np.lexsort((widths, waves))
    return order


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
