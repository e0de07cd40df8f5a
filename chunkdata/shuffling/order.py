"""The order of an epoch's chunks, computed place by place so that no rank builds all of it.

The chunks are divided into 64 consecutive strata, each shuffled within itself. A round takes the
next chunk of every stratum, so any run of the order is spread evenly over the corpus, and a sorted
corpus mixes as well as a shuffled one. With 3 strata:

    strata   [0 1 2] [3 4 5] [6 7 8 9]
    order    7 2 3 | 5 9 0 | 1 4 6 | 8
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.common.seeding import derive, permutation, scramble

STRATA = 64
# Near 64 / golden ratio, so that neighbours within a round lie far apart in the corpus.
_STRATUM_STEP = 39
NO_CHUNK = -1


class Order(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, places: Ints, /) -> Ints:
        """The chunks at these places. A subclass's uneven order has NO_CHUNK at some."""


@dataclass(frozen=True)
class SeededOrder:
    size: int
    key: int | None  # None for file order

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, places: Ints) -> Ints:
        if self.key is None:
            return places
        bounds = self.size * np.arange(STRATA + 1) // STRATA
        sizes = np.diff(bounds)
        rounds, slots = np.divmod(places, STRATA)
        turns = (scramble(rounds, derive(self.key, "turn")) % np.uint64(STRATA)).astype(np.int64)
        strata = (turns + slots * _STRATUM_STEP) % STRATA
        longer = np.flatnonzero(sizes > self.size // STRATA)
        in_last_round = rounds == self.size // STRATA
        longer = longer[permutation(len(longer), derive(self.key, "last"))]
        strata[in_last_round] = longer[slots[in_last_round]]
        bits = int(sizes.max()).bit_length()
        return np.asarray(bounds[strata] + _permute(rounds, sizes[strata], strata, bits, self.key))


def _permute(values: Ints, sizes: Ints, strata: Ints, bits: int, key: int) -> Ints:
    """Each stratum's permutation of range(size): a Feistel network, repeated until in range."""
    half = (bits + 1) // 2
    result = values.copy()
    pending = np.arange(len(values))
    while len(pending):
        keys = scramble(strata[pending], key)
        left, right = np.divmod(result[pending], 1 << half)
        for step in range(4):
            noise = scramble(right * 4 + step, keys) % np.uint64(1 << half)
            left, right = right, left ^ noise.astype(np.int64)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= sizes[pending]]
    return result
