"""The segment table: rows of tokens that stay in the buffers where they were read or made.

A row is a run of entries. Packing, shuffling, planning and mixing move entries, and no token:

    buffer      a a a . b b b b b . c c .
    entries     (0, 4) (4, 2) | (6, 4) | (10, 3)        start and length, in rows of 6
    rows        a a a . b b   | b b b .  | c c .        `tensors.py` pads the rest of each

Only rows that are pickled, to change ranks or processes, are copied.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter, getitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, join_arrays, objects, offsets_of, ranges_of

Ids = NDArray[Any]  # of tokens, in whichever type of integer they were read or made
Flags = NDArray[np.uint8]
# What travels with tokens, by name: arrays with an entry for each token. Where one lacks, it is 0.
Payload = Mapping[str, NDArray[Any]]
NO_PAYLOAD: Payload = {}

# A token's flags.
IGNORE = 2  # is no target
TYPE_SHIFT = 3  # the bits from here up hold the token type
_IGNORED_FLAGS = bytes(flags for flags in range(256) if flags & IGNORE)

# The columns of the table. CONTEXT counts the entry's first tokens that are no targets.
START, LENGTH, CONTEXT, KIND = range(4)
# An entry's kind: it goes on with the segment before it, begins one, or is padding.
CONTINUES, OPENS, PADS = range(3)


def has_target(flags: Flags) -> bool:
    # Several times quicker than NumPy, since a target usually stands at the very end.
    return bool(flags.tobytes().rstrip(_IGNORED_FLAGS))


class Buffer:
    """Token ids, their payload, and flags for each if they are not all targets of no type."""

    __slots__ = ("flags", "ids", "payload", "view")

    def __init__(
        self, ids: NDArray[Any], flags: Flags | None = None, payload: Payload = NO_PAYLOAD
    ) -> None:
        self.ids, self.flags, self.payload, self.view = ids, flags, payload, ids.data

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.ids, self.flags, self.payload)


def joined_payload(
    payloads: Sequence[Payload], spans: Sequence[slice], names: Collection[str] | None = None
) -> Payload:
    """These stretches of each, end to end. With `names`, only of those arrays."""
    starts = offsets_of([span.stop - span.start for span in spans]).tolist()
    joined = {}
    for name in dict.fromkeys(name for payload in payloads for name in payload):
        if names is not None and name not in names:
            continue
        parts = {n: each[name][spans[n]] for n, each in enumerate(payloads) if name in each}
        dtype = np.result_type(*{part.dtype for part in parts.values()})
        joined[name] = np.zeros((starts[-1], *next(iter(parts.values())).shape[1:]), dtype)
        for number, part in parts.items():
            joined[name][starts[number] : starts[number + 1]] = part
    return joined


@dataclass(frozen=True)
class Segments:
    """Row i has the entries from `bounds[i]` up to `bounds[i + 1]`, of which the first OPENS."""

    table: Ints
    buffers: NDArray[Any]  # of each entry
    bounds: Ints

    @classmethod
    def of_sequences(
        cls,
        members: Sequence[Sequence[int]],
        ids: Sequence[NDArray[Any]],
        flags: Sequence[Flags],
        payloads: Sequence[Payload] = (),
    ) -> "Segments":
        """Rows that hold the sequences `members` end to end, each a segment."""
        order = [index for row in members for index in row]
        buffer = Buffer(
            join_arrays([ids[index] for index in order], np.int32),
            join_arrays([flags[index] for index in order], np.uint8),
        )
        if any(payloads):
            spans = [slice(0, len(ids[index])) for index in order]
            buffer.payload = joined_payload([payloads[index] for index in order], spans)
        offsets = offsets_of([len(ids[index]) for index in order])
        table = entries(offsets[:-1], np.diff(offsets), 1, OPENS)
        return cls(table, objects([buffer]).repeat(len(order)), offsets_of([*map(len, members)]))

    @classmethod
    def concatenate(cls, parts: Sequence["Segments"]) -> "Segments":
        spans = [(part, slice(part.bounds[0], part.bounds[-1])) for part in parts]
        table = join_arrays([part.table[span] for part, span in spans], np.int64).reshape(-1, 4)
        buffers = np.concatenate([part.buffers[span] for part, span in spans])
        firsts = join_arrays([part.bounds[:-1] for part in parts], np.int64)
        ends = join_arrays([part.bounds[1:] for part in parts], np.int64)
        return cls(table, buffers, offsets_of(ends - firsts))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: slice | Ints) -> "Segments":
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self))
            return Segments(self.table, self.buffers, self.bounds[start : max(start, stop) + 1])
        firsts = self.bounds[index]
        chosen, bounds = ranges_of(firsts, self.bounds[index + 1] - firsts)
        return Segments(self.table.take(chosen, 0), self.buffers[chosen], bounds)

    def trimmed(self) -> "Segments":
        """Without the entries of other rows, which a slice shares its table with."""
        own = slice(self.bounds[0], self.bounds[-1])
        return Segments(self.table[own], self.buffers[own], self.bounds - own.start)

    def ids(self, row: int, width: int = 0, pad_id: int = 0) -> NDArray[np.int32]:
        """Those of one row, padded to at least `width`."""
        own = slice(self.bounds[row], self.bounds[row + 1])
        pairs = zip(self.buffers[own].tolist(), self.table[own].tolist(), strict=True)
        parts = [buffer.ids[start : start + length] for buffer, (start, length, _, _) in pairs]
        # A block's buffers are of one type.
        ids = np.frombuffer(b"".join(map(memoryview, parts)), parts[0].dtype).astype(np.int32)
        missing = width - len(ids)
        return ids if missing <= 0 else np.append(ids, np.full(missing, pad_id, np.int32))

    def payload(self, row: int) -> Payload:
        own = self[row : row + 1].trimmed()
        return Runs(own, own.bounds, np.dtype(np.int32)).payload(0)

    def __reduce__(self) -> tuple[Any, ...]:
        own = self.trimmed()
        dtype = np.result_type(np.uint16, *{each.ids.dtype for each in set(own.buffers.tolist())})
        runs = Runs(own, own.bounds[[0, -1]], dtype)
        buffer = Buffer(runs.ids(0), runs.flags(0) if runs.has_flags else None, runs.payload(0))
        table = own.table.copy()
        table[:, START] = offsets_of(table[:, LENGTH])[:-1]
        return Segments, (table, objects([buffer]).repeat(len(table)), own.bounds)


def entries(start: Any, length: Ints, context: Any, kind: Any) -> Ints:
    table = np.empty((len(length), 4), np.int64)
    table[:, START], table[:, LENGTH] = start, length
    table[:, CONTEXT], table[:, KIND] = context, kind
    return table


class Runs:
    """A table's tokens in groups, which begin at the entries `cuts`. Neighbours are copied as one.

    It keeps only lists of numbers: an object for each run would keep the garbage collector busy.
    """

    def __init__(self, rows: Segments, cuts: Ints, dtype: np.dtype[Any]) -> None:
        buffers, starts = rows.buffers, rows.table[:, START]
        stops, is_edge = starts + rows.table[:, LENGTH], np.ones(len(starts) + 1, bool)
        is_edge[1:-1] = (starts[1:] != stops[:-1]) | (buffers[1:] != buffers[:-1])
        is_edge[cuts] = True
        edges = is_edge.nonzero()[0]
        self._cuts, self._dtype = edges.searchsorted(cuts).tolist(), dtype
        self._starts, self._stops = starts[edges[:-1]].tolist(), stops[edges[1:] - 1].tolist()
        self._buffers: list[Buffer] = buffers[edges[:-1]].tolist()
        self._views = [*map(attrgetter("view"), self._buffers)]
        distinct = set(self._buffers)
        self.has_flags = any(each.flags is not None for each in distinct)
        self.has_payload = any(each.payload for each in distinct)
        self._is_mixed = any(each.ids.dtype != dtype for each in distinct)

    def ids(self, group: int) -> NDArray[Any]:
        own = slice(self._cuts[group], self._cuts[group + 1])
        parts: Iterable[Any] = map(getitem, self._views[own], self._spans(own))
        if self._is_mixed:
            parts = (np.asarray(part, self._dtype) for part in parts)
        return np.frombuffer(b"".join(parts), self._dtype)

    def flags(self, group: int) -> Flags:
        own = slice(self._cuts[group], self._cuts[group + 1])
        parts: list[Any] = [
            bytes(span.stop - span.start) if buffer.flags is None else buffer.flags[span]
            for buffer, span in zip(self._buffers[own], self._spans(own), strict=True)
        ]
        return np.frombuffer(b"".join(parts), np.uint8)

    def payload(self, group: int, names: Collection[str] | None = None) -> Payload:
        if not self.has_payload:
            return NO_PAYLOAD
        own = slice(self._cuts[group], self._cuts[group + 1])
        payloads = [each.payload for each in self._buffers[own]]
        return joined_payload(payloads, [*self._spans(own)], names)

    def _spans(self, runs: slice) -> Iterable[slice]:
        return map(slice, self._starts[runs], self._stops[runs])


def blanked(
    rows: Segments, is_gone: NDArray[np.bool_], overlaps: Ints, pad_id: int
) -> tuple[Segments, Ints]:
    """With padding for the entries that are gone, and every other token in its place.

    Also gives each row's loss of tokens, positions and targets.
    `overlaps` counts the tokens of each row that another row has too.
    """
    rows = rows.trimmed()
    table, buffers, sizes = rows.table.copy(), rows.buffers.copy(), np.diff(rows.bounds)
    row_of, lost = np.arange(len(rows)).repeat(sizes), np.zeros((len(rows), 3), np.int64)
    for entry in np.flatnonzero(is_gone).tolist():
        row, length, shared = row_of[entry], *table[entry, [LENGTH, CONTEXT]]
        if shared <= 1:  # Such context may also be the first token of a segment.
            contexts = table[rows.bounds[row] : rows.bounds[row + 1], CONTEXT]
            earlier = contexts[: entry - rows.bounds[row]] == 1
            shared *= contexts[contexts > 1].sum() + earlier.sum() < overlaps[row]
        lost[row] += length - shared, length, _targets(buffers[entry], table[entry])

    # What followed in the same segment must not be predicted from the padding.
    continuing = np.flatnonzero(is_gone[:-1] & ~is_gone[1:] & (table[1:, KIND] == CONTINUES)) + 1
    for entry in continuing.tolist():
        before = _targets(buffers[entry], table[entry])
        table[entry, [KIND, CONTEXT]] = OPENS, max(1, table[entry, CONTEXT])
        lost[row_of[entry], 2] += before - _targets(buffers[entry], table[entry])

    lengths = table[is_gone, LENGTH]
    dtype = np.result_type(np.min_scalar_type(pad_id), buffers[0].ids.dtype)
    table[is_gone] = entries(0, lengths, lengths, PADS)
    buffers[is_gone] = objects([Buffer(np.full(lengths.max(initial=0), pad_id, dtype))])
    # A row is padded to its width anyway, and an unpacked one is only as wide as what it holds.
    real = offsets_of(~is_gone)
    is_kept = real[rows.bounds[1:]].repeat(sizes) > real[:-1]
    return Segments(table[is_kept], buffers[is_kept], offsets_of(is_kept)[rows.bounds]), lost


def _targets(buffer: Buffer, entry: Ints) -> int:
    own = slice(entry[START] + entry[CONTEXT], entry[START] + entry[LENGTH])
    ignored = 0 if buffer.flags is None else np.count_nonzero(buffer.flags[own] & IGNORE)
    return int(own.stop - own.start - ignored)
