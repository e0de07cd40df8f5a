"""A stream: its chunks, through windows and fills, to blocks of rows. Read `fills` first."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from chunkdata.errors import warn
from chunkdata.readers.base import PieceReader
from chunkdata.stream.blocks import Job
from chunkdata.stream.builder import Block, Builder, PiecesOf
from chunkdata.stream.excluding import Excluded
from chunkdata.stream.finishing import changed, finished
from chunkdata.stream.geometry import Geometry
from chunkdata.stream.mended import SAME_RECORDS, counted_fill, is_mended, window_again
from chunkdata.stream.order import NO_CHUNK, Deal
from chunkdata.stream.position import LENIENT, MENDED, Position, Route
from chunkdata.stream.window import Chunk, StartRead, Window, read_in_place

_CHUNKS_AT_ONCE = 1024
# Whoever sets a smaller cache than this does not expect it to mix.
_REAL_CACHE = 2000


@dataclass(frozen=True)
class Reading:
    """A pass over a reader, shared by its streams. No block depends on `start_read` or `ahead`."""

    reader: PieceReader
    builder: Builder
    deals: Sequence[Deal]
    geometry: Geometry
    key: int
    whole_cache: int  # of all its streams together
    by_hands: bool  # whether they take turns by whole hands, which a window then keeps within
    watch: Callable[[Block], None]  # raises if a block shows that the source must be refused
    excluded: Excluded | None = None
    start_read: StartRead = read_in_place
    ahead: int = 1  # reads under way
    pieces_of: PiecesOf | None = None

    def fills(self, route: Route) -> Iterator[deque[Job]]:
        """One stream from a position on: for each fill, read when asked for, its blocks' jobs."""
        for at in route:
            deal, piece = self.deals[at.deal], at.piece or self.geometry.piece
            end = at.first + at.size if at.size else deal.share(at.seat)
            upcoming, waiting = self.chunks(at, end, piece), deque[Chunk]()
            while at.first < end:
                window = Window(
                    self.geometry, self.builder.shuffle, self.key, self.start_read, self.ahead
                )
                if not at.ranges:
                    stop = at.first - at.first % deal.hand + deal.hand
                    stop = min(stop, end) if self.by_hands and not at.size else end
                    window.open(at, piece, waiting, upcoming, stop - at.first)
                    self._warn_if_crowded(window, end)
                elif not window.reopen(at, list(upcoming)):
                    yield from self.fills((self._start_over(at),))
                    break
                counted = counted_fill if at.check == MENDED else lambda jobs: jobs
                first = [counted(self._jobs(window))]  # a list, to let go of them once yielded
                if self._may_be_renumbered(at, first[0]):
                    first.clear()
                    yield from self.fills((window_again(at),))
                    break
                yield first.pop()
                while window.next_fill():
                    yield counted(self._jobs(window))
                at = Position(at.deal, at.seat, at.first + window.at.size)

    def _jobs(self, window: Window) -> deque[Job]:
        return deque(map(self.excluded.marked, window.jobs())) if self.excluded else window.jobs()

    def blocks(self, route: Route, rows_before: int = 0) -> Generator[Block, None, None]:
        """The stream built block by block, with no prefetch: only remote reads overlap."""
        ahead = self.reader.concurrency
        pool = ThreadPoolExecutor(ahead, "chunkdata-read")
        start_read = (lambda read: pool.submit(read).result) if ahead > 1 else self.start_read
        try:
            for jobs in replace(self, start_read=start_read, ahead=ahead).fills(route):
                while jobs:
                    block = self.finish(self.builder.build(jobs[0]), rows_before)
                    jobs.extendleft(reversed(jobs.popleft().after(block.mark.position)))
                    rows_before += len(block.rows)
                    yield block
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def finish(self, block: Block, rows_before: int) -> Block:
        self.watch(block)
        return finished(self.builder, block, rows_before)

    def chunks(self, at: Position, end: int, piece: int) -> Iterator[Chunk]:
        """Those of a seat from a position up to number `end`. Nothing is read yet."""
        deal, needs = self.deals[at.deal], self.reader.in_pieces_of(piece, self.builder.needs())
        starts = range(at.first, end, _CHUNKS_AT_ONCE)
        runs = (deal.chunks(at.seat, n, min(_CHUNKS_AT_ONCE, end - n)) for n in starts)
        for index in itertools.chain.from_iterable(runs):
            exists = index != NO_CHUNK and not self.reader.lacks(index)
            pieces = self.builder.pieces(self.reader, needs, index, self.pieces_of)
            yield Chunk(pieces if exists else None)

    def _may_be_renumbered(self, at: Position, jobs: deque[Job]) -> bool:
        """Whether a mended rule has changed the open block, and perhaps which records were seen."""
        if not at.check.startswith(MENDED) or at.start == at.stop:
            return False
        chunks = self.deals[at.deal].chunks(at.seat, at.first, at.size)
        there = (n for n in chunks if n != NO_CHUNK and not self.reader.lacks(n))
        if not at.earlier and SAME_RECORDS.issuperset(map(self.reader.format_of, there)):
            return False
        return is_mended(self.builder, at, self.builder.build(jobs[0]).check)

    def _start_over(self, at: Position) -> Position:
        """For a window that is not what it was when the position was saved."""
        if at.check.startswith(MENDED) and not self.reader.is_custom:
            return window_again(at)
        if not at.check.startswith(LENIENT):
            raise changed(at, "other records")
        warn("A window that was open in the state has changed. It starts over, so samples repeat.")
        return Position(*at.window)

    def _warn_if_crowded(self, window: Window, end: int) -> None:
        is_alone = window.at.size == 1 and window.at.first + 1 < end
        if self.builder.shuffle and is_alone and window.peak >= self.whole_cache >= _REAL_CACHE:
            warn(
                "One chunk fills the shuffle cache, so samples of different chunks do not mix. "
                "Raise cache_samples or cache_bytes, or let the reader return an iterator."
            )
