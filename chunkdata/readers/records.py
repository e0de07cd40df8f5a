"""Records as they lie in the shuffle cache: in the bytes that they were read in, or as objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Bytes, Ints, keep_runs, offsets_of


@dataclass(frozen=True)
class RawRecords:
    """Record i is `data[cuts[i] : cuts[i + 1]]`, and together they are all of it."""

    data: Bytes
    cuts: Ints
    # Among flat tokens, where documents end, if the reader has had to find that anyway.
    breaks: Ints | None = None

    def only(self, kept: NDArray[np.bool_]) -> "RawRecords":
        return RawRecords(*keep_runs(self.data, self.cuts, kept))

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def __getitem__(self, span: slice) -> "RawRecords":
        start, stop, _ = span.indices(len(self))
        cuts = self.cuts[start : stop + 1]
        return RawRecords(self.data[cuts[0] : cuts[-1]], cuts - cuts[0])

    def __iter__(self) -> Iterator[bytes]:
        return map(bytes, self.views())

    @property
    def sizes(self) -> Ints:
        return np.diff(self.cuts)

    def views(self) -> Iterator[memoryview]:
        data = self.data.data
        return (data[start:stop] for start, stop in pairwise(self.cuts.tolist()))


@dataclass(frozen=True)
class Picked:
    """Some records of several pieces, in any order, left where they are.

    `starts` and `stops` count bytes over all parts, as if those lay end to end.
    """

    parts: Sequence[RawRecords]
    starts: Ints
    stops: Ints

    @property
    def bases(self) -> Ints:
        return offsets_of([len(part.data) for part in self.parts])

    @property
    def is_all(self) -> bool:
        return len(self) == sum(map(len, self.parts))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, span: slice) -> "Picked":
        return Picked(self.parts, self.starts[span], self.stops[span])

    def __iter__(self) -> Iterator[bytes]:
        return map(bytes, self.views())

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets only these records."""
        joined = self.joined()
        return Picked, ([joined], joined.cuts[:-1], joined.cuts[1:])

    @property
    def sizes(self) -> Ints:
        return self.stops - self.starts

    def views(self) -> Iterator[memoryview]:
        """One at a time, since a list of them would wake the garbage collector."""
        buffers, bases = [part.data.data for part in self.parts], self.bases
        owners = bases[:-1].searchsorted(self.starts, "right") - 1
        lows, highs = (self.starts - bases[owners]).tolist(), (self.stops - bases[owners]).tolist()
        places = zip(owners.tolist(), lows, highs, strict=True)
        return (buffers[owner][low:high] for owner, low, high in places)

    def joined(self) -> RawRecords:
        data = np.frombuffer(b"".join(self.views()), np.uint8)
        return RawRecords(data, offsets_of(self.sizes))


Records = list[Any] | RawRecords | Picked


def pick(parts: Sequence[Records], chosen: Ints) -> Records:
    """The records with these numbers, counted over all parts."""
    raw = [part for part in parts if isinstance(part, RawRecords)]
    if not raw or sum(map(len, raw)) < sum(map(len, parts)):
        records = list(chain.from_iterable(parts))
        return [records[number] for number in chosen.tolist()]
    bases = offsets_of([len(part.data) for part in raw]).tolist()
    edges = [part.cuts[:-1] + base for part, base in zip(raw, bases, strict=False)]
    cuts = np.concatenate([*edges, bases[-1:]])
    return Picked(raw, cuts[chosen], cuts[chosen + 1])
