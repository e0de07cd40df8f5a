"""One rank's rows of one source, built ahead of need."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import chain

from chunkdata.loading.threads import Patience
from chunkdata.loading.workers import Workers
from chunkdata.readers.pieces import Piece
from chunkdata.shuffling.blocks import Jobs, Mark, finish_block
from chunkdata.shuffling.building import Built
from chunkdata.shuffling.recipe import Route
from chunkdata.tasks.rows import Rows


class Lane:
    """Holds at most two fills, `depth` blocks being built, and the rows that it has offered."""

    def __init__(
        self, route: Route, source: int, workers: Workers, patience: Patience, depth: int
    ) -> None:
        self._source, self._workers, self._patience, self._depth = source, workers, patience, depth

        self._in_place = in_place = workers.reads_in_place(source)

        def start_read(ticket: int, index: int) -> Callable[[], Piece]:
            if in_place:
                patience.check()
                return partial(workers.read_now, source, ticket, index, route.geometry.piece)
            future = workers.read(source, ticket, index, route.geometry.piece)
            return partial(patience.result, future)

        self._fills = route.jobs(start_read, workers.reads_ahead(source))
        self._next_fill: Future[Jobs | None] | None = None
        self._jobs: Jobs | None = iter(())  # None after the last fill
        self._building: deque[tuple[Mark, Future[Built]]] = deque()
        self._rows: deque[Rows] = deque()
        self._block_rows: int | None = None  # of the last block
        self.held = 0
        self.failure: Exception | None = None
        self._request_fill()

    @property
    def ended(self) -> bool:
        return self._jobs is None and not self._building

    def offer(self, needed: int, welcome: int) -> list[Mark]:
        """Wait until `needed` rows are held, and go on towards `welcome` with what is ready."""
        marks = []
        try:
            while self.held < max(needed, welcome) and not self.failure:
                must_wait = self.held < needed
                self._submit(wait=must_wait)
                if not self._building or not (must_wait or self._building[0][1].done()):
                    break
                mark, future = self._building[0]
                block = finish_block(mark, self._patience.result(future))
                self._building.popleft()
                marks.append(block.mark)
                if len(block.rows):
                    self._rows.append(block.rows)
                    self.held += len(block.rows)
                self._block_rows = len(block.rows)
            # One of many sources lasts long on a block, and saves memory by building the next late.
            if self._depth > 1 or 2 * self.held <= (self._block_rows or 0):
                self._submit(wait=False)
                # Not before the first block is done, which the next fill would slow down.
                if self._block_rows is not None:
                    self._request_fill()
        except Exception as error:  # raised on every rank, at the step that needs these rows
            self.failure = error
        return marks

    def take(self, count: int) -> list[Rows]:
        self.held -= count
        parts = []
        while count:
            rows = self._rows.popleft()
            if len(rows) > count:
                self._rows.appendleft(rows[count:])
                rows = rows[:count]
            parts.append(rows)
            count -= len(rows)
        return parts

    def _request_fill(self) -> None:
        if self._next_fill is None and self._jobs is not None:
            self._next_fill = self._workers.fillers.submit(self._read_fill)

    def _read_fill(self) -> Jobs | None:
        jobs = next(self._fills, None)
        # The first job brings the shuffle with it, which belongs in this thread.
        return None if jobs is None else chain([next(jobs)], jobs)

    def _submit(self, wait: bool) -> None:
        while self._jobs is not None and len(self._building) < self._depth:
            if pending := next(self._jobs, None):
                mark, job = pending
                self._building.append((mark, self._workers.build(self._source, job)))
                continue
            self._request_fill()
            fill = self._next_fill
            assert fill is not None
            # A failed fill waits its turn behind the blocks before it.
            ready = fill.done() and not fill.exception()
            if not (ready or (wait and not self._building)):
                return
            # Reads in other threads have the timeout each.
            self._jobs, self._next_fill = self._patience.result(fill, timed=self._in_place), None
