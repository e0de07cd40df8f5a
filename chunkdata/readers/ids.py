"""Records of token ids, which a block decodes into one array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.common.arrays import Ints
from chunkdata.common.tally import Tally
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.readers.records import RawRecords, Records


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
