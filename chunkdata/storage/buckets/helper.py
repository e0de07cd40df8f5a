"""A small, fresh process that makes the requests which obstore cannot make in this one.

- obstore has one pool of threads for the whole process. A forked child inherits the pool without
  its threads, so any request hangs, even on a new client.
- It prefers a few environment variables to the credentials that it is given, and has no option
  against that. To unset them here would race with other threads.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

from chunkdata.errors import ChunkDataError
from chunkdata.storage.memo import per_process

T = TypeVar("T")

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
importlib.import_module("chunkdata.storage.buckets.helper").serve()
"""

_inherited_obstore = False


def _after_fork() -> None:
    global _inherited_obstore
    _inherited_obstore = "obstore" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_obstore(job: Callable[[], T], without: Collection[str]) -> T:
    """Run a job where obstore works, and sees none of these variables.

    The job and its result must pickle. A helper ends with this process.
    """
    if hidden := [name for name in without if name in os.environ]:
        environment = {name: value for name, value in os.environ.items() if name not in hidden}
        key = _Helper, frozenset(environment.items())
        helper = per_process(key, lambda: _Helper(environment))
    elif _inherited_obstore:
        helper = per_process(_Helper, _Helper)
    else:
        return job()
    try:
        return helper.call(job)
    except pickle.PickleError as error:
        otherwise = f"unset {' and '.join(hidden)}" if hidden else "use ChunkLoader"
        raise ChunkDataError(
            "To reach the process that downloads for this one, storage_options must pickle: "
            f"{error}. Define a credential_provider at the top level of an importable module, or "
            f"{otherwise}."
        ) from error


class _Helper:
    """Each call under way has a connection, and a thread in the helper process, of its own."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._control, theirs = socket.socketpair()
        self._idle: list[Connection] = []
        with theirs:
            command = [sys.executable, "-c", _HELPER_PROGRAM, *map(str, sys.path)]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)

    def call(self, job: Callable[[], T]) -> T:
        try:
            request = pickle.dumps(job)
        except Exception as error:  # pickling raises whatever the objects do
            raise pickle.PickleError(str(error)) from error
        try:
            connection = self._connect()
            connection.send_bytes(request)
            result, failure = connection.recv()
        except (EOFError, OSError) as error:
            raise ChunkDataError(
                "The process that downloads for this one has ended. Check for a lack of memory. "
                'Workers with multiprocessing_context="spawn" need no such process.'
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
        return None, pickle.PickleError(str(error))
    try:
        return job(), None
    except Exception as error:  # the caller raises it
        return None, error


def _as_connection(end: socket.socket) -> Connection:
    end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return Connection(end.detach())
