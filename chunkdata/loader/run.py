"""An iteration: the thread that makes rounds ahead of the trainer.

It has legs. One ends where a phase has another shape, or where the user steers. The next is planned
from the trainer's step, with the rows that the last has read ahead.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch

from chunkdata.data.blend import WeightFunction
from chunkdata.errors import ChunkDataError
from chunkdata.loader.holdings import Holdings
from chunkdata.loader.ranks import Disagreement, Interrupted, Lockstep
from chunkdata.loader.rounds import Round
from chunkdata.stream.pool import Pool
from chunkdata.stream.threads import THREAD_PREFIX, Cancelled, forget_locals
from chunkdata.workers import WorkerProcess, end_processes

# How long stopping waits for the user's code, and for other ranks to stop too.
_GRACE_SECONDS = 1
_FAREWELL_SECONDS = 10
# How often a rank that waits for its trainer tells the others; and while they wait to be steered.
_IDLE_SECONDS, _HALTING_SECONDS = 2, 0.2
# A Ctrl-C that comes just as the trainer begins to wait does not wake it.
_LONGEST_SLEEP_SECONDS = 0.2


class Leg(NamedTuple):
    rounds: Iterator[Round]
    holdings: Holdings
    pool: Pool
    lockstep: Lockstep
    seq_len: int
    schedule: WeightFunction | None
    cuda_device: int | None


class Run:
    """Makes rounds in a thread, at most `depth` of them ahead of the one being handed out."""

    def __init__(
        self, leg: Leg, processes: list[WorkerProcess], depth: int, timeout: float
    ) -> None:
        self._processes, self._depth, self._timeout = processes, depth, timeout
        self.is_stopped = self._has_ended = False
        self._turning = threading.Lock()  # from one round to the next
        self.prepare(leg)

    def prepare(self, leg: Leg) -> None:
        """Its `thread` is left to be started."""
        self.leg, self._pool, self._lockstep = leg._replace(rounds=iter(())), leg.pool, leg.lockstep
        self._ready: SimpleQueue[Round | BaseException] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()  # A finalizer may use it, unlike a semaphore.
        for _ in range(self._depth):
            self._room.put(None)
        self.round: Round | None = None
        self.steps = self.handed_out = 0  # of that round
        self.is_outdated = self._is_halting = self._is_waiting = False
        self._reason: Exception | None = None
        self._before = 0  # the steps of this leg's earlier rounds
        name = f"{THREAD_PREFIX}rounds"
        self.thread = threading.Thread(None, self._produce, name, (leg.rounds,), daemon=True)

    def _produce(self, rounds: Iterator[Round]) -> None:
        holdings, is_whole = self.leg.holdings, False
        try:
            if self.leg.cuda_device is not None:
                # Or pinning memory would create a context on GPU 0 for every rank.
                torch.cuda.set_device(self.leg.cuda_device)
            try:
                self._make_rounds(rounds)
            except Interrupted:
                self._halt_with_the_others()
            is_whole = True
        except BaseException as error:  # the consumer raises it
            self._lockstep.leave(self._reason if isinstance(error, Cancelled) else error)
            forget_locals(error)
            self._ready.put(error)
        finally:
            if not is_whole or self.is_stopped:
                holdings.close()
            del rounds

    def _make_rounds(self, rounds: Iterator[Round]) -> None:
        # Freeing a round takes a millisecond, which is better spent here than in the trainer.
        recent: deque[Round] = deque()
        while not (recent and recent[-1].is_last):
            while not self._is_woken(_IDLE_SECONDS):
                self._lockstep.say_idle()
            if self._is_halting:
                raise Interrupted
            while len(recent) > self._ready.qsize() + 1:  # The trainer is past these.
                recent.popleft()
            if recent:
                self.leg.holdings.confirm(recent[0].before)
            recent.append(next(rounds))
            self._ready.put(recent[-1])

    def _is_woken(self, seconds: float) -> bool:
        try:
            self._room.get(timeout=seconds if self._lockstep.ranks > 1 else None)
        except Empty:
            return False
        self._pool.go_on()
        return True

    def _halt_with_the_others(self) -> None:
        """A rank whose trainer is behind still has the rounds to get there."""
        since = time.monotonic()
        while True:
            is_steered = self._is_halting
            if self._lockstep.has_halted(is_steered, self._reached):
                return
            if not is_steered:
                self._is_woken(_HALTING_SECONDS)
                since = time.monotonic()
            elif time.monotonic() > since + self._timeout:
                raise Disagreement(
                    f"Rank {self._lockstep.rank} has called set_weights or exclude, and another "
                    f"has not followed within {self._timeout:g} s. Make the call on all ranks. If "
                    "one is only slow, raise the loader's timeout."
                )
            self._pool.go_on()

    @property
    def _reached(self) -> int:
        """The batches of this leg that the trainer has asked for."""
        with self._turning:
            return self._before + self.handed_out + self._is_waiting

    def halt(self) -> None:
        """End this leg on all ranks, and drop what was made ahead, errors included."""
        self._is_halting = True
        self._room.put(None)
        began = time.monotonic()
        while self.thread.is_alive():
            self.thread.join(self._patience(began))
        with suppress(Empty):
            while not isinstance(found := self._ready.get_nowait(), Disagreement):
                pass
            raise found

    def has_next(self) -> bool:
        """False at the end of the leg. Waits for the next round if this one is handed out."""
        while self.handed_out == self.steps:
            if self.round and self.round.is_last:
                return False
            self._is_waiting = True
            found = self._next_round()
            with self._turning:
                self._before, self._is_waiting = self._before + self.steps, False
                self.round, self.steps, self.handed_out = found, len(found.batches), 0
        return True

    def _patience(self, began: float) -> float:
        """How long to wait for the thread. Raises if it has given no sign of life."""
        since = max(began, self._pool.last_progress, self._lockstep.last_contact)
        patience = self._timeout + min(0, since - time.monotonic())
        if patience <= 0:
            self._reason = ChunkDataError(
                f"No data came for {self._timeout:g} s: a reader, transform, collate_fn or "
                "worker is stuck. If it is only slow, raise the loader's timeout."
            )
            raise ChunkDataError(*self._reason.args) from None
        return min(patience, _LONGEST_SLEEP_SECONDS)

    def _next_round(self) -> Round:
        began, result = time.monotonic(), None
        while result is None:
            with suppress(Empty):
                result = self._ready.get(timeout=self._patience(began))
        if isinstance(result, BaseException):
            raise result
        self._room.put(None)
        return result

    def fail(self, reason: Exception) -> None:
        """Stop, and tell the other ranks why."""
        self._reason = reason
        self.stop()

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
        if not self.thread.is_alive():
            self.leg.holdings.close()
        self.round, self._ready, self.steps, self.handed_out = None, SimpleQueue(), 0, 0
        if not self._pool.join(deadline):
            end_processes(self._processes)
        self._has_ended = True  # Only now, so that a stop that Ctrl-C cut short can be made again.
