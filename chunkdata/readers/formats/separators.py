"""Samples of tokens that begin with the separator, as where BOS and EOS are one token.

Among flat tokens that token ends the document before it. So it moves to the sample before, unless
that is empty or has its own. Sizes in the cache stay, since the order of a run depends on them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.readers.ids import IdDecoder
from chunkdata.readers.pieces import Piece
from chunkdata.readers.records import RawRecords

# For a sample, the last token before it and its first. Fewer if either is lacking.
Around = Callable[[int], list[int]]


def ended_by_separators(pieces: Iterator[Piece], eos: int, around: Around) -> Iterator[Piece]:
    """`around` is asked only about the ends of a part, and only if they may need a move."""

    def moves_at(sample: int) -> bool:
        tokens = around(sample)
        return len(tokens) == 2 and tokens[0] != eos == tokens[1]

    gives: bool | None = None
    piece = next(pieces, None)
    while piece is not None:
        ids, cuts = _tokens(piece)
        opens, is_open = _edges(ids, cuts, eos)
        first, after, takes = int(piece.positions[0]), None, False
        if gives is None:
            gives = bool(opens[0]) and moves_at(first)
        if is_open[-1] and piece.last:
            takes = moves_at(first + len(opens))
        elif is_open[-1]:
            after = next(pieces)
            takes = bool(_edges(*_tokens(after), eos)[0][0])
        moves = np.concatenate([[gives], is_open[:-1] & opens[1:], [takes]])
        if moves.any():
            cuts = cuts + moves
            data = np.append(ids, np.array([eos], ids.dtype))[cuts[0] : cuts[-1]].view(np.uint8)
            piece = replace(piece, records=RawRecords(data, (cuts - cuts[0]) * ids.itemsize))
        del ids  # The chunk may stay open for long.
        yield piece
        piece, gives = after or next(pieces, None), takes


def _tokens(piece: Piece) -> tuple[NDArray[Any], Ints]:
    assert isinstance(piece.records, RawRecords) and isinstance(piece.decoder, IdDecoder)
    ids = piece.records.data.view(piece.decoder.dtype)
    return ids, piece.records.cuts // ids.itemsize


def _edges(ids: NDArray[Any], cuts: Ints, eos: int) -> NDArray[np.bool_]:
    """For each sample, whether it begins with the separator, and whether it ends in another id."""
    filled = np.diff(cuts) > 0
    edges = np.zeros((2, len(filled)), np.bool_)
    edges[:, filled] = ids[cuts[:-1][filled]] == eos, ids[cuts[1:][filled] - 1] != eos
    return edges
