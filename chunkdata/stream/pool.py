"""The threads and worker processes that read and build for all streams of a rank."""

import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from chunkdata.errors import ChunkDataError
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Piece
from chunkdata.stream.blocks import Job
from chunkdata.stream.builder import Block, PiecesOf
from chunkdata.stream.geometry import Profile, Sizing
from chunkdata.stream.reading import Reading
from chunkdata.stream.source import Source
from chunkdata.stream.threads import Cancelled, Threads, forget_locals, settle
from chunkdata.stream.window import StartRead
from chunkdata.workers import WorkerProcess, dumps

T = TypeVar("T")

_THREAD_SAFE_READS = 4

# A block, and the jobs that are left of its own if it ended early.
Built = tuple[Block, list[Job]]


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

    def read(self, source: int, ticket: int, index: int, samples: int) -> Piece | None:
        needs = Needs(piece_samples=samples)
        pieces = self._open.pop(ticket, None) or self._readers[source].pieces(index, needs)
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
        self._sources, self.slots = sources, len(processes) or threads
        _let_malloc_keep_blocks()
        self._payload = self._pickled() if processes else b""
        # Each process, its lock, and whether it has this epoch's payload yet.
        self._processes = [(each, threading.Lock(), threading.Event()) for each in processes]
        self._free: SimpleQueue[int] = SimpleQueue()
        for number in range(len(processes)):
            self._free.put(number)
        self._tickets = itertools.count()
        reads = max(map(self._reads_ahead, range(len(sources))))
        self._fillers = Threads("fill", max(threads, reads))
        self._builders = Threads("build", self.slots)
        self._readers = Threads("read", reads)
        # One thread for a whole epoch, as an iterator over a database cursor demands.
        self._user_reader = Threads("user-read", 1)
        self.threads, self._pixels = threads, Threads("pixels", threads)
        self._threads = (
            self._fillers,
            self._builders,
            self._readers,
            self._user_reader,
            self._pixels,
        )
        self._stopped: Future[None] = Future()
        self.is_stopped = False
        self.last_progress = time.monotonic()

    def _pickled(self) -> bytes:
        builders = [replace(source.builder, exclusive=()) for source in self._sources]
        readers = [each.reader if each.reader.is_custom else None for each in self._sources]
        try:
            return dumps((builders, readers))
        except Exception as error:  # pickling raises whatever the objects do
            raise ChunkDataError(
                f"With num_workers > 0 the reader, transform and task must pickle: {error}. "
                "Define them at the top level of a module, or use num_workers=0."
            ) from error

    def _reads_ahead(self, source: int) -> int:
        reader = self._sources[source].reader
        if not reader.is_custom:
            return reader.concurrency
        return 2 * len(self._processes) or (_THREAD_SAFE_READS if reader.thread_safe else 1)

    def _reads_in_place(self, source: int) -> bool:
        """For a local file, a hop to another thread costs more than the read."""
        return not self._sources[source].reader.is_custom and self._reads_ahead(source) == 1

    def _reads(self, source: int) -> tuple[StartRead, PiecesOf | None]:
        threads = self._readers if self._reads_ahead(source) > 1 else self._user_reader
        start_read = partial(self._start_read, None if self._reads_in_place(source) else threads)
        if self._processes and self._sources[source].reader.is_custom:
            return start_read, partial(self._read_in_process, source)
        return start_read, None

    def profile(self, source: int, sizing: Sizing) -> Profile:
        """A user's reader is probed where it will be read, since it may keep a handle."""
        return self._sources[source].profile(sizing, *self._reads(source))

    def serving(self, source: int, reading: Reading, sharers: int) -> Reading:
        """The same, with its reads in this pool. This rank holds `sharers` of its streams."""
        start_read, pieces_of = self._reads(source)
        ahead = -(-self._reads_ahead(source) // sharers)
        return replace(reading, start_read=start_read, ahead=ahead, pieces_of=pieces_of)

    def _start_read(
        self, threads: Threads | None, read: Callable[[], Piece]
    ) -> Callable[[], Piece]:
        self.go_on()
        return partial(self.result, threads.submit(read)) if threads else read

    def _read_in_process(self, source: int, index: int, needs: Needs) -> Iterator[Piece]:
        ticket = next(self._tickets)  # A chunk stays with the process that has it open.
        number = ticket % len(self._processes)
        while piece := self._call(number, "read", source, ticket, index, needs.piece_samples):
            yield piece

    def _call(self, number: int, *request: Any) -> Any:
        process, lock, has_begun = self._processes[number]
        with lock:
            self.go_on()
            if not has_begun.is_set():
                process.call("", "begin", self._payload)
                has_begun.set()
            return process.call("", *request)

    def fill(self, source: int, read: Callable[[bool], None]) -> None:
        """`read` is told whether its thread may go on to build, while the bytes are at hand."""
        may_build = self._reads_in_place(source) and not self._processes
        (self._builders if may_build else self._fillers).submit(partial(read, may_build))

    def build(self, source: int, job: Job, into: "Future[Built]", here: bool = False) -> None:
        if here:
            forget_locals(settle(into, partial(self._build, source, job)))
        else:
            self._builders.submit(partial(self._build, source, job), into)

    def _build(self, source: int, job: Job) -> Built:
        builder = self._sources[source].builder
        if not self._processes or not (builder.task or builder.transform):
            block = builder.build(job, self.go_on)
        else:
            number = self._free.get()
            try:
                block = self._call(number, "build", source, job)
            finally:
                self._free.put(number)
        return block, job.after(block.mark.position)

    def make_pixels(self, make: Callable[[], None]) -> None:
        """In threads also where there are processes, from which pixels would have to be copied."""
        self._pixels.submit(make)

    def go_on(self) -> None:
        """Called between pieces of work: a sign of life, and the place to stop."""
        self.last_progress = time.monotonic()
        if self.is_stopped:
            raise Cancelled

    def wait(self, future: "Future[Any]", seconds: float | None = None) -> bool:
        """Whether it is done by then."""
        if not future.done() and (seconds is None or seconds > 0):
            futures.wait([future, self._stopped], seconds, futures.FIRST_COMPLETED)
        self.go_on()
        return future.done()

    def result(self, future: "Future[T]") -> T:
        self.wait(future)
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
        return not any(lock.locked() for _, lock, _ in self._processes)


def _let_malloc_keep_blocks() -> None:
    """glibc gives freed memory back to the system at once, until it has seen a larger array freed.

    A process that has loaded a model is past that. In any other, each block would be faulted in.
    """
    np.empty(16 << 20, np.uint8)  # larger than a block
