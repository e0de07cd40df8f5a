"""What readers hand to the shuffle cache: pieces of a chunk, as records not yet parsed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample
from chunkdata.readers.origins import Origin
from chunkdata.readers.records import Records
from chunkdata.tally import Tally

# The memory for one cached record beyond its bytes: an object, or its bounds and its place.
RECORD_OVERHEAD = 64


class Decoder(ABC):
    """Parses raw records after the shuffle. It must pickle, and equal ones must compare equal."""

    @abstractmethod
    def decode(self, record: Any, tally: Tally) -> Any:
        """One sample. Raises BadSample, and counts whatever it repairs."""

    def decode_clean(self, records: Records) -> Sequence[Any] | None:
        """All samples at once, which is quicker. None if any is bad or needs repair."""
        repairs = Tally()
        try:
            samples = [self.decode(record, repairs) for record in records]
        except BadSample:
            return None
        return None if repairs else samples


@dataclass
class Piece:
    """Consecutive records of one chunk."""

    records: Records
    sizes: Ints  # of each record in the cache: bytes, or 1 for a custom reader's samples
    source: str
    unit: str
    positions: Ints
    decoder: Decoder | None = None  # None if the records are samples already
    extent: float = 0  # how much of the reader's `size` this piece covers
    last: bool = False  # set where known; it saves a read that finds nothing
    held: int = 0  # memory that the open chunk keeps until its next piece
    tally: Tally = field(default_factory=Tally)
    has_gaps: bool = False  # Blank lines of a text file lay among its records.

    @classmethod
    def empty(cls, extent: float = 0) -> "Piece":
        nothing = np.zeros(0, np.int64)
        return cls([], nothing, "", "", nothing, extent=extent, last=True)

    def origin(self, index: int) -> Origin:
        return Origin(self.source, self.unit, int(self.positions[index]))

    def moved(self) -> "Piece":
        """A paused reader still refers to its last piece, which in hundreds of chunks adds up."""
        moved, self.records = replace(self), []
        return moved

    def split(self, count: int) -> tuple["Piece", "Piece"]:
        """Its first records, and the others, which get its counts."""

        def part(span: slice, **changes: Any) -> Piece:
            sizes, positions = self.sizes[span], self.positions[span]
            changes |= {"extent": self.extent * len(sizes) / len(self.sizes), "sizes": sizes}
            return replace(self, records=self.records[span], positions=positions, **changes)

        return part(slice(count), last=False, tally=Tally()), part(slice(count, None))
