"""Array types, and the few operations that NumPy lacks."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]

# The label of a token that is no target, as torch and transformers have it.
IGNORE_INDEX = -100


class ListArray(np.ndarray[Any, Any]):
    """What a table stores as a list of numbers. It has the hash of that list."""


def objects(values: Sequence[Any]) -> NDArray[Any]:
    """A column of arbitrary values, such as arrays of unequal length."""
    return np.fromiter(values, object, len(values))


def join_arrays(parts: Sequence[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
    """np.concatenate gives up the GIL for each part, and may wait 5 ms each time to get it back."""
    buffers: list[Any] = [np.ascontiguousarray(part, dtype) for part in parts]
    return np.frombuffer(bytearray().join(buffers), dtype)


def distinct(values: Ints) -> Ints:
    """In rising order. np.unique hashes first, which takes several times as long."""
    values = np.sort(values)
    is_new = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], is_new[1:])
    return values[is_new]


def offsets_of(sizes: ArrayLike) -> Ints:
    """Where parts of these sizes begin if they lie end to end, and where the last one ends."""
    sizes = np.asarray(sizes, np.int64)
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(out=offsets[1:])
    return offsets


def ranges_of(starts: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """The numbers of these ranges end to end, and the offsets of each range among them."""
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(sizes), offsets


def slices_of(sizes: Iterable[int]) -> list[slice]:
    """For parts of these sizes that lie end to end."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def keep_runs(
    values: NDArray[Any], offsets: Ints, kept: NDArray[np.bool_]
) -> tuple[NDArray[Any], Ints]:
    """Of the runs `values[offsets[i] : offsets[i + 1]]`, the kept ones and their new offsets."""
    lengths = np.diff(offsets)
    return values[np.repeat(kept, lengths)], offsets_of(lengths[kept])
