"""The rows that a task makes of a block, with what each counts for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chunkdata.arrays import Ints, join_arrays
from chunkdata.batch.segments import Segments

# The columns of `Rows.counts`.
SAMPLES, TOKENS, FILLED, TARGETS = range(4)
# As FILLED: nothing is left of the row. It keeps its place in a step, and is in no batch.
VOID = -1


@dataclass(frozen=True)
class Rows:
    """A table: arrays whose first dimension is the row."""

    columns: dict[str, NDArray[Any]]
    counts: Ints
    segments: Segments | None = None  # the tokens, of a task whose tensors are made late

    @classmethod
    def of(
        cls,
        columns: dict[str, NDArray[Any]],
        segments: Segments | None = None,
        *,
        samples: ArrayLike = 1,
        tokens: ArrayLike = 0,
        filled: ArrayLike | None = None,
        targets: ArrayLike = 0,
    ) -> "Rows":
        """For each row: the `samples` that begin in it, its `tokens`, the positions `filled` (more
        than `tokens` where rows overlap), and the `targets` that `num_items_in_batch` counts.
        """
        rows = next(iter(columns.values())) if segments is None else segments
        counts = np.empty((len(rows), 4), np.int64)
        for column, values in enumerate(
            (samples, tokens, tokens if filled is None else filled, targets)
        ):
            counts[:, column] = values
        return cls(columns, counts, segments)

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        columns = {
            name: _stacked([part.columns[name] for part in parts]) for name in parts[0].columns
        }
        tables = [part.segments for part in parts if part.segments is not None]
        counts = join_arrays([part.counts for part in parts], np.int64).reshape(-1, 4)
        return cls(columns, counts, Segments.concatenate(tables) if tables else None)

    def only(self, chosen: Ints) -> "Rows":
        """Copies nothing if that is all of them, in order."""
        return self if np.array_equal(chosen, np.arange(len(self))) else self[chosen]

    def voided(self, is_void: ArrayLike) -> "Rows":
        counts = self.counts.copy()
        counts[np.asarray(is_void), TOKENS:] = 0
        counts[np.asarray(is_void), FILLED] = VOID
        return replace(self, counts=counts)

    def real(self) -> "Rows":
        """Without those that are void."""
        return self.only(np.flatnonzero(self.counts[:, FILLED] != VOID))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: slice | Ints) -> "Rows":
        columns = {name: column[index] for name, column in self.columns.items()}
        segments = None if self.segments is None else self.segments[index]
        return Rows(columns, self.counts[index], segments)


def _stacked(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    first = arrays[0]
    if first.dtype.hasobject or len({(each.dtype, each.shape[1:]) for each in arrays}) > 1:
        return np.concatenate(arrays)
    return join_arrays(arrays, first.dtype).reshape(sum(map(len, arrays)), *first.shape[1:])
