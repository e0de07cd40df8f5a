"""The iterator that hands a loader's batches to the trainer."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from chunkdata.common.misuse import refuse_lightning_fit
from chunkdata.errors import ChunkDataError
from chunkdata.loading.assembly import Delivery
from chunkdata.loading.bookmark import Bookmark
from chunkdata.loading.ledger import Journal
from chunkdata.loading.producer import Producer


class Batches(Iterator[Any]):
    """One epoch. Dropping it, as `break` does, stops the threads and workers.

    `tell` is a method of the loader, which so lives as long as its iterator.
    """

    def __init__(
        self,
        producer: Producer | None,
        bookmark: Bookmark,
        epoch: int,
        tell: Callable[[dict[str, str]], None],
    ) -> None:
        self._producer, self._bookmark, self._epoch, self._tell = producer, bookmark, epoch, tell
        self._journal: Journal | None = None
        self._waiting: list[Delivery] = []  # in reverse
        self._done = False
        if producer:
            weakref.finalize(self, producer.close)

    def __next__(self) -> Any:
        if self._done:
            raise StopIteration
        if self._producer and self._producer.closed:
            raise ChunkDataError(
                "This iterator was ended by an error, or by close(), reset(), load_state_dict() or "
                "a newer iter() of its loader. Call iter(loader) again."
            )
        while not self._waiting:
            if not self._producer or (self._journal and self._journal.ends_epoch):
                self._done = True
                self.close()
                self._bookmark.end_epoch(self._epoch)
                raise StopIteration
            self._fetch(self._producer)
        assert self._journal is not None
        self._bookmark.delivery = delivery = self._waiting.pop()
        self._bookmark.follow(self._journal, len(self._journal.totals) - len(self._waiting))
        return delivery.batch

    def _fetch(self, producer: Producer) -> None:
        try:
            if self._journal is None:
                # Not in iter(), where Lightning would bury the error under one of its own.
                refuse_lightning_fit()
            deliveries, self._journal, notices = producer.next_round()
        except BaseException:
            producer.close()
            raise
        self._waiting = deliveries[::-1]
        if not deliveries:
            self._bookmark.follow(self._journal, 0)
        self._tell(notices)

    def close(self) -> None:
        if self._producer:
            self._producer.close()
