"""Requests from many threads and processes: how many at once, and what each process needs."""

import math
import os
import pickle
import socket
import statistics
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

from chunkdata.arguments import check_int
from chunkdata.errors import ChunkDataError
from chunkdata.storage.files import File

T = TypeVar("T")
Result = TypeVar("Result")

_TARGET_BYTES_PER_SECOND = 100 << 20
_SECONDS_PER_REQUEST = 0.1
_LEAST, _MOST = 32, 512
_LEAST_PER_WORKER, _MOST_PER_WORKER = 8, 128
_MOST_BYTES_IN_FLIGHT = 256 << 20
_MOST_PER_PROCESS = 256


def reads_in_flight(
    files: Sequence[File], request_bytes: int, max_concurrent_downloads: int | None = None
) -> int:
    """For this process, which may be one of a DataLoader's workers."""
    from torch.utils.data import get_worker_info  # The helper process below does without torch.

    if max_concurrent_downloads is not None:
        return check_int("max_concurrent_downloads", max_concurrent_downloads)
    sizes = [min(file.size, request_bytes) for file in files if not file.is_local]
    if not sizes:
        return 1
    worker = get_worker_info()
    return budget(max(1, statistics.median_low(sizes)), worker.num_workers if worker else 1)


def budget(request_bytes: int, workers: int) -> int:
    """One worker's share. By Little's law, requests under way = their rate x their duration."""
    rate = _TARGET_BYTES_PER_SECOND / request_bytes
    total = min(max(math.ceil(rate * _SECONDS_PER_REQUEST), _LEAST), _MOST)
    share = min(max(total // workers, _LEAST_PER_WORKER), _MOST_PER_WORKER)
    return max(1, min(share, _MOST_BYTES_IN_FLIGHT // (request_bytes * workers)))


# Its `abandoned` is set once nobody waits for this thread's result.
_thread = threading.local()


def overlapped(function: Callable[[T], Result], items: Iterable[T]) -> list[Result]:
    """`map` for a function that waits for the network. A failure or Ctrl-C ends all its calls."""
    abandoned = threading.Event()
    mark = partial(setattr, _thread, "abandoned", abandoned)
    with ThreadPoolExecutor(_LEAST, "chunkdata-request", mark) as pool:
        try:
            return list(pool.map(function, items))
        except BaseException:
            abandoned.set()
            raise


def pause(seconds: float) -> bool:
    """Sleep. False, and at once, in a call whose `overlapped` has failed."""
    return not getattr(_thread, "abandoned", threading.Event()).wait(seconds)


# A forked child leaves its parent's objects alone: even freeing one may wait for a lost thread.
_by_process: dict[int, tuple[Any, OrderedDict[Hashable, Any]]] = {}


def per_process(key: Hashable, make: Callable[[], T]) -> T:
    """This process's object for that key. Those unused for longest are dropped.

    Unlike `lru_cache`, it makes only one, however many threads ask at once.
    """
    lock, objects = _by_process.setdefault(os.getpid(), (threading.RLock(), OrderedDict()))
    with lock:
        if key not in objects:
            objects[key] = make()
            if len(objects) > _MOST_PER_PROCESS:
                objects.popitem(last=False)
        objects.move_to_end(key)
        return cast(T, objects[key])


# Requests from a forked worker, which a helper process makes for it.

# It ignores Ctrl-C, which its caller handles. It runs the package's __init__ only if something
# asks for a name from it, since that imports torch: seconds, and hundreds of MB for each worker.
_HELPER_PROGRAM = """
import importlib.util, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
spec = importlib.util.find_spec("chunkdata")
package = sys.modules["chunkdata"] = importlib.util.module_from_spec(spec)

def load_in_full(name):
    del package.__getattr__
    spec.loader.exec_module(package)
    return getattr(package, name)

package.__getattr__ = load_in_full
importlib.import_module("chunkdata.storage.concurrency").serve()
"""

_inherited_obstore = False


def _after_fork() -> None:
    global _inherited_obstore
    _inherited_obstore = "obstore" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def fork_safe(job: Callable[[], T]) -> T:
    """Run a job that uses obstore. The job and its result must pickle.

    obstore has one pool of threads for the whole process. A forked child inherits the pool without
    its threads, so any request hangs, even on a new client. Such a child hands its jobs to a small,
    fresh process, which ends with it.
    """
    return per_process(_Helper, _Helper).call(job) if _inherited_obstore else job()


class _Helper:
    """Each call under way has a connection, and a thread in the helper process, of its own."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        self._idle: list[Connection] = []
        with theirs:
            command = [sys.executable, "-c", _HELPER_PROGRAM, *map(str, sys.path)]
            self._process = subprocess.Popen(command, stdin=theirs.fileno())

    def call(self, job: Callable[[], T]) -> T:
        try:
            request = pickle.dumps(job)
        except Exception as error:  # pickling raises whatever the objects do
            raise _not_portable(error) from error
        try:
            connection = self._connect()
            connection.send_bytes(request)
            result, failure = connection.recv()
        except (EOFError, OSError) as error:
            raise ChunkDataError(
                "The process that downloads for this forked worker has ended. "
                'Check for a lack of memory, or use multiprocessing_context="spawn".'
            ) from error
        self._idle.append(connection)
        if failure is not None:
            raise failure
        return cast(T, result)

    def _connect(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            return _as_connection(ours)


def serve() -> None:
    """The helper process."""
    control = socket.socket(fileno=sys.stdin.fileno())
    control.setblocking(True)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        connection = _as_connection(socket.socket(fileno=descriptors[0]))
        threading.Thread(target=_answer, args=[connection], daemon=True).start()
    os._exit(0)


def _answer(connection: Connection) -> None:
    with connection, suppress(EOFError, OSError):
        while True:
            connection.send(_outcome(connection.recv_bytes()))


def _outcome(request: bytes) -> tuple[Any, Exception | None]:
    try:
        job = pickle.loads(request)
    except Exception as error:  # such as a function that only the caller's __main__ has
        return None, _not_portable(error)
    try:
        return job(), None
    except Exception as error:  # the caller raises it
        return None, error


def _as_connection(end: socket.socket) -> Connection:
    end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return Connection(end.detach())


def _not_portable(error: Exception) -> ChunkDataError:
    return ChunkDataError(
        f"In a forked worker, storage_options must pickle: {error}. Define a credential_provider "
        "at the top level of an importable module, or use ChunkLoader."
    )
