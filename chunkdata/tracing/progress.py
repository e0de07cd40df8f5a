"""A progress bar for a replay that turns out to be long."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

_QUIET_SECONDS = 3


@contextmanager
def progress(total: int | None) -> Iterator[Callable[[int], None]]:
    """Takes the steps done. Its bar appears once they have taken a while, in a log too."""
    began, bars = time.monotonic(), list[Any]()

    def reach(done: int) -> None:
        # With tqdm's own delay, any warning would bring the bar out early.
        if not bars and time.monotonic() - began >= _QUIET_SECONDS:
            bars.append(tqdm(None, "Replaying", total, unit=" steps", initial=done, mininterval=1))
        for bar in bars:
            bar.update(done - bar.n)

    try:
        yield reach
    finally:
        for bar in bars:
            bar.close()
