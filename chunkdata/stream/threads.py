"""Background threads that can be abandoned, and errors that can be kept for another thread."""

import itertools
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

THREAD_PREFIX = "chunkdata-"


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
                self._threads.append(thread)
                thread.start()
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            if not self._closed:
                forget_locals(settle(*job))
            del job
            self._idle.append(None)
        self._jobs.put(None)

    def close(self) -> None:
        """Start nothing more."""
        self._closed = True
        self._jobs.put(None)

    def join(self, deadline: float) -> None:
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(max(0, deadline - time.monotonic()))


def settle(future: "Future[T]", function: Callable[[], T]) -> BaseException | None:
    try:
        future.set_result(function())
    except BaseException as error:  # whoever waits for the future raises it
        future.set_exception(error)
        return error
    return None
