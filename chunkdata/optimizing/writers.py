"""A rank's writers. Each turns inputs into files, and receipts that say which inputs are safe.

A receipt is written after its files, and covers whole inputs only. So a new run redoes any input
that has no receipt, and the function need not give the same samples twice. For that, the samples
of an input that do not fit in the open file start a new one:

    inputs     a  b b  c c c c c c c  d  e e          chunk_size=4
    files     [a  b b][c c c c][c c c d][e e]
    receipts  [a, b  ][c, d            ][e  ]
"""

import pickle
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import msgspec
import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample, ChunkDataError, describe_failure
from chunkdata.optimizing.storing import CommonKind, Item, arrow_file
from chunkdata.readers.folders.manifest import OutputFile
from chunkdata.readers.formats.stored_values import Kind
from chunkdata.readers.memory import Indexable
from chunkdata.storage.folders import Folder
from chunkdata.tally import Tally
from chunkdata.workers import WorkerProcess, dumps

# A worker reports back this often, so that progress shows and other workers can take its inputs.
_TURN_SECONDS = 0.2
_MOST_INPUTS_A_TURN = 4096
_REMEDY = "Define functions and classes at the top level of a file, or pass num_workers=0."


class Work(ABC):
    """What a job makes of its inputs."""

    @abstractmethod
    def items(self, source: Any, tally: Tally) -> Iterator[Item]:
        """The output for one input. Raises BadSample for a fault that the input should name."""

    def files(self, stem: str, items: list[Item], kind: Kind) -> list[tuple[OutputFile, bytes]]:
        """The files that hold the items, with their contents."""
        return [arrow_file(stem, items, kind)]


@dataclass
class Receipt:
    inputs: list[list[int]] = field(default_factory=list)  # ranges: [first, end]
    files: list[OutputFile] = field(default_factory=list)
    tokens: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    changed: dict[str, int] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)
    kind: CommonKind = field(default_factory=CommonKind)

    @property
    def name(self) -> str:
        return f".part-{self.inputs[0][0]:010d}.json"

    @property
    def tally(self) -> Tally:
        return Tally(Counter(self.left_out), Counter(self.changed), self.examples)


@dataclass(frozen=True)
class Plan:
    work: Work
    folder: Folder
    most_bytes: float  # in a file
    most_samples: float
    ordered: bool


Inputs = list[tuple[int, Any]]  # each with its number
Turn = tuple[int, list[Receipt]]  # how many inputs a writer used, and its new receipts
Feed = Callable[[Inputs], Turn]


def run_writers(
    plan: Plan, inputs: Indexable, numbers: Ints, workers: int, processes: bool
) -> Generator[Turn, None, None]:
    """Write the inputs with these numbers."""
    workers = min(workers, len(numbers))
    if not workers:
        return
    if plan.ordered:
        queues = [deque([share]) for share in np.array_split(numbers, workers)]
    else:
        queues = [deque([numbers])] * workers
    pool = ThreadPoolExecutor(workers, "chunkdata-write")
    # A lone writer stays in the caller's thread, for debuggers and database cursors.
    submit: Callable[..., Future[Turn]] = pool.submit if processes or workers > 1 else _run_here
    running: dict[Future[Turn], tuple[Feed, deque[Ints], Ints]] = {}

    def start_turn(feed: Feed, queue: deque[Ints], count: int) -> None:
        if not plan.ordered:
            # Ever smaller portions towards the end, so that all finish together.
            count = min(count, sum(map(len, queue)) // (2 * workers) + 1)
        taken = _take(queue, min(count, _MOST_INPUTS_A_TURN))
        running[submit(feed, _fetch(inputs, taken))] = feed, queue, taken

    # The pool is joined last: a thread that wrote on after an error could disturb the next run.
    with pool, ExitStack() as cleanup:
        feeds = list(_start_writers(plan, workers, processes, cleanup))
        for feed, queue in zip(feeds, queues, strict=True):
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


def _start_writers(plan: Plan, count: int, processes: bool, cleanup: ExitStack) -> Iterator[Feed]:
    payload = dumps({"writer": _PickledWriter(plan)}) if processes else b""
    for number in range(count):
        if processes:
            process = cleanup.enter_context(closing(WorkerProcess(number, payload, "spawn")))
            yield partial(process.call, "writer", "feed")
        else:
            yield cleanup.enter_context(closing(_Writer(plan))).feed


def _run_here(feed: Feed, inputs: Inputs) -> "Future[Turn]":
    future: Future[Turn] = Future()
    future.set_result(feed(inputs))
    return future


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


class _Writer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._kind = CommonKind()
        self._receipt, self._tally = Receipt(), Tally()
        self._written: list[Receipt] = []
        self._current = 0
        self._closed = False
        # Kept apart until its input ends, as a receipt may be written before then.
        self._input_tally = Tally()
        self._hold([])

    def feed(self, inputs: Inputs) -> Turn:
        """Work for one turn. No inputs mean the end."""
        deadline, used = time.monotonic() + _TURN_SECONDS, 0
        for number, source in inputs:
            try:
                self._add(number, source)
            except BadSample as error:
                message = f"Input {number} ({repr(source)[:200]}): {error}"
                raise ChunkDataError(message) from error.__cause__
            used += 1
            if time.monotonic() > deadline:
                break
        if not inputs:
            self._commit()
        written, self._written = self._written, []
        return used, written

    def close(self) -> None:
        """From another thread: give up at the next item, as one input may take hours."""
        self._closed = True

    def _add(self, number: int, source: Any) -> None:
        ranges = self._receipt.inputs
        if self._plan.ordered and ranges and ranges[-1][1] != number:
            self._commit()  # An earlier run's files belong in between.
        self._current, earlier = number, len(self._items)
        for item in self._plan.work.items(source, self._input_tally):
            if self._closed:
                raise CancelledError
            self._kind.include(item.kind, number)
            if earlier and not self._fits(item):
                own = self._items[earlier:]
                del self._items[earlier:]
                self._commit()
                self._hold(own)
                earlier = 0
            if not self._fits(item):
                self._write_file()
            self._items.append(item)
            self._size += item.size
        ranges = self._receipt.inputs
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
        if self._input_tally:
            self._tally.add(self._input_tally)
            self._input_tally = Tally()
        if len(self._items) >= self._plan.most_samples or self._size >= self._plan.most_bytes:
            self._commit()

    def _hold(self, items: list[Item]) -> None:
        self._items, self._size = items, sum(item.size for item in items)

    def _fits(self, item: Item) -> bool:
        plan = self._plan
        return len(self._items) < plan.most_samples and self._size + item.size <= plan.most_bytes

    def _write_file(self) -> None:
        if not self._items:
            return
        receipt = self._receipt
        # Names sort in the order of the inputs, and no two receipts share a first input.
        first = receipt.inputs[0][0] if receipt.inputs else self._current
        stem = f"part-{first:010d}-{sum(part.samples > 0 for part in receipt.files):05d}"
        for part, data in self._plan.work.files(stem, self._items, self._kind.kind):
            self._plan.folder.put(part.name, data)
            receipt.files.append(part)
        receipt.tokens += sum(item.tokens for item in self._items)
        self._hold([])

    def _commit(self) -> None:
        receipt, tally = self._receipt, self._tally
        if not receipt.inputs:
            return
        self._write_file()
        receipt.left_out, receipt.changed = dict(tally.left_out), dict(tally.changed)
        receipt.examples = tally.examples
        receipt.kind = CommonKind(self._kind.kind, self._kind.source)
        self._plan.folder.put(receipt.name, msgspec.json.encode(receipt))
        self._written.append(receipt)
        self._receipt, self._tally = Receipt(), Tally()


class _PickledWriter:
    def __init__(self, plan: Plan) -> None:
        self._plan = dumps(plan)

    @cached_property
    def _writer(self) -> _Writer:
        try:
            return _Writer(pickle.loads(self._plan))
        except (AttributeError, ImportError) as error:
            raise ChunkDataError(
                f"A worker process cannot import the function ({error}), as happens to one from a "
                f"notebook or from under `if __name__ == '__main__':`. {_REMEDY}"
            ) from error

    def feed(self, inputs: Inputs) -> Turn:
        return self._writer.feed(inputs)


def check_pickles(plan: Plan, sample_input: Any) -> None:
    try:
        dumps((plan, sample_input))
    except Exception as error:  # pickling raises whatever the objects do
        raise ChunkDataError(
            f"Worker processes need the function and its inputs to pickle: {error}. {_REMEDY}"
        ) from error
