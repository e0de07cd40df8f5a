"""One stream's rows, built ahead of need."""

import threading
from collections import deque
from concurrent.futures import Future

from chunkdata.stream.blocks import Block, Fill
from chunkdata.stream.position import Mark, Route
from chunkdata.stream.stream import Streams
from chunkdata.stream.workers import Cancelled, Pool, forget_locals
from chunkdata.tasks.rows import Rows


class Feed:
    """Holds at most two fills, `depth` blocks being built, and the rows that it has offered.

    Nothing is read until rows are asked for. One thread asks; the pool's threads answer.
    """

    def __init__(
        self, streams: Streams, route: Route, rows_before: int, pool: Pool, source: int, depth: int
    ) -> None:
        self._stream, self._builder = streams.fills(route), streams.builder
        self._pool, self._source, self._depth = pool, source, depth
        self._rows_before, self._block_rows = rows_before, 0
        # Streams use up their blocks together, so they ask at different points to even the work.
        self._lead = 0.1 + 0.6 * ((route[-1].lane + source) * 0.618 % 1)
        self._asked: deque[Future[Block]] = deque()
        self._rows: deque[Rows] = deque()
        self._taken = 0  # of the first of those
        self.held = 0
        self.ended = False
        self.failure: Exception | None = None
        # Shared with the thread that reads:
        self._lock = threading.Lock()
        self._fills: deque[Fill] = deque()
        self._unstarted: deque[Future[Block]] = deque()
        self._reading = self._reads_ahead = False
        self._end: BaseException | None = None

    def ask(self, rows: int) -> None:
        """Start on the next blocks, if `rows` would leave only a part of the last one."""
        if self._depth > 1 or self.held <= rows + self._block_rows * self._lead:
            while len(self._asked) < self._depth and not (self.ended or self.failure):
                self._asked.append(Future())
                with self._lock:
                    self._unstarted.append(self._asked[-1])
                    self._start_work()

    def offer(self, needed: int, welcome: int) -> list[Mark]:
        """Wait until `needed` rows are held, and go on towards `welcome` with what is ready."""
        marks, wanted = [], max(needed, welcome)
        self.ask(wanted)
        while self._asked and self.held < wanted and (self.held < needed or self._asked[0].done()):
            try:
                block = self._pool.result(self._asked.popleft())
                mark, rows, *_ = self._builder.finish(block, self._rows_before)
            except Exception as error:  # raised on every rank, at the step that needs these rows
                # A user's tokenizer may raise StopIteration too.
                self.ended = error is self._end and isinstance(error, StopIteration)
                self.failure = None if self.ended else error
                self._asked.clear()
                break
            marks.append(mark)
            if len(rows):
                self._rows.append(rows)
            self._block_rows = len(rows)
            self.held, self._rows_before = self.held + len(rows), self._rows_before + len(rows)
            with self._lock:
                # Not before the first block is done, which the next fill would slow down. A stream
                # among many, whose fill is one block, saves memory by reading the next late.
                self._reads_ahead = self._depth > 1 or bool(self._fills)
                self._start_work()
            self.ask(wanted)
        return marks

    def take(self, count: int) -> list[Rows]:
        self.held -= count
        parts = []
        while count:
            rows, start = self._rows[0], self._taken
            self._taken = min(start + count, len(rows))
            parts.append(rows[start : self._taken])
            count -= self._taken - start
            if self._taken == len(rows):
                self._rows.popleft()
                self._taken = 0
        return parts

    def _start_work(self) -> None:
        """Give each block that is asked for its job, and read on if jobs run short."""
        while self._unstarted and self._fills:
            self._pool.build(self._source, self._fills[0].popleft(), self._unstarted.popleft())
            if not self._fills[0]:
                self._fills.popleft()
        runs_short = self._unstarted or (self._reads_ahead and len(self._fills) < 2)
        if self._end is not None:
            while self._unstarted:  # A failure waits its turn behind the blocks before it.
                self._unstarted.popleft().set_exception(self._end)
        elif runs_short and not self._reading:
            self._reading = True
            self._pool.fill(self._read_fill)

    def _read_fill(self) -> None:
        fill, end = None, None
        try:
            fill = next(self._stream)
        except BaseException as error:  # also a reader's sys.exit(), or nobody would hear of it
            forget_locals(end := error)
        with self._lock:
            self._reading, self._end = False, end
            if fill and not self._pool.is_stopped:
                self._fills.append(fill)
            del fill
            self._start_work()

    def close(self) -> None:
        """Let go of all memory now, since an error's traceback may still refer to this object."""
        with self._lock:
            self._stream, self._end = iter(()), Cancelled()
            for queue in (self._fills, self._unstarted, self._asked, self._rows):
                queue.clear()
