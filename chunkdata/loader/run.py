"""An iteration: the thread that makes rounds ahead of the trainer."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from queue import Empty, SimpleQueue

import torch

from chunkdata.errors import ChunkDataError
from chunkdata.loader.holdings import Holdings
from chunkdata.loader.ranks import Lockstep
from chunkdata.loader.rounds import Round
from chunkdata.processes import WorkerProcess, end_processes
from chunkdata.stream.pool import THREAD_PREFIX, Cancelled, Pool, forget_locals

# How long stopping waits for the user's code, and for other ranks to stop too.
_GRACE_SECONDS = 1
_FAREWELL_SECONDS = 10


class Run:
    """Makes rounds in a thread, at most `depth` of them ahead of the one being handed out."""

    def __init__(
        self,
        rounds: Iterator[Round],
        holdings: Holdings,
        pool: Pool,
        lockstep: Lockstep,
        processes: list[WorkerProcess],
        depth: int,
        timeout: float,
        cuda_device: int | None,
    ) -> None:
        self._holdings, self._pool, self._lockstep = holdings, pool, lockstep
        self._processes, self._timeout = processes, timeout
        self._ready: SimpleQueue[Round | BaseException] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()  # A finalizer may use it, unlike a semaphore.
        for _ in range(depth):
            self._room.put(None)
        self.round: Round | None = None
        self.steps = self.handed_out = 0  # of that round
        self.is_stopped = self._has_ended = False
        self._reason: Exception | None = None
        name, arguments = f"{THREAD_PREFIX}rounds", (rounds, cuda_device)
        self.thread = threading.Thread(None, self._produce, name, arguments, daemon=True)

    def _produce(self, rounds: Iterator[Round], cuda_device: int | None) -> None:
        # Freeing a round takes a millisecond, which is better spent here than in the trainer.
        recent: deque[Round] = deque()
        try:
            if cuda_device is not None:
                # Or pinning memory would create a context on GPU 0 for every rank.
                torch.cuda.set_device(cuda_device)
            while not (recent and recent[-1].course.plan.ends_epoch):
                self._room.get()
                self._pool.go_on()
                while len(recent) > self._ready.qsize() + 1:  # The trainer is past these.
                    recent.popleft()
                recent.append(next(rounds))
                self._ready.put(recent[-1])
        except BaseException as error:  # the consumer raises it
            self._lockstep.leave(self._reason if isinstance(error, Cancelled) else error)
            forget_locals(error)
            self._ready.put(error)
        finally:
            recent.clear()
            self._holdings.close()
            del rounds

    def has_next(self) -> bool:
        """False at the end of the epoch. Waits for the next round if this one is handed out."""
        while self.handed_out == self.steps:
            if self.round and self.round.course.plan.ends_epoch:
                return False
            self.round = self._next_round()
            self.steps, self.handed_out = len(self.round.batches), 0
        return True

    def _next_round(self) -> Round:
        began = time.monotonic()
        while True:
            since = max(began, self._pool.last_progress, self._lockstep.last_contact)
            patience = self._timeout + min(0, since - time.monotonic())
            try:
                result = self._ready.get(timeout=min(max(patience, 0), threading.TIMEOUT_MAX))
                break
            except Empty:
                if patience <= 0:
                    self._reason = ChunkDataError(
                        f"No data came for {self._timeout:g} s: a reader, transform, collate_fn or "
                        "worker is stuck. If it is only slow, raise the loader's timeout."
                    )
                    raise ChunkDataError(*self._reason.args) from None
        if isinstance(result, BaseException):
            raise result
        self._room.put(None)
        return result

    def stop(self, keep_processes: bool = False) -> None:
        """End all threads and free all memory. The processes end too, unless kept and idle."""
        if threading.current_thread().name.startswith(THREAD_PREFIX):
            # The garbage collector runs anywhere, also where this would wait for its own locks.
            threading.Thread(target=self.stop, daemon=True).start()
            return
        if self._has_ended:
            return
        self.is_stopped = True
        self._pool.stop()
        self._room.put(None)
        if not keep_processes:
            end_processes(self._processes)
        deadline = time.monotonic() + _GRACE_SECONDS
        if self.thread.is_alive():
            self.thread.join(_GRACE_SECONDS if self._lockstep.ranks == 1 else _FAREWELL_SECONDS)
        self.round, self._ready, self.steps, self.handed_out = None, SimpleQueue(), 0, 0
        if not self._pool.join(deadline):
            end_processes(self._processes)
        self._has_ended = True  # Only now, so that a stop that Ctrl-C cut short can be made again.
