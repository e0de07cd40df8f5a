"""What readers hand to the shuffle cache: pieces of a chunk, as records not yet parsed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Protocol

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.common.tally import Tally
from chunkdata.errors import BadSample
from chunkdata.readers.origins import Origin
from chunkdata.readers.records import Records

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

    @classmethod
    def empty(cls, extent: float = 0) -> "Piece":
        nothing = np.zeros(0, np.int64)
        return cls([], nothing, "", "", nothing, extent=extent, last=True)

    def origin(self, index: int) -> Origin:
        return Origin(self.source, self.unit, int(self.positions[index]))


class KnownTokenizer(Protocol):
    fingerprint: str

    def matches(self, fingerprint: str) -> bool: ...


@dataclass(frozen=True)
class Needs:
    """What the consumer of a reader needs, so that the reader can do less or cut better."""

    piece_bytes: int = 1 << 20
    columns: frozenset[str] | None = None  # None for all; a file may lack some of them
    eos_token_id: int | None = None  # where documents end in a bare token stream
    # Saved positions depend on what `columns` weigh, so further columns count in no size or bound.
    unweighed: frozenset[str] = frozenset()  # in lower case
    presence: frozenset[str] = frozenset()  # likewise, but so large that a value becomes True
    named: frozenset[str] = frozenset()  # by the user; a table that lacks one gives its nearest
    tokenizer: KnownTokenizer | None = None  # which stored ids must fit

    def further(self, names: Sequence[str]) -> set[str]:
        """Those of a table's columns that are wanted without being weighed."""
        wanted = self.unweighed | self.presence
        lacking = self.named.difference(names)
        near = {each for name in lacking for each in get_close_matches(name, names, 1)}
        return near | {name for name in names if name.lower() in wanted}

    def respell(self, names: Sequence[str]) -> list[str]:
        """A table's column names, with `Text` as `text` for a consumer that reads only `text`."""
        lacking = {name.lower(): name for name in sorted(self.columns or ()) if name not in names}
        renamed = [lacking.get(name.lower(), name) for name in names]
        return renamed if len(set(renamed)) == len(names) else list(names)
