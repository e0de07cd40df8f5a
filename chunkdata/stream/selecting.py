"""Which of a block's samples go on: those that `filters` keeps. And which splits they name."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

from chunkdata.readers.filters import Filters
from chunkdata.readers.folders.held_out import SPLIT_COLUMN
from chunkdata.readers.origins import Origin, reject
from chunkdata.stream.blocks import Job
from chunkdata.tally import Tally

_SPELLINGS = SPLIT_COLUMN, SPLIT_COLUMN.title(), SPLIT_COLUMN.upper()

# For each split in each file, its first row.
Splits = Mapping[tuple[str, str], Origin]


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
    kept = filters.select(
        samples,
        lambda number: paths[indices[number]],
        lambda number, error: reject(error, job.origin(indices[number]), on_error, tally),
        tally,
    )
    return [samples[number] for number in kept], [indices[number] for number in kept]


def has_splits(samples: Sequence[Any], filters: Filters | None) -> bool:
    """Whether any has a split column, by which no filter has chosen."""
    if not isinstance(samples, list) or (filters and SPLIT_COLUMN in filters.stored_columns):
        return False
    rows = [row for row in samples if type(row) is dict]
    return any(any(map(dict.__contains__, rows, repeat(name))) for name in _SPELLINGS)


def splits_in(
    samples: Sequence[Any], indices: Sequence[int], used: Sequence[int], job: Job
) -> Splits:
    """Of the samples as they were read, only the records `used` count: a transform chooses."""
    rows, pieces = dict(zip(indices, samples, strict=True)), job.pieces.tolist()
    firsts = {(split_of(rows[n]), job.headers[pieces[n]][0]): n for n in reversed(used)}
    return {key: job.origin(index) for key, index in firsts.items()}


def split_of(row: Any) -> str:
    for name in _SPELLINGS if type(row) is dict else ():
        if isinstance(split := row.get(name), str):
            return split
    return ""
