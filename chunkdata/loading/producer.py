"""The background thread that makes rounds ahead of the trainer."""

import threading
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue

import torch

from chunkdata.loading.lockstep import Lockstep
from chunkdata.loading.rounds import Round
from chunkdata.loading.threads import Cancelled, Patience
from chunkdata.loading.workers import Workers

# How long closing waits for a reader, or for other ranks to close too.
_GRACE_SECONDS = 10


class Producer:
    """Runs the rounds in a thread, at most `depth` of them ahead of the one being handed out."""

    def __init__(
        self,
        rounds: Iterator[Round],
        depth: int,
        lockstep: Lockstep,
        patience: Patience,
        workers: Workers,
        cuda_device: int | None,
    ) -> None:
        self._lockstep, self._patience, self._workers = lockstep, patience, workers
        self._ready: SimpleQueue[Round | BaseException] = SimpleQueue()
        self._room = threading.Semaphore(depth)
        self.closed = False
        self.thread = threading.Thread(
            None, self._produce, "chunkdata-rounds", (rounds, cuda_device), daemon=True
        )
        self.thread.start()

    def _produce(self, rounds: Iterator[Round], cuda_device: int | None) -> None:
        # Freeing a round takes a millisecond, which is better spent here than in the trainer.
        recent: deque[Round] = deque()
        try:
            if cuda_device is not None:
                # Or pinning memory would create a context on GPU 0 for every rank.
                torch.cuda.set_device(cuda_device)
            while not self._lockstep.over:
                self._room.acquire()
                self._patience.check()
                while len(recent) > self._ready.qsize() + 1:  # The trainer is past these.
                    recent.popleft()
                recent.append(next(rounds))
                self._ready.put(recent[-1])
        except BaseException as error:  # the consumer raises it
            self._lockstep.leave(None if isinstance(error, Cancelled) else error)
            self._ready.put(error)

    def next_round(self) -> Round:
        result = self._ready.get()
        if isinstance(result, BaseException):
            raise result
        self._room.release()
        return result

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._patience.cancel()
        self._room.release()
        if self.thread is not threading.current_thread():
            self.thread.join(_GRACE_SECONDS)
        self._workers.close(_GRACE_SECONDS)
        self._ready = SimpleQueue()
