"""Laying sequences out in rows of a fixed length.

A packed row is two arrays, ids and flags, which is a sixth of the size of its tensors:

    ids     a  b  EOS  c  d  EOS  pad pad
    flags   S         S          SP   P        S: START | IGNORE     P: PAD | IGNORE
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.common.arrays import Ints, join_arrays

Flags = NDArray[np.uint8]

START = 1  # begins a segment
IGNORE = 2  # is no target
PAD = 4
TYPE_SHIFT = 3  # the bits from here up hold the token type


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


def pad_tail(ids: NDArray[Any], flags: Flags, used: int, pad_id: int) -> None:
    """Make the rest of a row, or of each row, a masked segment of its own."""
    ids[..., used:] = pad_id
    flags[..., used:] = PAD | IGNORE
    flags[..., used : used + 1] |= START


def count_targets(flags: Flags) -> Ints:
    ignored = (flags & IGNORE).sum(axis=-1, dtype=np.uint32) // IGNORE
    return np.asarray(flags.shape[-1] - ignored.astype(np.int64))
