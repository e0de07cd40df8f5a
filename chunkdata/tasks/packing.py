"""Packed rows: which sequences share a row, how they lie in it, and the tensors made from it.

A packed row is two arrays, ids and flags, which is a sixth of the size of its tensors:

    ids     a  b  EOS  c  d  EOS  pad pad
    flags   S         S          SP   P        S: START | IGNORE     P: PAD | IGNORE
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arrays import IGNORE_INDEX, Arena, Ints, join_arrays
from chunkdata.tasks.batch import Batch
from chunkdata.tasks.protocol import Rows

Flags = NDArray[np.uint8]

START = 1  # begins a segment
IGNORE = 2  # is no target
PAD = 4
TYPE_SHIFT = 3  # the bits from here up hold the token type
# How far short of a full row to look for two sequences, before settling for one.
_MOST_SLACK = 32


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


def tight_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """As `best_fit`, and never in more rows. Lengths are from 1 to `capacity`.

    Best fit relies on short sequences to plug its gaps. Where all are of similar length, as with a
    long system prompt, it leaves a twentieth of each row empty. Ending each row with one or two
    sequences that fill it exactly avoids that.
    """
    rows = best_fit(lengths, capacity)
    if (len(rows) - 1) * capacity < sum(lengths):
        return rows
    pool, filled = _Pool(lengths, capacity), []
    while pool.present:
        row: list[int] = []
        free = capacity
        chosen: Sequence[int] = [pool.longest(free)]
        while chosen:
            row += map(pool.take, chosen)
            free -= sum(chosen)
            chosen = pool.choose(free)
        filled.append(sorted(row))
    return sorted(filled) if len(filled) < len(rows) else rows


class _Pool:
    """The sequences that have no row yet. Sets of lengths are the bits of an integer."""

    def __init__(self, lengths: Sequence[int], capacity: int) -> None:
        self._capacity = capacity
        self._indices: defaultdict[int, list[int]] = defaultdict(list)
        for index, length in enumerate(lengths):
            self._indices[length].append(index)
        self.present = sum(1 << length for length in self._indices)
        self._mirrored = sum(1 << (capacity - length) for length in self._indices)

    def take(self, length: int) -> int:
        index = self._indices[length].pop()
        if not self._indices[length]:
            self.present ^= 1 << length
            self._mirrored ^= 1 << (self._capacity - length)
        return index

    def longest(self, limit: int) -> int:
        """-1 if none is within the limit."""
        return (self.present & ((2 << limit) - 1)).bit_length() - 1

    def choose(self, free: int) -> Sequence[int]:
        """The next lengths for a row with so much room."""
        single = self.longest(free)
        if single < 0:
            return ()
        if single == free:
            return (single,)
        if pair := self._pair(free):
            return pair
        shortest = self._capacity + 1 - self._mirrored.bit_length()
        if free >= 3 * shortest:
            return (self.longest(free - 2 * shortest),)
        most = min(free - 1, 2 * single)
        totals = range(most, max(single, most - _MOST_SLACK), -1)
        return next(filter(None, map(self._pair, totals)), (single,))

    def _pair(self, total: int) -> Sequence[int]:
        """Two lengths with this sum. The most even ones, which saves the short ones for gaps."""
        both = self.present & (self._mirrored >> (self._capacity - total))
        most = total // 2 if len(self._indices[total // 2]) > 1 else (total - 1) // 2
        smaller = (both & ((2 << most) - 1)).bit_length() - 1
        return (smaller, total - smaller) if smaller > 0 else ()


# From packed rows to tensors. Those are far larger, and memory traffic decides the speed.
# Many batches are widened in one call, since each call may cost the trainer a turn at the GIL.

_MOST_TENSOR_BYTES = 4 << 20
# Small ones stay apart, so that keeping one does not keep a whole slab.
_tensors = Arena(least_bytes=512 << 10, most_bytes=_MOST_TENSOR_BYTES)


def expand(
    ids: NDArray[Any], flags: Flags, *, attention_mask: bool = False, token_types: bool = False
) -> dict[str, Ints]:
    """The tensors of any number of rows, as arrays. Every row must begin with START."""
    length, flat = ids.shape[1], flags.reshape(-1)
    marked = np.flatnonzero((flat & (START | IGNORE)) != 0)
    marks = flat[marked]
    starts = marked[(marks & START) != 0]
    lengths = np.diff(starts, append=ids.size)
    columns, order = starts % length, np.arange(len(starts))
    numbers = order - np.maximum.accumulate(np.where(columns, 0, order)) + 1
    numbers[(flat[starts] & PAD) != 0] = 0

    narrow = np.min_scalar_type(length)
    runs = np.stack([columns, numbers]).astype(narrow).repeat(lengths, 1)
    positions, segments = runs.reshape(2, *ids.shape)
    np.subtract(np.arange(length, dtype=narrow), positions, out=positions)
    values = {"input_ids": ids, "labels": ids, "position_ids": positions, "segment_ids": segments}
    if attention_mask:
        values["attention_mask"] = (flags & PAD) == 0
    if token_types:
        values["token_types"] = flags >> TYPE_SHIFT
    arrays = {name: _tensors.copy(each, np.int64) for name, each in values.items()}
    arrays["labels"].reshape(-1)[marked[(marks & IGNORE) != 0]] = IGNORE_INDEX
    return arrays


def packed_batches(ids: NDArray[Any], flags: Flags, batch_size: int, **wanted: bool) -> list[Batch]:
    shape = -1, batch_size, ids.shape[1]
    rows = batch_size * max(1, _MOST_TENSOR_BYTES // (8 * batch_size * ids.shape[1]))
    batches: list[Batch] = []
    for start in range(0, len(ids), rows):
        arrays = expand(ids[start : start + rows], flags[start : start + rows], **wanted)
        by_batch = {name: each.reshape(shape) for name, each in arrays.items()}
        batches += map(Batch, cut_items(by_batch))
    return batches


def with_filler(
    rows: Rows, sizes: Sequence[int], batch_size: int, pad_id: int
) -> tuple[NDArray[Any], Flags]:
    """The columns "ids" and "flags", with rows of padding after each batch that is short."""
    ids, flags = rows.columns["ids"], rows.columns["flags"]
    if len(rows) == len(sizes) * batch_size:
        return ids, flags
    real = (np.arange(batch_size) < np.array(sizes)[:, None]).reshape(-1)
    all_ids = np.empty((len(real), ids.shape[1]), np.int32)
    all_flags = np.empty(all_ids.shape, np.uint8)
    pad_tail(all_ids, all_flags, 0, pad_id)
    all_ids[real], all_flags[real] = ids, flags
    return all_ids, all_flags


def cut_items(arrays: dict[str, Ints]) -> list[dict[str, torch.Tensor]]:
    """Each tensor has a storage of its own, so that saving one does not save its neighbours."""
    columns = [map(torch.from_numpy, array) for array in arrays.values()]
    return [dict(zip(arrays, tensors, strict=True)) for tensors in zip(*columns, strict=True)]


def stack_items(items: list[dict[str, torch.Tensor]]) -> Batch:
    """With no lockstep, `num_items_in_batch` can count only this batch's targets."""
    batch = Batch({name: torch.stack([item[name] for item in items]) for name in items[0]})
    batch["num_items_in_batch"] = (batch["labels"] != IGNORE_INDEX).sum().clamp(min=1).float()
    return batch
