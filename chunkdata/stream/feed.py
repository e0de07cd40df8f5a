"""One stream's rows, read and built ahead of need."""

import math
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from chunkdata.stream.blocks import Job
from chunkdata.stream.pool import Built, Pool
from chunkdata.stream.position import Mark, Route
from chunkdata.stream.reading import Reading
from chunkdata.stream.threads import Cancelled, forget_locals
from chunkdata.tasks.rows import Rows


class Demand(NamedTuple):
    """On one stream, in rows from the first that it holds."""

    needed: int  # for any step to be planned
    soon: int  # for the whole round
    later: int  # for the round after it too
    row_bytes: int  # as those two were reckoned


class Feed:
    """Holds at most two fills, the blocks that are in demand, and the rows that it has offered.

    It keeps a block until the trainer is past it, so that a run that is steered can go back to
    the trainer's step at no cost.

    Nothing is read until rows are asked for. One thread asks; the pool's threads answer.
    """

    def __init__(
        self, reading: Reading, route: Route, rows_before: int, pool: Pool, source: int
    ) -> None:
        self._fills, self._finish = reading.fills(route), reading.finish
        self._pool, self._source = pool, source
        self._rows_before, self._block_rows, self._row_bytes = rows_before, 0, 0
        # Streams use up their blocks and fills together. To even out the work, each goes on to
        # the next when another part of the current one is left.
        self._lead = 0.7 - 0.6 * ((route[-1].seat + source) * 0.618 % 1)
        self._asked: deque[Future[Built] | Job] = deque()  # the next blocks, begun or not
        self._rows: deque[Rows] = deque()
        self._taken = 0  # of the first of those
        self._kept: deque[tuple[int, Mark, Rows]] = deque()  # each with the rows before it
        self._unoffered: list[Mark] = []
        self.held = 0
        self.ended = False
        self.failure: Exception | None = None
        # Shared with the thread that reads:
        self._lock = threading.Lock()
        self._jobs: deque[Job] = deque()
        self._jobless: deque[Future[Built]] = deque()
        self._few_jobs = 0  # With fewer left, the next fill is read.
        self._is_reading = False
        self._end: BaseException | None = None

    def ask(self, demand: Demand) -> None:
        """Start on the blocks that hold those rows."""
        lacking = self._bounded(demand, demand.later) - self.held
        blocks = lacking / self._block_rows + self._lead if self._block_rows else lacking > 0
        if self.ended or self.failure or blocks <= 0:
            return
        for place in range(min(math.ceil(blocks), 2 * self._pool.slots)):
            if place == len(self._asked):
                self._asked.append(future := Future[Built]())
                with self._lock:
                    self._jobless.append(future)
                    self._start_work()
            elif isinstance(job := self._asked[place], Job):
                self._asked[place] = future = Future[Built]()
                self._pool.build(self._source, job, future)

    def _bounded(self, demand: Demand, rows: int) -> int:
        """Fewer, if this stream's rows have turned out heavier than was reckoned."""
        rows = rows * demand.row_bytes // max(demand.row_bytes, self._row_bytes)
        return max(demand.needed, rows)

    def offer(self, demand: Demand, deadline: float) -> list[Mark]:
        """Wait for the rows that are needed, and until `deadline` for those that are due soon."""
        marks, self._unoffered = self._unoffered, []
        while self._asked and self.held < self._bounded(demand, demand.soon):
            future, is_needed = self._asked[0], self.held < demand.needed
            assert isinstance(future, Future)
            if not self._pool.wait(future, None if is_needed else deadline - time.monotonic()):
                break
            self._asked.popleft()
            try:
                block, rest = future.result()
                mark, rows, *_ = self._finish(block, self._rows_before)
            except Exception as error:  # raised on every rank, at the step that needs these rows
                # A user's tokenizer may raise StopIteration too.
                self.ended = error is self._end and isinstance(error, StopIteration)
                self.failure = None if self.ended else error
                self._asked.clear()
                break
            marks.append(mark)
            self._kept.append((self._rows_before, mark, rows))
            self._asked.extendleft(reversed(rest))
            if len(rows):
                self._rows.append(rows)
                self._block_rows, self._row_bytes = mark.end, mark.row_bytes
            self.held, self._rows_before = self.held + len(rows), self._rows_before + len(rows)
            self.ask(demand)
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

    def forget(self, given: int) -> None:
        """The blocks that the stream's first so many rows have used up."""
        kept = self._kept
        while kept and kept[0][0] < given and kept[0][0] + len(kept[0][2]) <= given:
            kept.popleft()

    def rewind(self, given: int) -> None:
        """Hold all rows after the stream's first so many, and offer them again."""
        self.forget(given)
        if self._kept and (used := given - self._kept[0][0]):
            _, mark, rows = self._kept[0]
            self._kept[0] = given, mark.after(used), rows[used:]
        self._unoffered = [mark for _, mark, _ in self._kept]
        self._rows = deque(rows for *_, rows in self._kept if len(rows))
        self._taken, self.held = 0, self._rows_before - given

    def _start_work(self) -> None:
        """Give each block that is asked for its job, and read on if jobs run short."""
        while self._jobless and self._jobs:
            self._pool.build(self._source, self._jobs.popleft(), self._jobless.popleft())
        if self._end is not None:
            while self._jobless:  # A failure waits its turn behind the blocks before it.
                self._jobless.popleft().set_exception(self._end)
        elif (self._jobless or len(self._jobs) < self._few_jobs) and not self._is_reading:
            self._is_reading = True
            self._pool.fill(self._source, self._read_fill)

    def _read_fill(self, may_build: bool) -> None:
        jobs, end, first = deque[Job](), None, None
        try:
            jobs = next(self._fills)
        except BaseException as error:  # also a reader's sys.exit(), or nobody would hear of it
            forget_locals(end := error)
        with self._lock:
            if isinstance(self._end, Cancelled):
                return
            self._is_reading, self._end = False, end
            # A fill of a block or two is not read before it is asked for, which saves memory.
            self._few_jobs = int(len(jobs) * self._lead)
            self._jobs += jobs
            del jobs
            if may_build and self._jobless and self._jobs:
                first = self._jobs.popleft(), self._jobless.popleft()
            self._start_work()
        if first:
            self._pool.build(self._source, *first, here=True)

    def close(self) -> None:
        """Let go of all memory now, since an error's traceback may still refer to this object."""
        with self._lock:
            self._fills, self._end = iter(()), Cancelled()
            for queue in (self._jobs, self._jobless, self._asked, self._rows, self._kept):
                queue.clear()
