"""How a request outlasts a store's bad minutes.

The clients' own retries will not do. They are counted in tries, not in minutes, and obstore's are
silent and reuse a signature that expires. A library such as tenacity would replace only the loop
below, and none of the limits.
"""

import itertools
import math
import random
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from chunkdata.errors import warn
from chunkdata.reporting import printable
from chunkdata.storage.concurrency import pause
from chunkdata.storage.files import StorageError

T = TypeVar("T")

# The window of the Hub's rate limits, and half of the time that NCCL lets other ranks wait.
_RETRY_SECONDS = 300
# A server that has never been reached is more likely mistyped than down.
_FIRST_CONTACT_SECONDS = 15
# A server that rations its calls is not down, and a large job may need several of its windows.
_RATIONED_SECONDS = 1800
_SECONDS_BETWEEN_WARNINGS = 60
_jitter = random.SystemRandom()  # Ranks seed the global generator alike, and own its state.


class Unavailable(StorageError):
    """A fault has outlasted the retries."""


class PassingFault(Exception):
    """Worth another try. `reached` is False if no connection was made; `wait` is the server's."""

    def __init__(self, message: str, reached: bool = True, wait: float = 0) -> None:
        super().__init__(message)
        self.reached, self.wait = reached, wait


class RateLimited(PassingFault):
    """Status 429, from a server that says when it will answer again."""


def may_pass(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


class Retries:
    """Takes a `retry_config` of obstore's shape."""

    def __init__(self, config: Mapping[str, Any], seconds: float = _RETRY_SECONDS) -> None:
        try:
            backoff = config.get("backoff", {})
            self._most = float(config.get("max_retries", math.inf))
            self._seconds = seconds_of(config.get("retry_timeout", seconds))
            self._rationed_seconds = seconds_of(config.get("retry_timeout", _RATIONED_SECONDS))
            self._first_pause = seconds_of(backoff.get("init_backoff", 1))
            self._longest_pause = seconds_of(backoff.get("max_backoff", 15))
            self._growth = float(backoff.get("base", 2))
        except (AttributeError, TypeError, ValueError) as error:
            raise StorageError(
                f"retry_config cannot be {config!r} ({error}). Give times as timedeltas or seconds."
            ) from None
        self._reached = False
        self._warned = -math.inf

    def run(self, request: Callable[[], T]) -> T:
        start, step, tries = math.inf, self._first_pause, itertools.count(1)
        rationed = 0.0
        while True:
            try:
                result = request()
            except RateLimited as fault:
                self._reached, start = True, math.inf
                rationed += fault.wait
                if next(tries) <= self._most and rationed <= self._rationed_seconds:
                    self._warn(f"{fault}. Waiting {fault.wait:.0f} s, as the server asks.")
                    # The server rounds its seconds, and all ranks were told the same moment.
                    if pause(fault.wait + _jitter.uniform(1, 5)):
                        continue
                raise Unavailable(
                    f"{fault}. The rate limit would take {rationed:.0f} s or more to wait out. Set "
                    "HF_TOKEN for a higher limit, raise retry_timeout, or download the files."
                ) from None
            except PassingFault as fault:
                # From the first fault, since a sound upload may itself take longer than the limit.
                start = min(start, time.monotonic())
                self._reached |= fault.reached
                waited = time.monotonic() - start
                limit = min(self._seconds, math.inf if self._reached else _FIRST_CONTACT_SECONDS)
                if next(tries) <= self._most and waited < limit:
                    self._warn(f"{fault}. Trying again for {limit - waited:.0f} s more.")
                    if pause(max(min(fault.wait, limit), step * _jitter.uniform(0.5, 1))):
                        step = min(step * self._growth, self._longest_pause)
                        continue
                raise Unavailable(
                    f"{fault}. Gave up after {waited:.0f} s. Check the network and the endpoint."
                ) from None
            self._reached = True
            return result

    def _warn(self, message: str) -> None:
        if (now := time.monotonic()) > self._warned + _SECONDS_BETWEEN_WARNINGS:
            self._warned = now
            warn(printable(message))


def seconds_of(span: timedelta | float) -> float:
    return span.total_seconds() if isinstance(span, timedelta) else float(span)
