"""Records that stay in the bytes they were read in, so that none is an object of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.common.arrays import Ints, keep_runs
from chunkdata.common.buffers import Arena, Bytes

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
