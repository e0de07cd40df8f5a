"""Building a block: its records are parsed, transformed and made into rows.

A block is a pure function of its position, so it does not matter who builds it, or when.
"""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from chunkdata.arrays import Ints, objects
from chunkdata.errors import BadSample, ChunkDataError, CorruptFile
from chunkdata.giving_way import small_calls
from chunkdata.hashing import digest
from chunkdata.randomness import Rngs, permutation, takes_rngs
from chunkdata.readers.base import PieceReader
from chunkdata.readers.filters import Filters
from chunkdata.readers.folders.held_out import SPLIT_COLUMN
from chunkdata.readers.ids import IdDecoder
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import Origin
from chunkdata.readers.pieces import Piece
from chunkdata.readers.user_code import lock_for
from chunkdata.storage.access import Access
from chunkdata.stream.blocks import Job
from chunkdata.stream.position import EarlierRows, Mark
from chunkdata.stream.selecting import Splits, filtered, has_splits, splits_in
from chunkdata.stream.waves import in_waves
from chunkdata.stream.weighing import weight_of
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.rows import Rows

_CHECKED_SAMPLES = 4

# Reads a chunk somewhere else, in place of `PieceReader.pieces`.
PiecesOf = Callable[[int, Needs], Iterator[Piece]]


class Block(NamedTuple):
    mark: Mark
    rows: Rows
    # Only until it is `finished`:
    check: str = ""  # as found
    excluded: frozenset[Origin] = frozenset()
    splits: Splits | None = None


class Samples(NamedTuple):
    values: Sequence[Any]
    context: BlockContext
    job: Job  # as far as they are of it
    check: str  # of the first few as they were read, if there is no task
    splits: Splits


@dataclass(frozen=True)
class Builder:
    task: Task | None
    transform: Callable[..., Any] | None
    shuffle: bool
    on_error: str
    track_origins: bool
    # The transform runs under the locks of these objects. Worker processes need none.
    exclusive: tuple[object, ...] = ()
    notes_gaps: bool = False  # in the tally, where blank lines were passed over
    filters: Filters | None = None
    access: Access | None = None  # to the images that rows name

    def needs(
        self, piece_bytes: int = Needs.piece_bytes, piece_samples: int = Needs.piece_samples
    ) -> Needs:
        needs = self.task.needs if self.task else Needs()
        columns = None if self.transform else needs.columns  # A transform may read any.
        asked = self.filters.stored_columns if self.filters else frozenset()
        return dataclasses.replace(
            needs,
            piece_bytes=piece_bytes,
            piece_samples=piece_samples,
            columns=columns,
            optional=needs.optional | asked | {SPLIT_COLUMN},
            presence=needs.presence - asked,
            is_transformed=self.transform is not None,
        )

    def pieces(
        self, reader: PieceReader, needs: Needs, index: int, pieces_of: PiecesOf | None = None
    ) -> Iterator[Piece]:
        """A chunk's. Under "skip", an empty one stands for what a corrupt file does not give."""
        extent = 0.0
        try:
            for piece in (pieces_of or reader.pieces)(index, needs):
                extent += piece.extent
                if self.notes_gaps and piece.has_gaps:
                    piece.tally.left_out["blank_lines"] += 1
                yield piece.moved()
        except CorruptFile as error:
            if self.on_error == "raise":
                raise
            rest = Piece.empty(max(1.0, reader.chunk_extents()[index] - extent))
            rest.tally.examples[reader.path_of(index)] = str(error)  # so each file gets a warning
            rest.tally.left_out["unreadable_bytes"] = round(rest.extent)
            yield rest

    def build(self, job: Job, go_on: Callable[[], None] = lambda: None) -> Block:
        """The rows of a job, or of its start if they grow heavy. `go_on` raises to stop it."""
        are_ids = all(isinstance(decoder, IdDecoder) for *_, decoder in job.headers)
        only_cuts = are_ids and not self.transform and self.task and self.task.splits_samples
        with small_calls if only_cuts else nullcontext():
            return self._build(job, go_on)

    def _build(self, job: Job, go_on: Callable[[], None]) -> Block:
        samples, context, job, check, splits = self.samples(job, go_on)
        at, tally = job.mark.position, context.tally
        if (task := self.task) is None:
            origins = context.origin_column([index] for index in range(len(samples)))
            rows = Rows.of({"sample": objects(samples)} | origins)
            row_bytes = weight_of(list(samples)) // max(1, len(samples))
        else:
            build = partial(self._rebuild, task, job) if at.earlier else task.build
            rows = build(samples, context)
            check, row_bytes = f"{_checksum(task, rows):08x}", task.row_bytes(rows)
            if self.shuffle:
                rows = rows[permutation(len(rows), job.key)]
        if job.mark.tally and not at.earlier:
            tally.add(job.mark.tally)
        mark = replace(job.mark, tally=tally or None, end=len(rows), row_bytes=row_bytes)
        return Block(mark, rows, f"{len(rows)}-{check}", job.excluded, splits)

    def samples(self, job: Job, go_on: Callable[[], None] = lambda: None) -> Samples:
        """A job's records, parsed and transformed."""
        tally = Tally()
        samples, kept = self.decode(job, tally)
        # A block that may end early can be sure only of its first sample.
        counts = () if self.task else (1, _CHECKED_SAMPLES)
        checks = [digest(samples[:count], outline=True) for count in counts] or [""]
        read = samples, kept
        if self.transform is not None:
            dropped = Tally()
            samples, kept, used = self.transformed(samples, kept, job, dropped, go_on)
            if used < len(job.records):
                job = job.ending_after(used)
                if tally:
                    self.decode(job, tally := Tally())
            tally.add(dropped)
        splits = splits_in(*read, kept, job) if has_splits(read[0], self.filters) else {}
        context = self._context(job, tally).among(kept)
        return Samples(samples, context, job, checks[0 if job.mark.position.splits else -1], splits)

    def _context(self, job: Job, tally: Tally) -> BlockContext:
        """Its indices are those of the job's records."""
        tracks = self.track_origins or bool(job.excluded)
        own = job.pass_key, job.excluded, self.access, self.transform is None
        return BlockContext(job.origin, tally, self.on_error, tracks, *own)

    def _rebuild(self, task: Task, job: Job, samples: Sequence[Any], context: BlockContext) -> Rows:
        """The block has been counted, so its tally keeps only what the new length adds to that."""
        earlier = [
            (each.seq_len, each.stride, partial(self._delivered, job, each))
            for each in job.mark.position.earlier
        ]
        tally, before = context.tally, context.tally.copy()
        rows = task.rebuild(samples, context, earlier)
        counted = dataclasses.replace(context, tally=before, on_error="skip")
        task.at_length(*earlier[-1][:2]).rebuild(samples, counted, earlier)
        tally.left_out -= before.left_out
        tally.changed -= before.changed
        return rows

    def _delivered(self, job: Job, earlier: EarlierRows, rows: Rows) -> Ints:
        """Which of the rows that the task built at that length have been delivered."""
        order = permutation(len(rows), job.key) if self.shuffle else np.arange(len(rows))
        if self.task and self.task.group_by_length and (wave := job.mark.position.wave):
            order = order[in_waves(self.task.row_widths(rows[order]), earlier.phase, wave)]
        return order[: earlier.rows]

    def decode(self, job: Job, tally: Tally) -> tuple[Sequence[Any], Sequence[int]]:
        """The samples that the filters keep, and the number of each one's record."""
        parsed = self._parse(job, tally)
        return (
            filtered(self.filters, *parsed, job, self.on_error, tally) if self.filters else parsed
        )

    def _parse(self, job: Job, tally: Tally) -> tuple[Sequence[Any], Sequence[int]]:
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
                self._context(job, tally).reject(index, error)
        return samples, kept

    def transformed(
        self,
        samples: Sequence[Any],
        indices: Sequence[int],
        job: Job,
        tally: Tally,
        go_on: Callable[[], None],
    ) -> tuple[list[Any], list[int], int]:
        """The results, the number of each one's record, and how many records were used."""
        transform = self.transform
        assert transform is not None
        options = {"rngs": Rngs(job.key)} if takes_rngs(transform) else {}
        # A block that was open in a state has its end already.
        limit = 0 if job.mark.position.check else job.made_bytes
        results, kept, made = list[Any](), list[int](), 0
        with ExitStack() as locks:
            for owner in self.exclusive:
                locks.enter_context(lock_for(owner))
            for index, sample in zip(indices, samples, strict=True):
                if made > limit:
                    return results, kept, index
                go_on()
                try:
                    # A reader may keep its samples, and transforms often edit a dict in place.
                    result = transform(sample.copy() if type(sample) is dict else sample, **options)
                except Exception as error:
                    if job.origin(index) in job.excluded:
                        tally.left_out["excluded"] += 1
                        continue
                    raise ChunkDataError(
                        f"{job.origin(index).with_line()}: the transform failed with "
                        f"{type(error).__name__}: {error}. To drop a sample, return None."
                    ) from error
                if result is None:
                    tally.left_out["transform"] += 1
                else:
                    results.append(result)
                    kept.append(index)
                    made += limit and weight_of(result)
        return results, kept, len(job.records)


def _checksum(task: Task, rows: Rows) -> int:
    """Covers every row's counts, and the token ids and fields of a few rows."""
    some = range(0, len(rows), max(1, len(rows) // _CHECKED_SAMPLES))
    parts = [np.asarray(task.row_ids(rows, row), "<i4").tobytes() for row in some]
    if task.carried and rows.segments is not None:
        parts += [task.carried.outline(rows.segments.payload(row)) for row in some]
    return zlib.crc32(b"".join([rows.counts.astype("<i8", copy=False).tobytes(), *parts]))
