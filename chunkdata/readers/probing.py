"""A sample of the data from evenly spaced places, which stands for all of it.

chunks    |----a----|-b-|-c-|------d------|
probes    ==        ==        ==        ==      two probes' worth of d is read, from its start
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from chunkdata.arrays import Floats
from chunkdata.readers.pieces import Piece

# A file compresses worse at its start, so a short probe of it misleads.
_MOST_COMPRESSED_FILES = 12


def probe(
    pieces_of: Callable[[int], Iterator[Piece]],
    extents: Floats,
    budget: float,
    probes: int,
    reach: int = 1,
) -> Iterator[Piece]:
    """Pieces that cover about `budget` of the chunks' `extents`; all, if there is no more.

    Of a compressed file, up to `reach` times as much is read, to spread the pieces over it.
    """
    if extents.sum() <= budget:
        for index in range(len(extents)):
            yield from pieces_of(index)
        return
    width, edges = budget / probes, np.append(0, np.cumsum(extents))
    periods, within = np.divmod(edges, edges[-1] / probes)
    quotas = np.diff(periods * width + np.minimum(within, width))
    owed = 0.0
    for index in np.flatnonzero(quotas > 0).tolist():
        # Pieces are coarse, so what one chunk gives too much is taken off the next.
        owed += quotas[index]
        if owed <= 0:
            continue
        pieces = pieces_of(index)
        first = piece = next(pieces, Piece.empty())
        wanted = owed
        if first.held:
            wanted = max(owed, budget / _MOST_COMPRESSED_FILES, first.extent + 1)
            if (every := min(reach, math.ceil(extents[index] / wanted))) > 1:
                pieces = _thinned(chain([first], pieces), every)
                first = piece = next(pieces)
        read = first.extent
        while not piece.last and read < wanted:
            piece = next(pieces, Piece.empty())
            read += piece.extent
            yield piece
        owed -= read
        # Such a file's first piece is charged for the read-ahead, which only its end repays.
        if piece.last or piece is first or not first.held:
            yield first


def _thinned(pieces: Iterator[Piece], every: int) -> Iterator[Piece]:
    """The middle one of every so many, with its share of their extent."""
    while group := list(islice(pieces, every)):
        sizes, middle = [int(piece.sizes.sum()) for piece in group], len(group) // 2
        extent = sum(piece.extent for piece in group) * sizes[middle] / max(1, sum(sizes))
        yield replace(group[middle], extent=extent, last=group[-1].last)
