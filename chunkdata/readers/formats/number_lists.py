"""Arrow columns of `[T]` or `[T, k]` numbers in each row, as arrays and with no Python number."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, ListArray, offsets_of

_ARRAY_BYTES = 160  # of the object


@dataclass(frozen=True)
class NumberLists:
    """Row i is `values[offsets[i] : offsets[i + 1]]`."""

    values: NDArray[Any]
    offsets: Ints
    is_null: list[bool]

    @property
    def size(self) -> int:
        return int(self.values.nbytes) + _ARRAY_BYTES * len(self.is_null)

    def rows(self) -> list[NDArray[Any] | None]:
        # A view would keep all of the file's record batch in memory.
        values = self.values.copy().view(ListArray)
        spans = zip(pairwise(self.offsets.tolist()), self.is_null, strict=True)
        return [None if is_null else values[low:high] for (low, high), is_null in spans]


def number_lists(pa: Any, column: Any) -> NumberLists | None:
    """None for any other column, also where inner lists are ragged or a number is null."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind, column = column.type, _stored(pa, column)
    levels, values = [], column
    while hasattr(values, "value_lengths") and not isinstance(values, pa.MapArray):
        levels.append(values.value_lengths().fill_null(0).to_numpy())
        values = _stored(pa, values.flatten())
        if values.null_count:
            return None
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if not levels or not any(check(values.type) for check in checks):
        return None
    lengths, *inner = levels
    if any(not len(each) or each.min() != each.max() for each in inner):
        return None
    shape = [int(lengths.sum()), *(int(each[0]) for each in inner)]
    if getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor":
        if kind.permutation not in (None, sorted(kind.permutation or ())) or not all(kind.shape):
            return None
        lengths = np.where(lengths, kind.shape[0], 0)
        shape = [-1, *kind.shape[1:]]
    flat = values.to_numpy(zero_copy_only=False)
    return NumberLists(flat.reshape(shape), offsets_of(lengths), column.is_null().to_pylist())


def _stored(pa: Any, array: Any) -> Any:
    return array.storage if isinstance(array, pa.ExtensionArray) else array
