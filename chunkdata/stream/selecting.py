"""Which of a block's samples go on: those that `filters` keeps, and no held-out ones by mistake."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.readers.base import PieceReader
from chunkdata.readers.filters import Filters
from chunkdata.readers.held_out import SPLIT_COLUMN, is_held_out, names_held_out
from chunkdata.readers.pieces import Needs, reject
from chunkdata.reporting import Tally
from chunkdata.stream.blocks import Job

# So many rows of a block are asked whether they name their split.
_ASKED_ROWS = 64
_SURVEYED_CHUNKS = 16
_SURVEYED_BYTES = 64 << 10
_SURVEYED_ROWS = 100
_SPELLINGS = frozenset({SPLIT_COLUMN, SPLIT_COLUMN.title(), SPLIT_COLUMN.upper()})


def filtered(
    filters: Filters,
    samples: Sequence[Any],
    indices: Sequence[int],
    job: Job,
    on_error: str,
    tally: Tally,
) -> tuple[list[Any], list[int]]:
    """`indices`, like the second result, has the number of each sample's record."""
    paths = [job.headers[piece][0] for piece in job.pieces.tolist()]
    misnamed = filters.misnamed(samples, lambda number: paths[indices[number]])
    results, kept = [], []
    for index, sample in zip(indices, samples, strict=True):
        try:
            if filters.keeps(sample, paths[index]):
                results.append(sample)
                kept.append(index)
            elif misnamed:
                reject(misnamed, job.origin(index), on_error, tally)
            else:
                tally.left_out["filters"] += 1
        except BadSample as error:
            reject(error, job.origin(index), on_error, tally)
    return results, kept


@dataclass
class SplitGuard:
    """Refuses rows whose split column holds them out, if their source has others too."""

    reader: PieceReader | None  # None if only a block's own rows can tell
    filters: Filters | None

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitGuard, (None, self.filters)  # A reader may hold a table: too much for a worker.

    def check(
        self, samples: Sequence[Any], indices: Sequence[int], used: Sequence[int], job: Job
    ) -> None:
        """Of the samples as they were read, only the records `used` count: a transform chooses."""
        is_chosen = self.filters and SPLIT_COLUMN in self.filters.stored_columns
        if is_chosen or not isinstance(samples, list):
            return
        asked = [*samples[:: len(samples) // _ASKED_ROWS + 1], *samples[-1:]]
        if all(type(row) is not dict or _SPELLINGS.isdisjoint(row) for row in asked):
            return
        rows, pieces = dict(zip(indices, samples, strict=True)), job.pieces.tolist()
        firsts = {(_split_of(rows[n]), job.headers[pieces[n]][0]): n for n in reversed(used)}
        for (split, path), index in firsts.items():
            if not is_held_out(split):
                continue
            others = {each for each in firsts if not is_held_out(each[0])}
            if names_held_out(path):  # It has been chosen as such, unless it holds others too.
                others = {each for each in others if each[1] == path}
            if names := {name for name, _ in others} or (not names_held_out(path) and self._others):
                other = max(names)
                raise ChunkDataError(
                    f"{job.origin(index).with_line()}: this row's split is {split!r}, and it would "
                    f"be read together with rows of {repr(other) if other else 'no split'}. Choose "
                    f'with filters=[("split", "==", {other or split!r})], or name all that you '
                    f'want, as in filters=[("split", "in", {[other or None, split]})].'
                )

    @cached_property
    def _others(self) -> set[str]:
        """The splits for training at the starts of some chunks. Only held-out rows cost this."""
        reader, found = self.reader, set()
        if reader is None or not reader.weighs_bytes:  # A user's may be bound to its thread.
            return set()
        needs = Needs(_SURVEYED_BYTES)
        for chunk in set(np.linspace(0, len(reader) - 1, _SURVEYED_CHUNKS, dtype=int).tolist()):
            with suppress(ChunkDataError, StopIteration):  # The run itself reports faults.
                piece = next(reader.pieces(chunk, needs))
                for record in piece.records[:_SURVEYED_ROWS]:
                    row = piece.decoder.decode(record, Tally()) if piece.decoder else record
                    if not self.filters or self.filters.keeps(row, piece.source):
                        found.add(_split_of(row))
        return {each for each in found if not is_held_out(each)}


def _split_of(row: Any) -> str:
    names = _SPELLINGS.intersection(row) if type(row) is dict else ()
    return next((row[name] for name in names if isinstance(row[name], str)), "")
