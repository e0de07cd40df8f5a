"""Packing: which sequences, or which stretches of documents, share a row. It moves no token."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Ints, distinct, offsets_of, ranges_of

# How far short of a full row to look for two sequences, before settling for one.
_MOST_SLACK = 32
# A gap of less than a 32nd of a row is not worth cutting a document for.
_LEAST_GAP = 32


class Packing(NamedTuple):
    """Stretches of documents. Row i has those from `bounds[i]` up to `bounds[i + 1]`."""

    documents: Ints
    starts: Ints  # in its document
    lengths: Ints
    overlaps: Ints  # its first tokens that another row has too, and trains
    bounds: Ints


def end_to_end(offsets: Ints, seq_len: int, stride: int) -> Packing:
    """Documents that begin at these offsets, joined, with a row from every `stride` tokens."""
    tokens = int(offsets[-1])
    row_starts = np.arange(0, tokens and max(1, tokens - (seq_len - stride)), stride)
    row_stops = row_starts + seq_len
    firsts = offsets.searchsorted(row_starts, "right") - 1
    counts = offsets[:-1].searchsorted(row_stops) - firsts
    documents, bounds = ranges_of(firsts, counts)
    own_starts, begins = row_starts.repeat(counts), offsets[documents]
    lows = np.maximum(begins, own_starts)
    lengths = np.minimum(offsets[1:][documents], own_starts + seq_len) - lows
    overlaps = np.zeros(len(lows), np.int64)
    if stride < seq_len:
        overlaps = (own_starts + seq_len - stride - lows).clip(0, lengths) * (own_starts > 0)
    return Packing(documents, lows - begins, lengths, overlaps, bounds)


def whole_where_they_fit(offsets: Ints, seq_len: int, stride: int) -> Packing:
    """Only a document that is longer than a row is cut, as `end_to_end` would cut it alone."""
    sizes, overlap = np.diff(offsets), seq_len - stride
    counts = -(-np.maximum(1, sizes - overlap) // stride)
    documents, starts = np.arange(len(sizes)).repeat(counts), ranges_of(0 * counts, counts)[0]
    starts *= stride
    lengths = np.minimum(sizes[documents] - starts, seq_len)
    members = best_fit(lengths.tolist(), seq_len)
    order = np.array([part for row in members for part in row], np.int64)
    parts = documents[order], starts[order], lengths[order], (starts[order] > 0) * overlap
    return Packing(*parts, offsets_of([*map(len, members)]))


def around_whole(offsets: Ints, seq_len: int, whole: int) -> Packing:
    """The last `whole` documents each stay in one row. The others, joined, fill what is left.

    rows      A A A A b b | B B B c c c | c d d d d e | e e
    """
    sizes = np.diff(offsets)
    joined = len(sizes) - whole
    members = best_fit(sizes[joined:].tolist(), seq_len)
    kept = joined + np.array([each for row in members for each in row], np.int64)
    kept_bounds = offsets_of([*map(len, members)])
    gaps = seq_len - np.add.reduceat(sizes[kept], kept_bounds[:-1])
    gaps[gaps < max(2, seq_len // _LEAST_GAP)] = 0
    tokens = int(offsets[joined])
    further = max(0, -((gaps.sum() - tokens) // seq_len))
    ends = offsets_of(np.append(gaps, np.full(further, seq_len)))
    cuts = distinct(np.append(ends[ends < tokens], offsets[: joined + 1]))
    documents = offsets.searchsorted(cuts[:-1], "right") - 1
    kept_rows = np.arange(len(members)).repeat(np.diff(kept_bounds))
    rows = np.append(kept_rows, ends.searchsorted(cuts[:-1], "right") - 1)
    order = rows.argsort(kind="stable")
    return Packing(
        np.append(kept, documents)[order],
        np.append(0 * kept, cuts[:-1] - offsets[documents])[order],
        np.append(sizes[kept], np.diff(cuts))[order],
        0 * order,
        offsets_of(np.bincount(rows)),
    )


def limited(bounds: Ints, most: int) -> Ints:
    """The bounds of rows, of which those with over `most` members have become several."""
    counts = -(-np.diff(bounds) // most)
    starts = bounds[:-1].repeat(counts) + ranges_of(0 * counts, counts)[0] * most
    return np.append(starts, bounds[-1])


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
    unplaced, filled = _Unplaced(lengths, capacity), []
    while unplaced.present:
        row: list[int] = []
        free = capacity
        chosen: Sequence[int] = [unplaced.longest(free)]
        while chosen:
            row += map(unplaced.take, chosen)
            free -= sum(chosen)
            chosen = unplaced.choose(free)
        filled.append(sorted(row))
    return sorted(filled) if len(filled) < len(rows) else rows


class _Unplaced:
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
