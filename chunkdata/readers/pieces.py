"""What readers hand to the shuffle cache: pieces of a chunk, as records not yet parsed."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import chain, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Arena, Bytes, Ints, keep_runs
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.reporting import Tally
from chunkdata.storage.files import File, local_file

# Larger ones would leave much of each slab unused.
_cache = Arena(least_bytes=16 << 10, most_bytes=2 << 20)


@dataclass(frozen=True)
class RawRecords:
    """Record i is `data[cuts[i] : cuts[i + 1]]`, and together they are all of it."""

    data: Bytes
    cuts: Ints

    def cached(self) -> "RawRecords":
        """A copy, for records that will wait in the shuffle cache."""
        return RawRecords(_cache.copy(self.data, np.uint8), self.cuts)

    def only(self, kept: NDArray[np.bool_]) -> "RawRecords":
        return RawRecords(*keep_runs(self.data, self.cuts, kept))

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def __iter__(self) -> Iterator[bytes]:
        return map(bytes, self.views())

    def views(self) -> Iterator[memoryview]:
        data = self.data.data
        return (data[start:stop] for start, stop in pairwise(self.cuts.tolist()))


Records = list[Any] | RawRecords


def gatherer(parts: Sequence[Records]) -> Callable[[Ints], Records]:
    """Picks records by their number over all parts."""
    raw = [part for part in parts if isinstance(part, RawRecords)]
    if not raw or sum(map(len, raw)) < sum(map(len, parts)):
        records = list(chain.from_iterable(parts))
        return lambda chosen: [records[number] for number in chosen.tolist()]
    buffers = [part.data.data for part in raw]
    owners = np.repeat(np.arange(len(raw)), list(map(len, raw)))
    starts = np.concatenate([part.cuts[:-1] for part in raw])
    stops = np.concatenate([part.cuts[1:] for part in raw])

    def gather(chosen: Ints) -> RawRecords:
        lows, highs = starts[chosen], stops[chosen]
        places = zip(owners[chosen].tolist(), lows.tolist(), highs.tolist(), strict=True)
        data = bytearray().join([buffers[owner][low:high] for owner, low, high in places])
        return RawRecords(np.frombuffer(data, np.uint8), np.append(0, np.cumsum(highs - lows)))

    return gather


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
    """Raise for a bad sample, or count it."""
    if on_error == "raise":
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
