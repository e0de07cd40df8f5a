"""One worker's part of a job: inputs to files, and receipts that say which inputs are safe.

A receipt is written after its files, and covers whole inputs only. So a new run redoes any input
that has no receipt, and the function need not give the same samples twice. For that, the samples
of an input that do not fit in the open file start a new one:

    inputs     a  b b  c c c c c c c  d  e e          chunk_size=4
    files     [a  b b][c c c c][c c c d][e e]
    receipts  [a, b  ][c, d            ][e  ]
"""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from chunkdata.common.tally import Tally
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.optimizing.storing import CommonKind, Item
from chunkdata.readers.optimized import Kind, Part
from chunkdata.storage.folders import Folder

# A worker reports back this often, so that progress shows and other workers can take its inputs.
_TURN_SECONDS = 0.2


class Work(ABC):
    """What a job makes of its inputs."""

    @abstractmethod
    def items(self, source: Any, tally: Tally) -> Iterator[Item]:
        """The output for one input. Raises BadSample for a fault that the input should name."""

    @abstractmethod
    def files(self, stem: str, items: list[Item], kind: Kind) -> list[tuple[Part, bytes]]:
        """The files that hold the items, with their contents."""


@dataclass
class Receipt:
    inputs: list[list[int]] = field(default_factory=list)  # ranges: [first, end]
    files: list[Part] = field(default_factory=list)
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


class Writer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._kind = CommonKind()
        self._receipt, self._tally = Receipt(), Tally()
        self._written: list[Receipt] = []
        self._current = 0
        # Kept apart until its input ends, as a receipt may be written before then.
        self._input_tally = Tally()
        self._hold([])

    def feed(self, inputs: list[tuple[int, Any]]) -> tuple[int, list[Receipt]]:
        """Work for one turn; no inputs mean the end. Gives the inputs used, and new receipts."""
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

    def _add(self, number: int, source: Any) -> None:
        ranges = self._receipt.inputs
        if self._plan.ordered and ranges and ranges[-1][1] != number:
            self._commit()  # An earlier run's files belong in between.
        self._current, earlier = number, len(self._items)
        for item in self._plan.work.items(source, self._input_tally):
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
