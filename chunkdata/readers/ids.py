"""Records of token ids, which a block decodes into one array, and their cutting from a stream."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, distinct
from chunkdata.readers.files import part_range
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Needs, Piece, RawRecords, Records
from chunkdata.reporting import Tally

_GRID = 2048
_LONGEST = 32768
_REACH = 8192


class TokenSpan(np.ndarray[Any, Any]):
    """A run of a token stream. Unlike a document, it already holds any EOS that it should."""


@dataclass(frozen=True)
class IdRuns(Sequence[Any]):
    """Sample i is `ids[offsets[i] : offsets[i + 1]]`: a TokenSpan, or a document."""

    ids: NDArray[Any]
    offsets: Ints
    are_spans: bool

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        numbers = range(len(self))[index]
        if isinstance(numbers, range):
            return [self[number] for number in numbers]
        run = self.ids[self.offsets[numbers] : self.offsets[numbers + 1]]
        return run.view(TokenSpan) if self.are_spans else run


@dataclass(frozen=True)
class IdDecoder(Decoder):
    dtype: np.dtype[Any]
    are_spans: bool

    def decode(self, record: bytes, tally: Tally) -> Any:
        ids = np.frombuffer(record, self.dtype)
        return ids.view(TokenSpan) if self.are_spans else ids

    def decode_clean(self, records: Records) -> Sequence[Any] | None:
        if not isinstance(records, RawRecords):
            return super().decode_clean(records)
        offsets = records.cuts // self.dtype.itemsize
        return IdRuns(records.data.view(self.dtype), offsets, self.are_spans)


def id_piece(
    runs: IdRuns, source: str, unit: str, positions: Ints, *, extent: int, last: bool
) -> Piece:
    """`runs.ids` may reach beyond the runs on both sides."""
    ids = np.ascontiguousarray(runs.ids[runs.offsets[0] : runs.offsets[-1]])
    cuts = (runs.offsets - runs.offsets[0]) * ids.itemsize
    records = RawRecords(ids.view(np.uint8), cuts).cached()
    decoder, sizes = IdDecoder(ids.dtype, runs.are_spans), np.diff(cuts) + RECORD_OVERHEAD
    return Piece(records, sizes, source, unit, positions, decoder, extent, last)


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
    """One chunk of a stream of `tokens` ids, of which `read(start, stop)` gives a range.

    Each point of a fixed grid moves forward to the next end of a document, or to the next multiple
    of `_LONGEST` if none is near. Cuts thus depend on the tokens alone, not on the chunk size.
    """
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
        cuts = distinct(np.minimum(cuts, tokens))
        piece = id_piece(
            IdRuns(ids, cuts - base, are_spans=True),
            source,
            "token",
            cuts[:-1],
            extent=(min(stop, tokens) - start) * itemsize,
            last=number == count - 1,
        )
        del ids  # The piece has a copy, and the chunk may stay open for long.
        yield piece
