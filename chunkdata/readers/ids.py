"""Records of ids, which a block decodes into one array, and their cutting from flat tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, distinct
from chunkdata.readers.format import part_range
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.readers.records import Picked, RawRecords, Records
from chunkdata.tally import Tally

_GRID = 2048
_LONGEST = 32768
_REACH = 8192
LONGEST_SPAN = _GRID + _LONGEST + _REACH
_NO_REPAIRS = Tally()
_NO_ENDS = np.zeros(0, np.int64)


class TokenSpan(np.ndarray[Any, Any]):
    """A run of flat tokens. Unlike a document, it already holds any EOS that it should."""

    opens = closes = False


class FirstSpan(TokenSpan):
    """The start of a document that goes on in other records. It gets the BOS."""

    opens = True


class LastSpan(TokenSpan):
    """The end of such a document. It gets the EOS."""

    closes = True


@dataclass(frozen=True)
class IdRuns:
    """Sample i is `ids[offsets[i] : offsets[i + 1]]`: a TokenSpan, or a document."""

    ids: NDArray[Any]
    offsets: Ints
    are_spans: bool


@dataclass(frozen=True)
class PickedIds(Sequence[Any]):
    """A block's samples, still in the bytes that they were read in."""

    records: Picked
    decoder: "IdDecoder"

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(PickedIds(self.records[index], self.decoder))
        number = range(len(self))[index]
        return self[number : number + 1][0]

    def __iter__(self) -> Iterator[Any]:
        """Copies, since a sample may be edited, and may outlive the cache."""
        return (self.decoder.decode(bytearray(each), _NO_REPAIRS) for each in self.records.views())

    def joined(self) -> IdRuns:
        records, dtype = self.records.joined(), self.decoder.dtype
        offsets = records.cuts // dtype.itemsize
        return IdRuns(records.data.view(dtype), offsets, self.decoder.are_spans)


@dataclass(frozen=True)
class IdDecoder(Decoder):
    dtype: np.dtype[Any]
    are_spans: bool
    span_type: type[TokenSpan] = TokenSpan

    def decode(self, record: bytes | bytearray, tally: Tally) -> Any:
        ids = np.frombuffer(record, self.dtype)
        return ids.view(self.span_type) if self.are_spans else ids

    def decode_clean(self, records: Records) -> Sequence[Any] | None:
        if isinstance(records, Picked) and self.span_type is TokenSpan:
            return PickedIds(records, self)
        return super().decode_clean(records)


def id_piece(
    runs: IdRuns,
    source: str,
    unit: str,
    positions: Ints,
    *,
    extent: int,
    last: bool,
    breaks: Ints | None = None,
) -> Piece:
    """`runs.ids` may reach beyond the runs on both sides."""
    ids = np.ascontiguousarray(runs.ids[runs.offsets[0] : runs.offsets[-1]])
    cuts = (runs.offsets - runs.offsets[0]) * ids.itemsize
    decoder, sizes = IdDecoder(ids.dtype, runs.are_spans), cuts[1:] - cuts[:-1] + RECORD_OVERHEAD
    records = RawRecords(ids.view(np.uint8), cuts, breaks)
    return Piece(records, sizes, source, unit, positions, decoder, extent, last)


def with_edges(
    piece: Piece, opens: NDArray[np.bool_], closes: NDArray[np.bool_]
) -> Iterator[Piece]:
    """A piece of ids in parts, by whether each record is the start or the end of its document."""
    assert isinstance(piece.decoder, IdDecoder)
    dtype = piece.decoder.dtype
    for (is_first, is_last), run in groupby(zip(opens.tolist(), closes.tolist(), strict=True)):
        span_type = FirstSpan if is_first else LastSpan if is_last else TokenSpan
        is_whole = is_first and is_last
        decoder = IdDecoder(dtype, False) if is_whole else IdDecoder(dtype, True, span_type)
        count = len(list(run))
        own, piece = piece.split(count) if count < len(piece.records) else (piece, piece)
        yield replace(own, decoder=decoder)


def are_spans(samples: Sequence[Any]) -> NDArray[np.bool_]:
    """For each sample, whether it is a plain run of flat tokens."""
    if isinstance(samples, PickedIds):
        return np.full(len(samples), samples.decoder.are_spans)
    return np.array([type(each) is TokenSpan for each in samples], bool)


def document_starts(piece: Piece, eos_id: int) -> Ints:
    """The positions of a piece's records, and of the further documents in those that are runs."""
    records, decoder = piece.records, piece.decoder
    if not isinstance(records, RawRecords) or not isinstance(decoder, IdDecoder):
        return piece.positions
    if piece.unit != "token" or not decoder.are_spans or decoder.span_type is not TokenSpan:
        return piece.positions
    ends = np.flatnonzero(records.data.view(decoder.dtype)[:-1] == eos_id) + 1
    return distinct(np.append(piece.positions, piece.positions[:1] + ends))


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
    """One chunk of an array of `tokens` ids, of which `read(start, stop)` gives a range.

    Each point of a fixed grid moves forward to the next end of a document, or to the next multiple
    of `_LONGEST` if none is near. Cuts thus depend on the tokens alone, not on the chunk size.
    """
    # Chunks that end on a multiple of _LONGEST need to read only _REACH tokens past their end.
    unit = _LONGEST if tokens // parts >= 2 * _LONGEST else _GRID
    first, end = part_range(-(-tokens // unit), part, parts)
    count = max(1, min(end - first, round((end - first) * unit * itemsize / needs.piece_bytes)))
    for number in range(count):
        start, stop = ((first + edge) * unit for edge in part_range(end - first, number, count))
        base = max(0, start - 1)
        ids = read(base, min(tokens, stop + -stop % _LONGEST + _REACH))
        ends = _NO_ENDS
        if needs.eos_token_id is not None:
            ends = (ids == needs.eos_token_id).nonzero()[0] + (base + 1)
        cuts = _grid_cuts(start, stop, ends, tokens)
        inner = slice(*ends.searchsorted((cuts[0] + 1, cuts[-1])))
        piece = id_piece(
            IdRuns(ids, cuts - base, are_spans=True),
            source,
            "token",
            cuts[:-1],
            extent=(min(stop, tokens) - start) * itemsize,
            last=number == count - 1,
            breaks=(ends[inner] - cuts[0]) * itemsize,
        )
        del ids  # The chunk may stay open for long.
        yield piece


def _grid_cuts(start: int, stop: int, ends: Ints, tokens: int) -> Ints:
    grid = np.arange(start, stop + 1, _GRID)
    cuts = grid + -grid % _LONGEST
    if len(ends):
        following = ends.take(ends.searchsorted(grid), mode="clip")
        is_near = (grid <= following) & (following < cuts + _REACH)
        is_near[0] &= start > 0
        cuts = np.where(is_near, following, cuts)
    return distinct(np.minimum(cuts, tokens))
