"""A window: the chunks that a stream has open together, and their way through its cache.

It opens the stream's next chunks until the cache is full. Short chunks fit in one fill. Long ones
take turns, a piece each, and pass through the cache together:

    chunks    A: a1 a2 a3 a4    B: b1    C: c1 c2
    fills     [a1 b1 c1 a2] [c2 a3 a4]
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from chunkdata.giving_way import small_calls
from chunkdata.randomness import derive
from chunkdata.readers.pieces import Piece
from chunkdata.stream.blocks import Job, cut_blocks
from chunkdata.stream.geometry import Geometry
from chunkdata.stream.position import UNFINISHED, Position, decode_ranges, encode_ranges

_MOST_CHUNKS = 4096

# Starts a read, here or in another thread. The result waits for its piece.
StartRead = Callable[[Callable[[], Piece]], Callable[[], Piece]]


def read_in_place(read: Callable[[], Piece]) -> Callable[[], Piece]:
    return read


@dataclass
class Chunk:
    pieces: Iterator[Piece] | None  # None where there is no chunk, or no longer one
    slot: int = 0  # its number in the window
    records: int = 0  # so far
    held: int = 0
    reading: Callable[[], Piece] | None = None

    def next_piece(self) -> Piece:
        return next(self.pieces or iter(()), None) or Piece.empty()

    def put_back(self, piece: Piece) -> None:
        self.reading, self.records = lambda: piece, self.records - len(piece.records)


class Window:
    at: Position  # of its current fill

    def __init__(
        self, geometry: Geometry, shuffle: bool, key: int, start_read: StartRead, ahead: int
    ) -> None:
        self._geometry, self._shuffle, self._key = geometry, shuffle, key
        self._start_read, self._ahead = start_read, ahead
        # With no shuffle, a larger cache would only delay the first batch.
        self._budget = geometry.cache if shuffle else geometry.block
        self._unfinished: deque[Chunk] = deque()
        self._pieces: list[Piece | int] = []  # for records of a removed file, their count
        self._ranges: list[Sequence[int]] = []
        self._used = self._held = 0  # by records, and by the decoders of open chunks
        self.peak = 0  # of both, as it was opened

    def open(
        self, at: Position, piece: int, waiting: deque[Chunk], more: Iterator[Chunk], most: int
    ) -> None:
        """Read the first fill. A new window finds its size, of up to `most` chunks."""
        size = 0
        while size < most and (at.size or not size or not self._is_full(size, most - size)):
            waiting.extend(itertools.islice(more, self._ahead - len(waiting)))
            waiting[0].slot, size = size, size + 1
            self._add_piece(waiting)
        self.peak = self._used + self._held
        self._fill_up()
        self.at = Position(at.deal, at.seat, at.first, size, piece)

    def _is_full(self, chunks: int, left: int) -> bool:
        if chunks >= _MOST_CHUNKS or (self._unfinished and not self._shuffle):
            return True
        used = self._used + self._held
        rest = used * left // chunks
        # A small last window would pad as much as a full one, so this one takes its chunks.
        if rest < self._geometry.block:
            return False
        # Two equal windows mix better than a full one and a smaller one.
        return used >= self._budget or (used >= rest and used + rest > self._budget)

    def next_fill(self) -> bool:
        """False if the window has no more."""
        if not self._unfinished:
            return False
        self._pieces, self._ranges, self._used = [], [], 0
        self._fill_up()
        self.at = Position(*self.at.window, self.at.piece, self.at.fill + 1)
        return True

    def _fill_up(self) -> None:
        # However much the decoders hold, there is room for a block, and for half of the budget.
        least = max(self._geometry.block, self._budget // 2)
        while self._unfinished and self._used < max(least, self._budget - self._held):
            self._add_piece(self._unfinished)

    def _add_piece(self, queue: deque[Chunk]) -> None:
        chunk = queue[0]
        first, piece = chunk.records, self._read(queue)
        self._pieces.append(piece)
        self._ranges.append((chunk.slot, first, len(piece.records)))
        self._used += int(piece.sizes.sum())
        if not piece.last:
            self._unfinished.append(chunk)

    def _read(self, queue: deque[Chunk]) -> Piece:
        """The next piece of the first chunk, which leaves the queue. Only its last may be empty."""
        for each in itertools.islice(queue, self._ahead):
            each.reading = each.reading or self._start_read(each.next_piece)
        chunk = queue.popleft()
        assert chunk.reading is not None
        piece, chunk.reading = chunk.reading(), None
        # Or a position, which counts records, could not say how far the chunk has been read.
        while not len(piece.records) and not piece.last:
            empty, piece = piece, self._start_read(chunk.next_piece)()
            piece.extent += empty.extent
            piece.tally.add(empty.tally)
        held = 0 if piece.last else piece.held
        self._held += held - chunk.held
        chunk.records, chunk.held = chunk.records + len(piece.records), held
        return piece

    def reopen(self, at: Position, chunks: list[Chunk]) -> bool:
        """Read a saved position's fill, and no chunk that ended before it. False on a change."""
        self.at, rows = at, decode_ranges(at.ranges).tolist()
        wanted: dict[int, deque[int]] = {}
        for number, (slot, _, _) in enumerate(rows):
            chunks[slot].slot = slot
            wanted.setdefault(slot, deque()).append(number)
        found: list[list[Piece | int]] = [[max(0, count)] for _, _, count in rows]
        queue = deque(chunks[slot] for slot in wanted if chunks[slot].pieces)
        for number in (number for chunk in queue for number in wanted[chunk.slot]):
            found[number] = []
        while queue:
            chunk, numbers = queue[0], wanted[queue[0].slot]
            _, first, count = rows[numbers[0]] if numbers else (0, chunk.records, 0)
            if count == UNFINISHED and chunk.records == first:
                queue.popleft()
                continue
            begun, end = chunk.records, first + max(0, count)
            piece = self._read(queue)
            if (stop := first if begun < first else end) < chunk.records:
                if not numbers:
                    return False  # It used to end here.
                piece, rest = piece.split(stop - begun)
                chunk.put_back(rest)
            if numbers and count != UNFINISHED and begun >= first:
                found[numbers[0]].append(piece)
                if chunk.records == end:
                    numbers.popleft()
            if not piece.last:
                queue.append(chunk)
            elif any(rows[n][1] + max(0, rows[n][2]) > chunk.records for n in numbers):
                return False
        going_on = (chunks[slot] for slot, _, count in rows if count == UNFINISHED)
        self._unfinished.extend(chunk for chunk in going_on if chunk.pieces)
        self._pieces = [part for parts in found for part in parts]
        return True

    def jobs(self) -> deque[Job]:
        """Those of the fill, which the window lets go of."""
        at, pieces, self._pieces = self.at, self._pieces, []
        if not at.ranges:
            going_on = [(each.slot, each.records, UNFINISHED) for each in self._unfinished]
            ranges = encode_ranges([*self._ranges, *going_on])
            at = Position(*at.window, at.piece, at.fill, ranges)
        key = derive(self._key, *at.window, at.fill)
        with small_calls:
            is_last = not self._unfinished
            return cut_blocks(at, pieces, is_last, self._geometry, self._shuffle, key, self._key)
