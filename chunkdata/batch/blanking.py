"""Turning some documents of a segment table into padding, with every other token in its place."""

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, objects, offsets_of
from chunkdata.batch.segments import (
    CONTEXT,
    CONTINUES,
    IGNORE,
    KIND,
    LENGTH,
    OPENS,
    PADS,
    START,
    Buffer,
    Segments,
    entries,
)


def blanked(
    rows: Segments, is_gone: NDArray[np.bool_], overlaps: Ints, pad_id: int
) -> tuple[Segments, Ints]:
    """Without the entries that are gone, and each row's loss of tokens, positions and targets.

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
