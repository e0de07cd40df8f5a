"""A thread pool, and waits that can be cancelled."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from chunkdata.errors import ChunkDataError

T = TypeVar("T")


class Cancelled(BaseException):
    """The iterator was closed. Not an Exception, so that nothing mistakes it for a fault."""


class Patience:
    """Waits for futures, until the timeout or until it is cancelled."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._cancelled: Future[None] = Future()

    def cancel(self) -> None:
        if not self._cancelled.done():
            self._cancelled.set_result(None)

    def check(self) -> None:
        if self._cancelled.done():
            raise Cancelled

    def result(self, future: "Future[T]", *, timed: bool = True) -> T:
        if not future.done():
            either: list[Future[Any]] = [future, self._cancelled]
            futures.wait(either, self.timeout if timed else None, futures.FIRST_COMPLETED)
        self.check()
        if not future.done():
            raise ChunkDataError(
                f"No data came for {self.timeout:g} s: a reader, transform or worker is stuck. "
                "If it is only slow, raise the loader's timeout."
            )
        return future.result()


class ThreadPool:
    """Unlike ThreadPoolExecutor's, its threads are daemons: a stuck reader cannot block exit."""

    def __init__(self, name: str, size: int) -> None:
        self._name = f"chunkdata-{name}"
        self._size = size
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, function: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            if self._closed:
                raise Cancelled
            self._jobs.put((future, function))
            if len(self._threads) < self._size and not self._idle.acquire(blocking=False):
                self._threads.append(threading.Thread(None, self._work, self._name, daemon=True))
                self._threads[-1].start()
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            if not self._closed:
                _run(*job)
            del job
            self._idle.release()

    def close(self) -> None:
        """Start nothing more."""
        with self._lock:
            self._closed = True
            for _ in self._threads:
                self._jobs.put(None)

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():  # The garbage collector runs anywhere.
                thread.join(max(0, deadline - time.monotonic()))


def _run(future: "Future[T]", function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:  # whoever waits for the future raises it
        future.set_exception(error)
