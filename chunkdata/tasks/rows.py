"""Rows: the unit that loaders count, hand over and put in batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chunkdata.common.arrays import Ints
from chunkdata.common.buffers import Arena

# The columns of `Rows.counts`.
SAMPLES, TOKENS, FILLED, TARGETS = range(4)
# For the rows of a round, while they are put together and in order.
_rounds = Arena(least_bytes=128 << 10, most_bytes=4 << 20)


@dataclass(frozen=True)
class Rows:
    """A table: arrays whose first dimension is the row."""

    columns: dict[str, NDArray[Any]]
    counts: Ints

    @classmethod
    def of(
        cls,
        columns: dict[str, NDArray[Any]],
        *,
        samples: ArrayLike = 1,
        tokens: ArrayLike = 0,
        filled: ArrayLike | None = None,
        targets: ArrayLike = 0,
    ) -> "Rows":
        """For each row: the `samples` that begin in it, its `tokens`, the positions `filled` (more
        than `tokens` where rows overlap), and the `targets` that `num_items_in_batch` counts.
        """
        counts = np.empty((len(next(iter(columns.values()))), 4), np.int64)
        for column, values in enumerate(
            (samples, tokens, tokens if filled is None else filled, targets)
        ):
            counts[:, column] = values
        return cls(columns, counts)

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        columns = {
            name: _stacked([part.columns[name] for part in parts]) for name in parts[0].columns
        }
        return cls(columns, _stacked([part.counts for part in parts]))

    def only(self, chosen: Ints) -> "Rows":
        """Copies nothing if that is all of them, in order."""
        if np.array_equal(chosen, np.arange(len(self))):
            return self
        columns = {name: _taken(column, chosen) for name, column in self.columns.items()}
        return Rows(columns, self.counts[chosen])

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: slice | Ints) -> "Rows":
        return Rows(
            {name: column[index] for name, column in self.columns.items()}, self.counts[index]
        )


def _stacked(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    first = arrays[0]
    if first.dtype.hasobject or len({(each.dtype, each.shape[1:]) for each in arrays}) > 1:
        return np.concatenate(arrays)
    # np.concatenate gives up the GIL for each part, and may wait 5 ms each time to get it back.
    stacked = _rounds.empty((sum(map(len, arrays)), *first.shape[1:]), first.dtype)
    target, start = stacked.reshape(-1).view(np.uint8).data, 0
    for each in arrays:
        if each.size:
            target[start : (start := start + each.nbytes)] = np.ascontiguousarray(each).data.cast(
                "B"
            )
    return stacked


def _taken(array: NDArray[Any], chosen: Ints) -> NDArray[Any]:
    if array.dtype.hasobject:
        return array[chosen]
    return array.take(
        chosen, 0, _rounds.empty((len(chosen), *array.shape[1:]), array.dtype), "clip"
    )
