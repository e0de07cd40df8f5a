"""Array types, the few operations that NumPy lacks, and the memory that large arrays live in."""

import math
import mmap
import weakref
from collections import deque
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


def distinct(values: Ints) -> Ints:
    """In rising order. np.unique hashes first, which takes several times as long."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])] if len(values) else values


def slices_of(sizes: Iterable[int]) -> list[slice]:
    """For parts of these sizes that lie end to end."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def keep_runs(
    values: NDArray[Any], offsets: Ints, kept: NDArray[np.bool_]
) -> tuple[NDArray[Any], Ints]:
    """Of the runs `values[offsets[i] : offsets[i + 1]]`, the kept ones and their new offsets."""
    lengths = np.diff(offsets)
    return values[np.repeat(kept, lengths)], np.append(0, np.cumsum(lengths[kept]))


# Memory for the shuffle cache and for batches, used again and again.
#
# Any thread may read a fill, and malloc keeps each thread's memory apart: it either holds on to a
# fill for each thread, or faults every fill in anew, which doubles an epoch's page faults.

Bytes = NDArray[np.uint8]

_SLAB_BYTES = 8 << 20
_ALIGNMENT = 64

# No locks, which a fork or a finalizer could find held: a deque's methods are atomic.
_idle: deque[mmap.mmap] = deque(maxlen=48)


class Arena:
    """Cuts arrays from slabs. A slab is used again once all of its arrays and their views are gone.

    So an arena serves arrays that are freed in about the order in which they were made. Those
    outside its range of sizes are ordinary arrays.
    """

    def __init__(self, least_bytes: int, most_bytes: int) -> None:
        self._sizes = range(least_bytes, most_bytes + 1)
        self._room: deque[Bytes] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size not in self._sizes:
            return np.empty(shape, dtype)
        try:
            room = self._room.pop()
        except IndexError:
            room = _slab()
        if len(room) < size:
            room = _slab()
        self._room.append(room[size + -size % _ALIGNMENT :])
        return room[:size].view(dtype).reshape(shape)

    def copy(self, array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
        copy = self.empty(array.shape, dtype)
        copy[...] = array
        return copy


def let_malloc_keep_blocks() -> None:
    """glibc gives freed memory back to the system at once, until it has seen a larger array freed.

    A process that has loaded a model is past that. In any other, each block would be faulted in.
    """
    np.empty(_SLAB_BYTES * 2, np.uint8)


def release_idle() -> None:
    _idle.clear()


def _slab() -> Bytes:
    try:
        memory = _idle.pop()
    except IndexError:
        memory = mmap.mmap(-1, _SLAB_BYTES, access=mmap.ACCESS_COPY)
    slab = np.frombuffer(memory, np.uint8)
    weakref.finalize(slab, _idle.append, memory).atexit = False
    return slab
