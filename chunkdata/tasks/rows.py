"""Rows: the unit that loaders count, hand over and put in batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chunkdata.common.arrays import Ints, join_arrays

# The columns of `Rows.counts`.
SAMPLES, TOKENS, FILLED, TARGETS = range(4)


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
        return self if np.array_equal(chosen, np.arange(len(self))) else self[chosen]

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: slice | Ints) -> "Rows":
        return Rows(
            {name: column[index] for name, column in self.columns.items()}, self.counts[index]
        )


def _stacked(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    dtype, shapes = (
        np.result_type(*{each.dtype for each in arrays}),
        {each.shape[1:] for each in arrays},
    )
    if dtype.hasobject or len(shapes) > 1:
        return np.concatenate(arrays)
    return join_arrays(arrays, dtype).reshape(sum(map(len, arrays)), *shapes.pop())
