"""Building one block: its records parsed, transformed and made into rows."""

import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from chunkdata.common.arrays import Ints, objects
from chunkdata.common.digests import digest
from chunkdata.common.seeding import Rngs, permutation, takes_rngs
from chunkdata.common.tally import Tally
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.readers.origins import Origin, reject
from chunkdata.readers.pieces import Decoder
from chunkdata.readers.records import Records
from chunkdata.shuffling.chunks import lock_for
from chunkdata.tasks.protocol import BlockContext, Task
from chunkdata.tasks.rows import Rows

_CHECKED_SAMPLES = 4
# Ids, labels, positions and segments, as int64.
_TENSOR_BYTES_PER_POSITION = 32


class Job(NamedTuple):
    """All that a thread or worker process needs to build one block."""

    records: Records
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
        transform: Callable[..., Any],
        samples: Sequence[Any],
        indices: Sequence[int],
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
