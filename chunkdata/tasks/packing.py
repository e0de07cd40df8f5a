"""Packing sequences into rows of a fixed length.

A packed row is two arrays, ids and flags, which is a sixth of the size of its tensors:

    ids     a  b  EOS  c  d  EOS  pad pad
    flags   S         S          SP   P        S: START | IGNORE     P: PAD | IGNORE
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkdata.seeding import Ints

Flags = NDArray[np.uint8]

START = 1  # begins a segment
IGNORE = 2  # is no target
PAD = 4
TYPE_SHIFT = 3  # the bits from here up hold the token type


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: for each row, the indices of its sequences. Both are in input order."""
    rows: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # (free positions, row), sorted
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[index]
        tightest = bisect_left(spaces, (length, 0))
        if tightest < len(spaces):
            free, row = spaces.pop(tightest)
        else:
            free, row = capacity, len(rows)
            rows.append([])
        rows[row].append(index)
        if free > length:
            insort(spaces, (free - length, row))
    return sorted(sorted(row) for row in rows)


def lay_out(
    members: Sequence[Sequence[int]],
    ids: Sequence[NDArray[Any]],
    flags: Sequence[Flags],
    seq_len: int,
    pad_id: int,
) -> tuple[NDArray[np.int32], Flags, Ints]:
    """Ids, flags and used length of rows that hold the sequences `members` end to end."""
    pad_ids, pad_flags = np.empty(seq_len, np.int32), np.empty(seq_len, np.uint8)
    pad_tail(pad_ids, pad_flags, 0, pad_id)
    id_parts, flag_parts, used = [], [], []
    for indices in members:
        used.append(sum(len(ids[index]) for index in indices))
        id_parts += [*(ids[index] for index in indices), pad_ids[: seq_len - used[-1]]]
        flag_parts += [*(flags[index] for index in indices), pad_flags[: seq_len - used[-1]]]
    return (
        join_arrays(id_parts, np.int32).reshape(-1, seq_len),
        join_arrays(flag_parts, np.uint8).reshape(-1, seq_len),
        np.array(used, np.int64),
    )


def join_arrays(parts: Sequence[NDArray[Any]], dtype: DTypeLike) -> NDArray[Any]:
    """np.concatenate gives up the GIL for each part, and may wait 5 ms each time to get it back."""
    buffers: list[Any] = [np.ascontiguousarray(part, dtype) for part in parts]
    return np.frombuffer(bytearray().join(buffers), dtype)


def pad_tail(ids: NDArray[Any], flags: Flags, used: int, pad_id: int) -> None:
    """Make the rest of a row, or of each row, a masked segment of its own."""
    ids[..., used:] = pad_id
    flags[..., used:] = PAD | IGNORE
    flags[..., used : used + 1] |= START


def count_targets(flags: Flags) -> Ints:
    ignored = (flags & IGNORE).sum(axis=-1, dtype=np.uint32) // IGNORE
    return np.asarray(flags.shape[-1] - ignored.astype(np.int64))
