"""Dealing one rank's inputs to its writers, which run here, in threads or in processes."""

import pickle
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.errors import ChunkDataError, describe_failure
from chunkdata.loading.processes import WorkerProcess, dumps
from chunkdata.loading.threads import ThreadPool
from chunkdata.optimizing.writer import Plan, Receipt, Writer
from chunkdata.readers.memory import Indexable

Inputs = list[tuple[int, Any]]
Turn = tuple[int, list[Receipt]]
Feed = Callable[[Inputs], "Future[Turn]"]

_MOST_INPUTS_A_TURN = 4096
_THREAD_GRACE_SECONDS = 60
_REMEDY = "Define functions and classes at the top level of a file, or pass num_workers=0."


def check_pickles(plan: Plan, sample_input: Any) -> None:
    try:
        dumps((plan, sample_input))
    except Exception as error:  # pickling raises whatever the objects do
        raise ChunkDataError(
            f"Worker processes need the function and its inputs to pickle: {error}. {_REMEDY}"
        ) from error


class _PickledWriter:
    def __init__(self, plan: Plan) -> None:
        self._plan = dumps(plan)

    @cached_property
    def _writer(self) -> Writer:
        try:
            return Writer(pickle.loads(self._plan))
        except (AttributeError, ImportError) as error:
            raise ChunkDataError(
                f"A worker process cannot import the function ({error}), as happens to one from a "
                f"notebook or from under `if __name__ == '__main__':`. {_REMEDY}"
            ) from error

    def feed(self, inputs: Inputs) -> Turn:
        return self._writer.feed(inputs)


def _feed_here(writer: Writer, inputs: Inputs) -> "Future[Turn]":
    future: Future[Turn] = Future()
    future.set_result(writer.feed(inputs))
    return future


def _feed_thread(pool: ThreadPool, writer: Writer, inputs: Inputs) -> "Future[Turn]":
    return pool.submit(partial(writer.feed, inputs))


def _start(plan: Plan, count: int, processes: bool, cleanup: ExitStack) -> list[Feed]:
    if processes:
        payload, feeds = dumps({"writer": _PickledWriter(plan)}), []
        for number in range(count):
            process = WorkerProcess(number, payload, "spawn")
            cleanup.callback(process.close)
            feeds.append(partial(process.submit, "writer", "feed"))
        return list(feeds)
    if count == 1:
        return [partial(_feed_here, Writer(plan))]
    pool = ThreadPool("write", count)
    # A thread that wrote on after an error could disturb the next run.
    cleanup.callback(lambda: pool.join(time.monotonic() + _THREAD_GRACE_SECONDS))
    cleanup.callback(pool.close)
    return [partial(_feed_thread, pool, Writer(plan)) for _ in range(count)]


def _take(queue: deque[Ints], count: int) -> Ints:
    if not queue:
        return np.zeros(0, np.int64)
    numbers = queue.popleft()
    if len(numbers) > count:
        queue.appendleft(numbers[count:])
    return numbers[:count]


def _fetch(inputs: Indexable, numbers: Ints) -> Inputs:
    fetched = []
    for number in numbers.tolist():
        try:
            fetched.append((number, inputs[number]))
        except Exception as error:
            raise ChunkDataError(f"inputs[{number}] failed: {describe_failure(error)}") from error
    return fetched


def run_writers(
    plan: Plan, inputs: Indexable, numbers: Ints, workers: int, processes: bool
) -> Generator[Turn, None, None]:
    """Write the inputs with these numbers. Yields each turn's count of inputs, and its receipts."""
    workers = min(workers, len(numbers))
    if not workers:
        return
    if plan.ordered:
        queues = [deque([share]) for share in np.array_split(numbers, workers)]
    else:
        queues = [deque([numbers])] * workers
    running: dict[Future[Turn], tuple[Feed, deque[Ints], Ints]] = {}

    def start_turn(feed: Feed, queue: deque[Ints], count: int) -> None:
        if not plan.ordered:
            # Ever smaller portions towards the end, so that all finish together.
            count = min(count, sum(map(len, queue)) // (2 * workers) + 1)
        taken = _take(queue, min(count, _MOST_INPUTS_A_TURN))
        running[feed(_fetch(inputs, taken))] = feed, queue, taken

    with ExitStack() as cleanup:
        for feed, queue in zip(_start(plan, workers, processes, cleanup), queues, strict=True):
            start_turn(feed, queue, 1)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                feed, queue, taken = running.pop(future)
                used, receipts = future.result()
                if used < len(taken):
                    queue.appendleft(taken[used:])
                if used:
                    start_turn(feed, queue, 2 * used if used == len(taken) else used)
                yield used, receipts
