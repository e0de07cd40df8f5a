"""A rank's writers, in threads or processes, and the inputs that each gets for its next turn."""

import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import cached_property, partial
from typing import Any

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError, describe_failure
from chunkdata.optimizing.writer import Assignment, NumberedInputs, Turn, Writer
from chunkdata.readers.memory import Indexable
from chunkdata.workers import WorkerProcess, dumps

_MOST_INPUTS_A_TURN = 4096
_REMEDY = "Define functions and classes at the top level of a file, or pass num_workers=0."

TakeTurn = Callable[[NumberedInputs], Turn]


def run_writers(
    assignment: Assignment, inputs: Indexable, numbers: Ints, workers: int, processes: bool
) -> Generator[Turn, None, None]:
    """Write the inputs with these numbers."""
    workers = min(workers, len(numbers))
    if not workers:
        return
    if assignment.ordered:
        queues = [deque([share]) for share in np.array_split(numbers, workers)]
    else:
        queues = [deque([numbers])] * workers
    pool = ThreadPoolExecutor(workers, "chunkdata-write")
    # A lone writer stays in the caller's thread, for debuggers and database cursors.
    submit: Callable[..., Future[Turn]] = pool.submit if processes or workers > 1 else _run_here
    running: dict[Future[Turn], tuple[TakeTurn, deque[Ints], Ints]] = {}

    def start_turn(writer: TakeTurn, queue: deque[Ints], count: int) -> None:
        if not assignment.ordered:
            # Ever smaller portions towards the end, so that all finish together.
            count = min(count, sum(map(len, queue)) // (2 * workers) + 1)
        taken = _take(queue, min(count, _MOST_INPUTS_A_TURN))
        running[submit(writer, _fetch(inputs, taken))] = writer, queue, taken

    # The pool is joined last: a thread that wrote on after an error could disturb the next run.
    with pool, ExitStack() as cleanup:
        writers = list(_start_writers(assignment, workers, processes, cleanup))
        for writer, queue in zip(writers, queues, strict=True):
            start_turn(writer, queue, 1)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                writer, queue, taken = running.pop(future)
                used, receipts = future.result()
                if used < len(taken):
                    queue.appendleft(taken[used:])
                if used:
                    start_turn(writer, queue, 2 * used if used == len(taken) else used)
                yield used, receipts


def _start_writers(
    assignment: Assignment, count: int, processes: bool, cleanup: ExitStack
) -> Iterator[TakeTurn]:
    payload = dumps({"writer": _PickledWriter(assignment)}) if processes else b""
    for number in range(count):
        if processes:
            process = cleanup.enter_context(closing(WorkerProcess(number, payload, "spawn")))
            yield partial(process.call, "writer", "take_turn")
        else:
            yield cleanup.enter_context(closing(Writer(assignment))).take_turn


def _run_here(writer: TakeTurn, inputs: NumberedInputs) -> "Future[Turn]":
    future: Future[Turn] = Future()
    future.set_result(writer(inputs))
    return future


def _take(queue: deque[Ints], count: int) -> Ints:
    if not queue:
        return np.zeros(0, np.int64)
    numbers = queue.popleft()
    if len(numbers) > count:
        queue.appendleft(numbers[count:])
    return numbers[:count]


def _fetch(inputs: Indexable, numbers: Ints) -> NumberedInputs:
    fetched = []
    for number in numbers.tolist():
        try:
            fetched.append((number, inputs[number]))
        except Exception as error:
            raise ChunkDataError(f"inputs[{number}] failed: {describe_failure(error)}") from error
    return fetched


class _PickledWriter:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = dumps(assignment)

    @cached_property
    def _writer(self) -> Writer:
        try:
            return Writer(pickle.loads(self._assignment))
        except (AttributeError, ImportError) as error:
            raise ChunkDataError(
                f"A worker process cannot import the function ({error}), as happens to one from a "
                f"notebook or from under `if __name__ == '__main__':`. {_REMEDY}"
            ) from error

    def take_turn(self, inputs: NumberedInputs) -> Turn:
        return self._writer.take_turn(inputs)


def check_pickles(assignment: Assignment, sample_input: Any) -> None:
    try:
        dumps((assignment, sample_input))
    except Exception as error:  # pickling raises whatever the objects do
        raise ChunkDataError(
            f"Worker processes need the function and its inputs to pickle: {error}. {_REMEDY}"
        ) from error
