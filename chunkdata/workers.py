"""Worker processes, for readers and transforms in pure Python.

They talk over pipes, never shared memory, so a small /dev/shm is enough and a kill leaves nothing.
`ProcessPoolExecutor` cannot do their job: state stays with one worker, a stuck one is killed, and
all end with their parent.
"""

import copyreg
import io
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch

from chunkdata.errors import ChunkDataError, describe_failure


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
