"""Keeping two threads from doing many small NumPy calls at the same time.

Each call gives up the GIL, and wakes the other thread for nothing. So side by side they take twice
as long as one after the other. The background marks such work, and a loop that does nothing but
take batches sleeps through it. A trainer is seldom in `next()`, and never waits here.
"""

import os
import threading
import time

# A loop that comes back sooner than this does no work of its own.
_IDLE_SECONDS = 200e-6
_LONGEST_WAIT_SECONDS = 0.01


class _SmallCalls:
    """For `with`, around work that neither waits for anything nor runs the user's code."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock, self._last_asked = threading.Lock(), 0.0

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def give_way(self) -> None:
        now = time.perf_counter()
        if now - self._last_asked < _IDLE_SECONDS:
            end = now + _LONGEST_WAIT_SECONDS
            while self._lock.locked() and now < end:
                with self._lock:
                    now = time.perf_counter()
        self._last_asked = now


small_calls = _SmallCalls()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=small_calls.reset)
