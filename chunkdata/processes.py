"""This process and its workers: its rank and cores, a number that they share, and starting them.

They talk over pipes, never shared memory, so a small /dev/shm is enough and a kill leaves nothing.
`ProcessPoolExecutor` cannot do their job: state stays with one worker, a stuck one is killed, and
all end with their parent.
"""

import copyreg
import io
import mmap
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from chunkdata.errors import ChunkDataError, describe_failure


def process_group_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, also before the process group has started."""
    if process_group_started():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, -(-quota // period))
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


# A number that a process shares with the workers of its stock DataLoaders, and nobody else.

_all: weakref.WeakSet["SharedInt"] = weakref.WeakSet()


class SharedInt:
    """Persistent workers see it change. Ranks that inherit it, by fork or spawn, get their own."""

    def __init__(self, value: int = 0, cell: torch.Tensor | None = None, owner: int = 0) -> None:
        self._owner, self._cell, self._is_mapped = owner or os.getpid(), cell, False
        # Forked and spawned workers look at different memory.
        self._views = [np.array([value]) if cell is None else cell.numpy()]
        _all.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInt, (self.get(),)

    def share_by_fork(self) -> None:
        """Anonymous memory takes no file descriptor."""
        value = self.get()
        if not self._is_mapped and self._owner == os.getpid():
            self._views.append(np.frombuffer(mmap.mmap(-1, 8), np.int64))
            self._is_mapped = True
            self.set(value)

    def share_by_spawn(self) -> tuple[Any, ...]:
        value = self.get()
        if self._cell is None:
            self._cell = torch.tensor([value])
            self._cell.untyped_storage().share_memory_()
            self._views.append(self._cell.numpy())
        return SharedInt, (value, self._cell, self._owner)

    def _claim(self) -> None:
        if self._owner != os.getpid() and get_worker_info() is None:
            self._views, self._owner = [self._views[-1].copy()], os.getpid()
            self._cell, self._is_mapped = None, False

    def get(self) -> int:
        self._claim()
        return int(self._views[-1][0])

    def set(self, value: int) -> None:
        self._claim()
        for view in self._views:
            view[0] = value


def _share_all() -> None:
    for number in list(_all):
        number.share_by_fork()


ForkingPickler.register(SharedInt, SharedInt.share_by_spawn)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_all)


# Worker processes, for readers and transforms in pure Python.


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """As an array, a tensor pickles many times faster, and without the rest of its storage."""
    try:
        return torch.from_numpy, (tensor.numpy(),)
    except (TypeError, RuntimeError):
        usual: Any = tensor.__reduce_ex__
        return usual(pickle.HIGHEST_PROTOCOL)


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(value)
    return buffer.getvalue()


class WorkerProcess:
    """Calls methods of the objects in `payload`, a pickled dict. One call at a time."""

    def __init__(self, number: int, payload: bytes, start_method: str) -> None:
        self._number = number
        self._payload: bytes | None = payload
        context: Any = multiprocessing.get_context(start_method)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs,), name=f"chunkdata-worker-{number}", daemon=True
        )
        self._process.start()
        theirs.close()

    def call(self, target: object, method: str, *arguments: Any) -> Any:
        data = dumps((target, method, arguments))
        try:
            if self._payload is not None:
                self._pipe.send_bytes(self._payload)
                self._payload = None
            self._pipe.send_bytes(data)
            reply = self._pipe.recv_bytes()
        except (EOFError, OSError) as error:
            self._process.join(5)
            raise ChunkDataError(
                f"Worker {self._number} (pid {self._process.pid}) died with exit code "
                f"{self._process.exitcode}. Code -9 is a kill, often for lack of memory. If it "
                "died at the start, guard the script with `if __name__ == '__main__':`."
            ) from error
        result, failure, trace = pickle.loads(reply)
        if failure:
            raise ChunkDataError(failure) from RuntimeError(f"in worker {self._number}:\n{trace}")
        return result

    def close(self) -> None:
        """Any thread may call it. A call under way fails."""
        self._process.kill()
        self._process.join()


def end_processes(processes: list[WorkerProcess]) -> None:
    while processes:
        processes.pop().close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    targets = None
    try:
        payload = pipe.recv_bytes()
        while True:
            request = pipe.recv_bytes()
            try:
                targets = targets or pickle.loads(payload)
                target, method, arguments = pickle.loads(request)
                reply = dumps((getattr(targets[target], method)(*arguments), None, None))
            except Exception as error:  # the parent raises it
                reply = dumps((None, describe_failure(error), traceback.format_exc()))
            pipe.send_bytes(reply)
    except (EOFError, OSError):
        pass  # The parent is gone.


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
