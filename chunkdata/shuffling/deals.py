"""Dealing chunks to lanes, and dealing the unopened ones again when the lanes change.

A lane is one reader of a share: a rank, or a worker of a stock DataLoader. Chunks are dealt like
cards, so the number that each lane has opened says which are left:

    deal 0, 3 lanes    a b c d e f g h i j     lane 0: a d g j    1: b e h    2: c f i
    opened 2, 1, 0     . . c . e f g h i j
    deal 1, 2 lanes    c e f g h i j           lane 0: c f h j    1: e g i
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.shuffling.order import Order


@dataclass(frozen=True)
class Deal:
    """The places `ragged`, then all places of the order from `rest` on."""

    order: Order
    lanes: int
    ragged: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    rest: int = 0

    def __len__(self) -> int:
        return len(self.ragged) + len(self.order) - self.rest

    def share(self, lane: int) -> int:
        return len(range(lane, len(self), self.lanes))

    def chunks(self, lane: int, first: int, count: int) -> list[int]:
        cards = lane + self.lanes * np.arange(first, min(first + count, self.share(lane)))
        return list(self.order[self._places(cards)].tolist())

    def again(self, opened: Sequence[int], lanes: int) -> "Deal":
        """What is left after each lane has opened so many chunks, dealt to `lanes` lanes."""
        end = min(len(self), max(opened) * self.lanes)
        cards = np.arange(min(opened) * self.lanes, end)
        unopened = cards[cards // self.lanes >= np.asarray(opened)[cards % self.lanes]]
        ragged = np.concatenate([self._places(unopened), self.ragged[end:]])
        return Deal(self.order, lanes, ragged, self.rest + max(0, end - len(self.ragged)))

    def _places(self, cards: Ints) -> Ints:
        places = cards - len(self.ragged) + self.rest
        early = cards < len(self.ragged)
        places[early] = self.ragged[cards[early]]
        return places


def replay_deals(order: Order, history: Sequence[Sequence[int]], lanes: int) -> list[Deal]:
    """Every deal so far, from the chunks that each lane of each earlier deal had opened."""
    counts = [*map(len, history), lanes]
    deals = [Deal(order, counts[0])]
    for opened, following in zip(history, counts[1:], strict=True):
        deals.append(deals[-1].again(opened, following))
    return deals
