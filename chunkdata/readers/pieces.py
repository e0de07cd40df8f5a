"""What readers hand to the shuffle cache: pieces of a chunk, as records not yet parsed."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, NamedTuple, Protocol

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample, ChunkDataError, Doubtful
from chunkdata.readers.records import Records
from chunkdata.reporting import Tally
from chunkdata.storage.files import File, local_file

# Where a sample came from, and naming that place in an error.

_LINE_COUNT_LIMIT = 1 << 30
_COUNTED_BYTES = 4 << 20


class Origin(NamedTuple):
    """A file (or a custom reader's chunk), and a position in it."""

    source: str
    unit: str  # "byte", "line", "row", "token", "sample", ...; empty for a whole file
    position: int

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.position}" if self.unit else self.source

    def with_line(self) -> str:
        line = in_lines(self)
        return str(self) if line == self else f"{line} (byte {self.position})"


def in_lines(origin: Origin) -> Origin:
    """A byte range is read with no scan, so lines are counted only now, and only where cheap."""
    if origin.position > _LINE_COUNT_LIMIT or not os.path.isfile(origin.source):
        return origin
    return LineCounter(local_file(origin.source, named=True)).locate(origin)


class LineCounter:
    """Turns a file's byte offsets, in rising order, into line numbers with one pass over it."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._line = 1
        self._block, self._start, self._counted = b"", 0, 0

    def locate(self, origin: Origin) -> Origin:
        if origin.unit != "byte":
            return origin
        while True:
            end = min(origin.position - self._start, len(self._block))
            self._line += self._block.count(b"\n", self._counted, end)
            self._counted = end
            if self._start + end >= min(origin.position, self._file.size):
                return Origin(origin.source, "line", self._line)
            self._start, self._counted = self._start + end, 0
            self._block = self._file.read(self._start, self._start + _COUNTED_BYTES)


def reject(error: BadSample, origin: Origin, on_error: str, tally: Tally) -> None:
    """Raise for a bad sample, or count it. A doubtful one is always counted."""
    if isinstance(error, Doubtful):
        tally.doubts[error.reason] += 1
    elif on_error == "raise":
        raise ChunkDataError(
            f'{origin.with_line()}: {error} To skip and count such samples, pass on_error="skip".'
        ) from error
    tally.left_out[error.reason] += 1
    tally.examples.setdefault(error.reason, f"{origin}: {error}")


# What readers hand to the shuffle cache: pieces of a chunk, as records not yet parsed.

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


OFFSETS = "offsets"  # the kind of side file that says where documents begin


class KnownTokenizer(Protocol):
    fingerprint: str

    def matches(self, fingerprint: str) -> bool: ...


@dataclass(frozen=True)
class Needs:
    """What the consumer of a reader needs, so that the reader can do less or cut better."""

    piece_bytes: int = 1 << 20
    columns: frozenset[str] | None = None  # None for all; a file may lack some of them
    eos_token_id: int | None = None  # where documents end in a bare token stream
    # In lower case. Read where they are, but a table with only these is no use to the consumer.
    optional: frozenset[str] = frozenset()
    presence: frozenset[str] = frozenset()  # likewise, but so large that a value becomes True
    named: frozenset[str] = frozenset()  # by the user; a table that lacks one gives its nearest
    tokenizer: KnownTokenizer | None = None  # which stored ids must fit
    documents: bool = False  # whether it trains whole ones. Others get a text file's lines.
    # The kinds of file beside a token file that it reads: fields, such as "labels", or OFFSETS.
    side_files: frozenset[str] = frozenset()
    arrays: frozenset[str] = frozenset()  # columns whose lists of numbers it takes as arrays
    is_transformed: bool = False  # whether a transform comes first, which may expect lines
    passage_bytes: int = 256 << 10  # of prose

    def of_all_columns(self, piece_bytes: int) -> "Needs":
        return replace(self, piece_bytes=piece_bytes, columns=None)

    def among(self, names: Sequence[str]) -> list[str]:
        """The columns to read. All if none is needed, so that an error can list what a row has."""
        pairs = zip(names, self.respell(names), strict=True)
        if not (wanted := {name for name, spelled in pairs if spelled in (self.columns or ())}):
            return list(names)
        lacking = self.named.difference(names)
        wanted.update(each for name in lacking for each in get_close_matches(name, names, 1))
        further = self.optional | self.presence
        return [name for name in names if name in wanted or name.lower() in further]

    def only_present(self, names: Sequence[str]) -> list[str]:
        """Those of the columns that were read whose values become True."""
        if self.columns is None or self.columns.isdisjoint(self.respell(names)):
            return []
        return [name for name in names if name.lower() in self.presence]

    def respell(self, names: Sequence[str]) -> list[str]:
        """A table's column names, with `Text` as `text` for a consumer that reads only `text`."""
        lacking = {name.lower(): name for name in sorted(self.columns or ()) if name not in names}
        renamed = [lacking.get(name.lower(), name) for name in names]
        return renamed if len(set(renamed)) == len(names) else list(names)
