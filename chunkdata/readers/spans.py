"""Bare token streams, cut into records at the ends of documents.

Each point of a fixed grid moves forward to the next end of a document, or to the next multiple of
`_LONGEST` if none is near. Cuts thus depend on the tokens alone, not on the chunk size.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.readers.files import part_range
from chunkdata.readers.ids import IdRuns, id_piece
from chunkdata.readers.pieces import Needs, Piece

_GRID = 2048
_LONGEST = 32768
_REACH = 8192


def count_span_parts(tokens: int, itemsize: int, chunk_bytes: int) -> int:
    return max(1, min(-(-tokens * itemsize // chunk_bytes), -(-tokens // _GRID)))


def span_pieces(
    read: Callable[[int, int], NDArray[Any]],
    tokens: int,
    itemsize: int,
    source: str,
    part: int,
    parts: int,
    needs: Needs,
) -> Iterator[Piece]:
    """One chunk of a stream of `tokens` ids, of which `read(start, stop)` gives a range."""
    # Chunks that end on a multiple of _LONGEST need to read only _REACH tokens past their end.
    unit = _LONGEST if tokens // parts >= 2 * _LONGEST else _GRID
    first, end = part_range(-(-tokens // unit), part, parts)
    count = max(1, min(end - first, round((end - first) * unit * itemsize / needs.piece_bytes)))
    for number in range(count):
        start, stop = ((first + edge) * unit for edge in part_range(end - first, number, count))
        grid = np.arange(start, stop + 1, _GRID)
        fallback = -(-grid // _LONGEST) * _LONGEST
        base = max(0, start - 1)
        ids = read(base, min(tokens, int(fallback[-1]) + _REACH))
        eos = needs.eos_token_id
        found = np.zeros(0, np.int64) if eos is None else np.flatnonzero(ids == eos)
        ends = np.append(found + base + 1, np.iinfo(np.int64).max)
        following = ends[np.searchsorted(ends, grid)]
        cuts = np.where((following < fallback + _REACH) & (grid > 0), following, fallback)
        cuts = np.unique(np.minimum(cuts, tokens))
        yield id_piece(
            IdRuns(ids, cuts - base, are_spans=True),
            source,
            "token",
            cuts[:-1],
            extent=(min(stop, tokens) - start) * itemsize,
            last=number == count - 1,
        )
