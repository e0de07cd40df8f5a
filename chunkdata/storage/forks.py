"""Using obstore after a fork.

obstore has one pool of threads for the whole process. A forked child inherits the pool without its
threads, so any request hangs, even on a new client. Such a child hands its calls to a small, fresh
process, which ends with it.
"""

import functools
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

from chunkdata.errors import ChunkDataError
from chunkdata.storage.stores import per_process

Function = TypeVar("Function", bound=Callable[..., Any])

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
importlib.import_module("chunkdata.storage.forks").serve()
"""

_inherited_obstore = False


def _after_fork() -> None:
    global _inherited_obstore
    _inherited_obstore = "obstore" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def fork_safe(function: Function) -> Function:
    """For a function or method that uses obstore. Its arguments and result must pickle."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not _inherited_obstore:
            return function(*arguments, **options)
        return per_process(_Helper, _Helper).call(functools.partial(call, *arguments, **options))

    return cast(Function, call)


class _Helper:
    """Each call under way has a connection, and a thread in the helper process, of its own."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        self._idle: list[Connection] = []
        with theirs:
            command = [sys.executable, "-c", _HELPER_PROGRAM, *map(str, sys.path)]
            self._process = subprocess.Popen(command, stdin=theirs.fileno())

    def call(self, job: Callable[[], Any]) -> Any:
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
        return result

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
    with connection:
        try:
            while True:
                connection.send(_outcome(connection.recv_bytes()))
        except (EOFError, OSError):
            return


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
