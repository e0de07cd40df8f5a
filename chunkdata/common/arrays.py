"""Array types, and the few operations that NumPy lacks."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

# The label of a token that is no target, as torch and transformers have it.
IGNORE_INDEX = -100


def objects(values: Sequence[Any]) -> NDArray[Any]:
    """A column of arbitrary values, such as arrays of unequal length."""
    return np.fromiter(values, object, len(values))


def join_arrays(parts: Sequence[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
    """np.concatenate gives up the GIL for each part, and may wait 5 ms each time to get it back."""
    buffers: list[Any] = [np.ascontiguousarray(part, dtype) for part in parts]
    return np.frombuffer(bytearray().join(buffers), dtype)


def slices_of(sizes: Iterable[int]) -> list[slice]:
    """For parts of these sizes that lie end to end."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def keep_runs(
    values: NDArray[Any], offsets: Ints, kept: NDArray[np.bool_]
) -> tuple[NDArray[Any], Ints]:
    """Of the runs `values[offsets[i] : offsets[i + 1]]`, the kept ones and their new offsets."""
    lengths = np.diff(offsets)
    return values[np.repeat(kept, lengths)], np.append(0, np.cumsum(lengths[kept]))
