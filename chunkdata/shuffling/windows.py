"""The shuffle cache: which chunks are open together, and what the cache holds at each fill.

A window opens a lane's next chunks until the cache is full. Short chunks fit in one fill. Long ones
take turns, a piece each, and stream through the cache together:

    chunks    A: a1 a2 a3 a4    B: b1    C: c1 c2
    fills     [a1 b1 c1 a2] [c2 a3 a4]
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from chunkdata.errors import warn
from chunkdata.readers.pieces import Piece
from chunkdata.shuffling.deals import Deal
from chunkdata.shuffling.order import NO_CHUNK, STRATA
from chunkdata.shuffling.places import Cursor, Geometry, Place, Window

_MOST_CHUNKS = 4096
# Whoever sets a smaller cache than this does not expect it to mix.
_REAL_CACHE = 2000

# Given a ticket and a chunk, starts reading its next piece; the result waits for that piece.
StartRead = Callable[[int, int], Callable[[], Piece]]


class Fill(NamedTuple):
    window: Window
    number: int
    pieces: list[Piece]
    closes_window: bool
    resume_at: Cursor | None = None


@dataclass
class _Chunk:
    index: int
    ticket: int
    reading: Callable[[], Piece] | None = None
    held: int = 0


@dataclass
class FillReader:
    """The fills of one lane. They do not depend on `ahead`, the number of reads under way."""

    deals: Sequence[Deal]
    lane: int
    geometry: Geometry
    shuffle: bool
    start_read: StartRead
    ahead: int = 1
    _tickets: Iterator[int] = field(default_factory=itertools.count)

    def fills(self, place: Place) -> Iterator[Fill]:
        for cursor in place.cursors:
            deal, lane, first, size = cursor.window
            chunks = self._share(self.deals[deal], lane, first, first + size)
            for fill in self._window(cursor.window, deque(), chunks):
                if fill.number >= cursor.fill:
                    yield fill._replace(resume_at=cursor if fill.number == cursor.fill else None)
        first, end = place.opened, self.deals[-1].share(self.lane)
        chunks = self._share(self.deals[-1], self.lane, first, end)
        waiting: deque[_Chunk] = deque()
        while first < end:
            window = Window(len(self.deals) - 1, self.lane, first, 0)
            for fill in self._window(window, waiting, chunks):
                window = fill.window
                yield fill
                del fill
            first += window.size

    def _share(self, deal: Deal, lane: int, first: int, end: int) -> Iterator[_Chunk]:
        for start in range(first, end, 1024):
            for index in deal.chunks(lane, start, min(1024, end - start)):
                yield _Chunk(index, next(self._tickets))

    def _window(
        self, window: Window, waiting: deque[_Chunk], upcoming: Iterator[_Chunk]
    ) -> Iterator[Fill]:
        """A window of size 0 is new, and finds its size as it opens chunks."""
        # With no shuffle, a larger cache would only delay the first batch.
        budget = self.geometry.cache if self.shuffle else self.geometry.block
        unfinished: deque[_Chunk] = deque()
        pieces: list[Piece] = []
        used = 0

        def read_next(queue: deque[_Chunk]) -> None:
            nonlocal used
            for each in itertools.islice(queue, self.ahead):
                each.reading = each.reading or self._start(each)
            chunk = queue.popleft()
            assert chunk.reading is not None
            piece, chunk.reading = chunk.reading(), None
            pieces.append(piece)
            held = 0 if piece.last else piece.held
            used += int(piece.sizes.sum()) + held - chunk.held
            chunk.held = held
            if not piece.last:
                unfinished.append(chunk)

        while True:
            waiting.extend(itertools.islice(upcoming, self.ahead - len(waiting)))
            if not waiting or (not window.size and self._full(window, len(pieces), used, budget)):
                break
            read_next(waiting)
            if unfinished and not self.shuffle:
                break
        window = window._replace(size=len(pieces))
        if self.shuffle and waiting and window.size == 1 and used >= budget >= _REAL_CACHE:
            warn(
                "One chunk fills the shuffle cache, so samples of different chunks do not mix. "
                "Raise cache_samples or cache_bytes, or let the reader return an iterator."
            )

        for number in itertools.count():
            while unfinished and used < budget:
                read_next(unfinished)
            yield Fill(window, number, pieces, not unfinished)
            if not unfinished:
                return
            # However much the decoders hold, half of the budget stays for records.
            pieces, used = [], min(sum(chunk.held for chunk in unfinished), budget // 2)

    def _full(self, window: Window, chunks: int, used: int, budget: int) -> bool:
        if used >= budget or chunks >= _MOST_CHUNKS:
            return True
        left = self.deals[-1].share(self.lane) - window.first - chunks
        if left <= chunks:
            # Two equal windows mix better than a full one and a small last one.
            return used * (chunks + left) > budget * chunks
        # Whole rounds of the order mix best, so a window prefers to end with one.
        return chunks % STRATA == 0 and used * 4 >= self.geometry.cache

    def _start(self, chunk: _Chunk) -> Callable[[], Piece]:
        if chunk.index == NO_CHUNK:
            return Piece.empty
        return self.start_read(chunk.ticket, chunk.index)
