"""Building ahead of need: one pool of threads or processes, and a feed for each stream."""

import itertools
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from chunkdata.arrays import let_malloc_keep_blocks, release_idle
from chunkdata.errors import ChunkDataError
from chunkdata.processes import WorkerProcess, dumps
from chunkdata.readers.pieces import Needs, Piece
from chunkdata.stream.blocks import Block, Fill, Job
from chunkdata.stream.position import Mark, Route
from chunkdata.stream.source import Source
from chunkdata.stream.stream import Streams
from chunkdata.tasks.protocol import Rows

T = TypeVar("T")

THREAD_PREFIX = "chunkdata-"
_THREAD_SAFE_READS = 4


class Cancelled(BaseException):
    """The iteration was stopped. Not an Exception, so that nothing mistakes it for a fault."""


def forget_locals(error: BaseException | None) -> None:
    """A stored error keeps the frames that it passed through, and with them the cache."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


class Threads:
    """Unlike ThreadPoolExecutor's, these are daemons, so a stuck reader cannot block the exit."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size, self._started = THREAD_PREFIX + name, size, itertools.count()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle: list[None] = []
        self._closed = False

    def submit(self, function: Callable[[], T], future: "Future[T] | None" = None) -> "Future[T]":
        """It takes no lock, which a finalizer could find held."""
        if self._closed:
            raise Cancelled
        future = future or Future()
        self._jobs.put((future, function))
        try:
            self._idle.pop()
        except IndexError:
            if next(self._started) < self._size:
                thread = threading.Thread(None, self._work, self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            if not self._closed:
                forget_locals(_run(*job))
            del job
            self._idle.append(None)
        self._jobs.put(None)

    def close(self) -> None:
        """Start nothing more."""
        self._closed = True
        self._jobs.put(None)

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))


def _run(future: "Future[T]", function: Callable[[], T]) -> BaseException | None:
    try:
        future.set_result(function())
    except BaseException as error:  # whoever waits for the future raises it
        future.set_exception(error)
        return error
    return None


class _Resident:
    """What a worker process holds: the builders, the custom readers, and their open chunks."""

    def __init__(self) -> None:
        self._payload = b""
        self._open: dict[int, Iterator[Piece]] = {}

    def begin(self, payload: bytes) -> None:
        self._open.clear()
        if payload != self._payload:  # Loading a tokenizer again would cost a second an epoch.
            self._builders, self._readers = pickle.loads(payload)
            self._payload = payload

    def build(self, source: int, job: Job) -> Block:
        block: Block = self._builders[source].build(job)
        return block

    def read(self, source: int, ticket: int, index: int, size: int) -> Piece | None:
        pieces = self._open.pop(ticket, None) or self._readers[source].pieces(index, Needs(size))
        piece = next(pieces, None)
        if piece and not piece.last:
            self._open[ticket] = pieces
        return piece


def start_processes(count: int, start_method: str) -> list[WorkerProcess]:
    return [WorkerProcess(n, dumps({"": _Resident()}), start_method) for n in range(count)]


class Pool:
    """One epoch's threads. Its `processes` belong to the loader, and serve the next epoch too."""

    def __init__(
        self, sources: Sequence[Source], threads: int, processes: Sequence[WorkerProcess]
    ) -> None:
        self._sources, self._slots = sources, len(processes) or threads
        # Blocks to have under way. Building far ahead would only take the GIL from the trainer.
        self.ahead = 2 * len(processes) or 1
        let_malloc_keep_blocks()
        self._payload = self._pickled() if processes else b""
        # Each process, its lock, and whether it has this epoch's payload yet.
        self._processes = [(each, threading.Lock(), threading.Event()) for each in processes]
        self._free: SimpleQueue[int] = SimpleQueue()
        for number in range(len(processes)):
            self._free.put(number)
        self._tickets = itertools.count()
        reads = max(map(self._reads_ahead, range(len(sources))))
        self._fillers = Threads("fill", max(threads, reads))
        self._builders = Threads("build", self._slots)
        self._readers = Threads("read", reads)
        # One thread for a whole epoch, as an iterator over a database cursor demands.
        self._user_reader = Threads("user-read", 1)
        self._threads = self._fillers, self._builders, self._readers, self._user_reader
        self._stopped: Future[None] = Future()
        self.is_stopped = self.is_late = False
        self.last_progress = time.monotonic()

    def _pickled(self) -> bytes:
        builders = [replace(source.builder, exclusive=()) for source in self._sources]
        readers = [None if each.reader.weighs_bytes else each.reader for each in self._sources]
        try:
            return dumps((builders, readers))
        except Exception as error:  # pickling raises whatever the objects do
            raise ChunkDataError(
                f"With num_workers > 0 the reader, transform and task must pickle: {error}. "
                "Define them at the top level of a module, or use num_workers=0."
            ) from error

    def _reads_ahead(self, source: int) -> int:
        reader = self._sources[source].reader
        if reader.weighs_bytes:
            return reader.concurrency
        return 2 * len(self._processes) or (_THREAD_SAFE_READS if reader.thread_safe else 1)

    def serving(self, source: int, streams: Streams, sharers: int) -> Streams:
        """The same streams with their reads in this pool, of which this rank holds `sharers`."""
        reader, reads = streams.reader, self._reads_ahead(source)
        threads: Threads | None = self._readers if reads > 1 else self._user_reader
        if reader.weighs_bytes and reads == 1:
            threads = None  # For a local file, a hop to another thread costs more than the read.
        elif self._processes and not reader.weighs_bytes:
            streams = replace(streams, pieces_of=partial(self._read_in_process, source))
        start_read = partial(self._start_read, threads)
        return replace(streams, start_read=start_read, ahead=-(-reads // sharers))

    def _start_read(
        self, threads: Threads | None, read: Callable[[], Piece]
    ) -> Callable[[], Piece]:
        self.go_on()
        return partial(self.result, threads.submit(read)) if threads else read

    def _read_in_process(self, source: int, index: int, needs: Needs) -> Iterator[Piece]:
        ticket = next(self._tickets)  # A chunk stays with the process that has it open.
        number = ticket % len(self._processes)
        while piece := self._call(number, "read", source, ticket, index, needs.piece_bytes):
            yield piece

    def _call(self, number: int, *request: Any) -> Any:
        process, lock, has_begun = self._processes[number]
        with lock:
            self.go_on()
            if not has_begun.is_set():
                process.call("", "begin", self._payload)
                has_begun.set()
            return process.call("", *request)

    def pace(self, is_late: bool) -> None:
        """Told for each round whether the trainer has to wait for it."""
        self.is_late = is_late
        if is_late:
            self.ahead = min(2 * self.ahead, 2 * self._slots)

    def fill(self, function: Callable[[], None]) -> None:
        self._fillers.submit(function)

    def build(self, source: int, job: Callable[[], Job], into: "Future[Block]") -> None:
        self._builders.submit(partial(self._build, source, job), into)

    def _build(self, source: int, job: Callable[[], Job]) -> Block:
        builder = self._sources[source].builder
        if not self._processes or not (builder.task or builder.transform):
            return builder.build(job(), self.go_on)
        number = self._free.get()
        try:
            block: Block = self._call(number, "build", source, job())
            return block
        finally:
            self._free.put(number)

    def go_on(self) -> None:
        """Called between pieces of work: a sign of life, and the place to stop."""
        self.last_progress = time.monotonic()
        if self.is_stopped:
            raise Cancelled

    def result(self, future: "Future[T]") -> T:
        if not future.done():
            either: list[Future[Any]] = [future, self._stopped]
            futures.wait(either, return_when=futures.FIRST_COMPLETED)
        self.go_on()
        return future.result()

    def stop(self) -> None:
        self.is_stopped = True
        with suppress(futures.InvalidStateError):
            self._stopped.set_result(None)
        for threads in self._threads:
            threads.close()

    def join(self, deadline: float) -> bool:
        """Returns whether the processes are idle."""
        for threads in self._threads:
            threads.join(deadline)
        release_idle()
        return not any(lock.locked() for _, lock, _ in self._processes)


# One stream's rows, built ahead of need.


class Feed:
    """Holds at most two fills, its share of the pool's blocks, and the rows that it has offered.

    Nothing is read until rows are asked for. One thread asks; the pool's threads answer.
    """

    def __init__(
        self, streams: Streams, route: Route, rows_before: int, pool: Pool, source: int, feeds: int
    ) -> None:
        self._stream, self._builder = streams.fills(route), streams.builder
        self._pool, self._source, self._feeds = pool, source, feeds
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

    @property
    def _depth(self) -> int:
        return -(-self._pool.ahead // self._feeds)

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
