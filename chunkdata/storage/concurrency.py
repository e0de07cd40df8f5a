"""Requests from many threads: how many at once, and how they end together."""

import math
import statistics
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from chunkdata.arguments import check_int
from chunkdata.storage.files import File

T = TypeVar("T")
Result = TypeVar("Result")

_TARGET_BYTES_PER_SECOND = 100 << 20
_SECONDS_PER_REQUEST = 0.1
_LEAST, _MOST = 32, 512
_LEAST_PER_WORKER, _MOST_PER_WORKER = 8, 128
_MOST_BYTES_IN_FLIGHT = 256 << 20


def reads_in_flight(
    files: Sequence[File], request_bytes: int, max_concurrent_downloads: int | None = None
) -> int:
    """For this process, which may be one of a DataLoader's workers."""
    from torch.utils.data import get_worker_info  # obstore's helper does without torch.

    if max_concurrent_downloads is not None:
        return check_int("max_concurrent_downloads", max_concurrent_downloads)
    sizes = [min(file.size, request_bytes) for file in files if not file.is_local]
    if not sizes:
        return 1
    worker = get_worker_info()
    return budget(max(1, statistics.median_low(sizes)), worker.num_workers if worker else 1)


def budget(request_bytes: int, workers: int) -> int:
    """One worker's share. By Little's law, requests under way = their rate x their duration."""
    rate = _TARGET_BYTES_PER_SECOND / request_bytes
    total = min(max(math.ceil(rate * _SECONDS_PER_REQUEST), _LEAST), _MOST)
    share = min(max(total // workers, _LEAST_PER_WORKER), _MOST_PER_WORKER)
    return max(1, min(share, _MOST_BYTES_IN_FLIGHT // (request_bytes * workers)))


# Its `abandoned` is set once nobody waits for this thread's result.
_thread = threading.local()


def overlapped(function: Callable[[T], Result], items: Iterable[T]) -> list[Result]:
    """`map` for a function that waits for the network. A failure or Ctrl-C ends all its calls."""
    abandoned = threading.Event()
    mark = partial(setattr, _thread, "abandoned", abandoned)
    with ThreadPoolExecutor(_LEAST, "chunkdata-request", mark) as pool:
        try:
            return list(pool.map(function, items))
        except BaseException:
            abandoned.set()
            raise


def pause(seconds: float) -> bool:
    """Sleep. False, and at once, in a call whose `overlapped` has failed."""
    return not getattr(_thread, "abandoned", threading.Event()).wait(seconds)
