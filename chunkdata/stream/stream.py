"""A stream: its chunks, through windows and fills, to blocks of rows. Read `fills` first.

A window opens a stream's next chunks until the cache is full. Short chunks fit in one fill. Long
ones take turns, a piece each, and pass through the cache together. Each fill is shuffled and cut
into blocks:

    chunks    A: a1 a2 a3 a4    B: b1    C: c1 c2
    fills     [a1 b1 c1 a2] [c2 a3 a4]
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from chunkdata.errors import warn
from chunkdata.hashing import derive
from chunkdata.readers.base import PieceReader
from chunkdata.readers.pieces import Piece
from chunkdata.stream.blocks import Block, Builder, Fill, PiecesOf, changed, cut_blocks
from chunkdata.stream.order import NO_CHUNK, STRATA, Deal
from chunkdata.stream.position import (
    LENIENT,
    UNFINISHED,
    Geometry,
    Position,
    Route,
    decode_layout,
    encode_layout,
)

_MOST_CHUNKS = 4096
# Whoever sets a smaller cache than this does not expect it to mix.
_REAL_CACHE = 2000

# Starts a read, here or in another thread. The result waits for its piece.
StartRead = Callable[[Callable[[], Piece]], Callable[[], Piece]]


@dataclass
class _Chunk:
    pieces: Iterator[Piece] | None  # None where there is no chunk, or no longer one
    slot: int = 0  # its number in the window
    read: int = 0  # pieces so far
    records: int = 0
    held: int = 0
    reading: Callable[[], Piece] | None = None

    def next_piece(self) -> Piece:
        return next(self.pieces or iter(()), None) or Piece.empty()


@dataclass(frozen=True)
class Streams:
    """The streams that share one pass over a reader. None depends on `start_read` or `ahead`."""

    reader: PieceReader
    builder: Builder
    deals: Sequence[Deal]
    geometries: Sequence[Geometry]  # of each deal
    key: int
    start_read: StartRead = lambda read: read
    ahead: int = 1  # reads under way
    pieces_of: PiecesOf | None = None

    def fills(self, route: Route) -> Iterator[Fill]:
        """One stream from a position on: for each fill, read when asked for, its blocks' jobs."""
        for at in route:
            end = at.first + at.size if at.size else self.deals[at.deal].share(at.lane)
            upcoming, waiting = self._chunks(at, end), deque[_Chunk]()
            while at.first < end:
                window = _Window(self, at)
                if at.layout:
                    is_same = window.reopen(list(upcoming))
                else:
                    is_same = window.open(waiting, upcoming, end)
                fill = window.blocks() if is_same else None
                if fill is None:
                    yield from self.fills((_start_over(at),))
                    break
                while fill is not None:
                    yield fill
                    del fill  # before the next is read
                    fill = window.blocks() if window.next_fill() else None
                at = Position(at.deal, at.lane, at.first + window.at.size)

    def blocks(self, route: Route, rows_before: int = 0) -> Iterator[Block]:
        """The stream built block by block, with no prefetch: only remote reads overlap."""
        ahead = self.reader.concurrency
        pool = ThreadPoolExecutor(ahead, "chunkdata-read")
        start_read = (lambda read: pool.submit(read).result) if ahead > 1 else self.start_read
        streams = replace(self, start_read=start_read, ahead=ahead)
        try:
            for job in itertools.chain.from_iterable(streams.fills(route)):
                block = self.builder.finish(self.builder.build(job()), rows_before)
                rows_before += len(block.rows)
                yield block
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _chunks(self, at: Position, end: int) -> Iterator[_Chunk]:
        size = self.geometries[at.deal].piece
        for start in range(at.first, end, 1024):
            for index in self.deals[at.deal].chunks(at.lane, start, min(1024, end - start)):
                exists = index != NO_CHUNK and not self.reader.lacks(index)
                pieces = self.builder.pieces(self.reader, size, index, self.pieces_of)
                yield _Chunk(pieces if exists else None)


def _start_over(at: Position) -> Position:
    """For a window that is not what it was when the position was saved."""
    if not at.check.startswith(LENIENT):
        raise changed(at, "other records")
    warn("A window that was open in the state has changed. It starts over, so samples repeat.")
    return Position(*at.window)


class _Window:
    """The chunks that are open together, and the pieces of their current fill."""

    def __init__(self, streams: Streams, at: Position) -> None:
        self.at, self._key, geometry = at, streams.key, streams.geometries[at.deal]
        self._start_read, self._ahead = streams.start_read, streams.ahead
        self._shuffle, self._geometry = streams.builder.shuffle, geometry
        # With no shuffle, a larger cache would only delay the first batch.
        self._budget = geometry.cache if self._shuffle else geometry.block
        self._unfinished: deque[_Chunk] = deque()
        self._pieces: list[Piece | int] = []  # for a piece of a removed file, its count
        self._layout: list[Sequence[int]] = []
        self._used = 0

    def open(self, waiting: deque[_Chunk], more: Iterator[_Chunk], end: int) -> bool:
        """Read up to the fill of the position, if there is one. A new window finds its size."""
        at, size = self.at, 0
        while True:
            waiting.extend(itertools.islice(more, self._ahead - len(waiting)))
            if not waiting or (not at.size and self._is_full(size, end - at.first - size)):
                break
            waiting[0].slot, size = size, size + 1
            self._add_piece(waiting)
            if self._unfinished and not self._shuffle and not at.size:
                break
        crowded = waiting and size == 1 and self._used >= self._budget >= _REAL_CACHE
        if crowded and self._shuffle and not self._geometry.small:
            warn(
                "One chunk fills the shuffle cache, so samples of different chunks do not mix. "
                "Raise cache_samples or cache_bytes, or let the reader return an iterator."
            )
        if self._geometry.small:
            self._used -= sum(chunk.held for chunk in self._unfinished)
        self._fill_up()
        is_there = all(self.next_fill() for _ in range(at.fill))
        self.at = at._replace(size=size)
        return is_there

    def _is_full(self, chunks: int, left: int) -> bool:
        used, budget = self._used, self._budget
        if chunks >= _MOST_CHUNKS:
            return True
        if self._geometry.small:
            # A small last window would pad as much as a full one, so this one takes its chunks.
            return used >= budget and left >= chunks
        if used >= budget:
            return True
        if left <= chunks:
            # Two equal windows mix better than a full one and a small last one.
            return used * (chunks + left) > budget * chunks
        # Whole rounds of the order mix best, so a window prefers to end with one.
        return chunks % STRATA == 0 and used * 4 >= self._geometry.cache

    def next_fill(self) -> bool:
        """False if the window has no more."""
        if not self._unfinished:
            return False
        # However much the decoders hold, half of the budget stays for records.
        held = min(sum(chunk.held for chunk in self._unfinished), self._budget // 2)
        self._pieces, self._layout, self._used = [], [], 0 if self._geometry.small else held
        self._fill_up()
        self.at = Position(*self.at.window, self.at.fill + 1)
        return True

    def _fill_up(self) -> None:
        while self._unfinished and self._used < self._budget:
            self._add_piece(self._unfinished, self._geometry.small)

    def _add_piece(self, queue: deque[_Chunk], records_only: bool = False) -> None:
        chunk = queue[0]
        held, place = chunk.held, (chunk.slot, chunk.read, chunk.records)
        piece = self._read(queue)
        self._pieces.append(piece)
        self._layout.append((*place, len(piece.records)))
        self._used += int(piece.sizes.sum()) + (0 if records_only else chunk.held - held)
        if not piece.last:
            self._unfinished.append(chunk)

    def _read(self, queue: deque[_Chunk]) -> Piece:
        """The next piece of the first chunk, which leaves the queue."""
        for each in itertools.islice(queue, self._ahead):
            each.reading = each.reading or self._start_read(partial(_Chunk.next_piece, each))
        chunk = queue.popleft()
        assert chunk.reading is not None
        piece, chunk.reading = chunk.reading(), None
        chunk.read, chunk.records = chunk.read + 1, chunk.records + len(piece.records)
        chunk.held = 0 if piece.last else piece.held
        return piece

    def reopen(self, chunks: list[_Chunk]) -> bool:
        """Read a saved position's fill, and no chunk that ended before it. False on a change."""
        rows = decode_layout(self.at.layout).tolist()
        wanted = {(slot, piece): rest for slot, piece, *rest in rows}
        ends = {slot: piece + (count != UNFINISHED) for slot, piece, _, count in rows}
        going_on = [slot for slot, _, _, count in rows if count == UNFINISHED]
        for slot, chunk in enumerate(chunks):
            chunk.slot = slot
        queue, found = deque(chunks[slot] for slot in ends if chunks[slot].pieces), {}
        while queue:
            chunk = queue[0]
            place, first = (chunk.slot, chunk.read), chunk.records
            piece = self._read(queue)
            if place in wanted:
                found[place] = piece
                if wanted[place] != [first, len(piece.records)]:
                    return False
            is_there = chunk.read == ends[chunk.slot]
            if piece.last != (is_there and chunk.slot not in going_on):
                return False
            if not is_there:
                queue.append(chunk)
        self._unfinished.extend(chunks[slot] for slot in going_on if chunks[slot].pieces)
        self._pieces = [
            found.get((slot, piece), count) for slot, piece, _, count in rows if count != UNFINISHED
        ]
        return all(wanted[each.slot, each.read][0] == each.records for each in self._unfinished)

    def blocks(self) -> Fill | None:
        """The jobs of the fill, which the window lets go of. None if the open block is gone."""
        at, pieces, self._pieces = self.at, self._pieces, []
        going_on = [(each.slot, each.read, each.records, UNFINISHED) for each in self._unfinished]
        layout = at.layout or encode_layout([*self._layout, *going_on])
        key = derive(self._key, *at.window, at.fill)
        return cut_blocks(at, layout, pieces, not going_on, self._geometry, self._shuffle, key)
