"""The order of an epoch's chunks, computed place by place so that no rank builds a long one.

The chunks are divided into 64 consecutive strata, each shuffled within itself. A round takes the
next chunk of every stratum, so any run of the order is spread evenly over the corpus, and a sorted
corpus mixes as well as a shuffled one. With 3 strata:

    strata   [0 1 2] [3 4 5] [6 7 8 9]
    order    7 2 3 | 5 9 0 | 1 4 6 | 8

The order is dealt like cards, with a seat for each stream. So the number that each seat has opened
says which chunks are left, and those can be dealt again:

    deal 0, 3 seats      a b c d e f g h i j     seat 0: a d g j    1: b e h    2: c f i
    opened 2, 1, 0       . . c . e f g h i j
    deal 1, 2 seats      c e f g h i j           seat 0: c f h j    1: e g i

Unshuffled data is dealt in hands of several cards, so that a stream can pack them together:

    hands of 2           a b c d e f g h i j     seat 0: a b g h    1: c d i j    2: e f
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from msgspec import Struct

from chunkdata.arrays import Ints
from chunkdata.randomness import derive, permutation, scramble

STRATA = 64
# Near 64 / golden ratio, so that neighbours within a round lie far apart in the corpus.
_STRATUM_STEP = 39
NO_CHUNK = -1
# So short an order is quicker to compute once than in parts for each stream.
_SHORT = 1 << 14


@dataclass(frozen=True)
class SeededOrder:
    size: int
    key: int | None  # None for file order

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, places: Ints) -> Ints:
        if self.key is None:
            return places
        return self._whole[places] if self.size <= _SHORT else self._at(places)

    @cached_property
    def _whole(self) -> Ints:
        return self._at(np.arange(self.size))

    def _at(self, places: Ints) -> Ints:
        assert self.key is not None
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


# The chunks by place. A sampler subclass's is an array, with NO_CHUNK where shares are uneven.
Order = SeededOrder | Ints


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


class Dealt(Struct, frozen=True):
    """What a state keeps of an earlier deal."""

    opened: tuple[int, ...]  # chunks, by each seat
    hand: int = 1


@dataclass(frozen=True)
class Deal:
    """The places `ragged`, then all places of the order from `rest` on, `hand` at a time."""

    order: Order
    seats: int
    hand: int = 1
    ragged: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    rest: int = 0

    def __len__(self) -> int:
        return len(self.ragged) + len(self.order) - self.rest

    def share(self, seat: int) -> int:
        rounds, left = divmod(len(self), self.seats * self.hand)
        return rounds * self.hand + min(max(left - seat * self.hand, 0), self.hand)

    def chunks(self, seat: int, first: int, count: int) -> list[int]:
        hands, within = np.divmod(np.arange(first, min(first + count, self.share(seat))), self.hand)
        cards = (hands * self.seats + seat) * self.hand + within
        return list(self.order[self._places(cards)].tolist())

    def again(self, opened: Sequence[int], seats: int, hand: int) -> "Deal":
        """What is left after each seat has opened so many chunks, dealt to `seats` new ones."""
        each_round = self.seats * self.hand
        end = min(len(self), -(-max(opened) // self.hand) * each_round)
        cards = np.arange(min(opened) // self.hand * each_round, end)
        numbers = cards // each_round * self.hand + cards % self.hand
        unopened = cards[numbers >= np.asarray(opened)[cards // self.hand % self.seats]]
        ragged = np.concatenate([self._places(unopened), self.ragged[end:]])
        return Deal(self.order, seats, hand, ragged, self.rest + max(0, end - len(self.ragged)))

    def _places(self, cards: Ints) -> Ints:
        places = cards - len(self.ragged) + self.rest
        early = cards < len(self.ragged)
        places[early] = self.ragged[cards[early]]
        return places


def replay_deals(order: Order, history: Sequence[Dealt], seats: int, hand: int) -> list[Deal]:
    """Every deal so far, the current one last."""
    shapes = [*((len(each.opened), each.hand) for each in history), (seats, hand)]
    deals = [Deal(order, *shapes[0])]
    for earlier, following in zip(history, shapes[1:], strict=True):
        deals.append(deals[-1].again(earlier.opened, *following))
    return deals
