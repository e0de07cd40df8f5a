"""Where a loader stands."""

from collections.abc import Callable
from functools import partial

from chunkdata.dataset import EpochDataset
from chunkdata.loading.assembly import Delivery
from chunkdata.loading.ledger import Journal, Ledger


class Bookmark:
    """After the batch just handed out, unless the user has rewound the dataset since.

    A dataset does not know its loaders, so a rewind is noticed when the position is next asked for.
    """

    def __init__(self, dataset: EpochDataset, ledger: Ledger, stop: Callable[[], None]) -> None:
        self._dataset, self._stop = dataset, stop
        self.delivery = Delivery(None)
        self.put(ledger)

    def put(self, ledger: Ledger, *, restored: bool = False) -> None:
        """A `restored` position outlasts a reset to its own epoch, and the next `iter()`."""
        self._position: Ledger | tuple[Journal, int] = ledger
        self._resets, self.restored = self._dataset.resets, restored

    def follow(self, journal: Journal, steps: int) -> None:
        self._position = journal, steps

    @property
    def step(self) -> int:
        """Without working out the whole ledger."""
        position = self._position
        if isinstance(position, tuple) and not self._was_rewound(position[0].before):
            return position[0].before.step + position[1]
        return self.ledger().step

    def ledger(self) -> Ledger:
        position = self._position
        ledger = position if isinstance(position, Ledger) else position[0].ledger(position[1])
        if self._was_rewound(ledger):
            self._stop()
            self.put(ledger := ledger.rewound(self._dataset.epoch))
        return ledger

    def later(self) -> Callable[[], Ledger]:
        """The ledger as of now, worked out only if the function is called."""
        position = self._position
        if isinstance(position, tuple) and not self._was_rewound(position[0].before):
            return partial(position[0].ledger, position[1])
        ledger = self.ledger()
        return lambda: ledger

    def end_epoch(self, epoch: int) -> None:
        """Move on to the next one, unless the user has chosen another already."""
        if self._dataset.epoch == epoch:
            self._dataset.reset(epoch + 1)
        self.ledger()

    def _was_rewound(self, ledger: Ledger) -> bool:
        was_reset = self._resets != self._dataset.resets
        return ledger.epoch != self._dataset.epoch or (was_reset and not self.restored)
