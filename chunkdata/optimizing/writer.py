"""A writer turns inputs into files, and receipts that say which inputs are safe.

A receipt is written after its files, and covers whole inputs only. So a new run redoes any input
that has no receipt, and the function need not give the same samples twice. For that, the samples
of an input that do not fit in the open file start a new one:

    inputs     a  b b  c c c c c c c  d  e e          chunk_size=4
    files     [a  b b][c c c c][c c c d][e e]
    receipts  [a, b  ][c, d            ][e  ]
"""

import time
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from chunkdata.errors import BadSample, ChunkDataError, require
from chunkdata.optimizing.storing import CommonKind, Item
from chunkdata.readers.folders.manifest import OutputFile
from chunkdata.readers.formats.optimized import ARRAY_KINDS, MIXED, Kind
from chunkdata.storage.folders import Folder
from chunkdata.tally import Tally

# A worker reports back this often, so that progress shows and other workers can take its inputs.
_TURN_SECONDS = 0.2
_SMALLEST_BATCH, _LARGEST_BATCH, _WANTED_BATCHES = 16_000, 500_000, 32


class Work(ABC):
    """What a job makes of its inputs."""

    @abstractmethod
    def items(self, given: Any, tally: Tally, /) -> Iterator[Item]:
        """The output for one input. Raises BadSample for a fault that the input should name."""

    def files(self, stem: str, items: list[Item], kind: Kind) -> list[tuple[OutputFile, bytes]]:
        """The files that hold the items, with their contents."""
        return [_arrow_file(stem, items, kind)]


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
class Assignment:
    """What each writer of a job is given."""

    work: Work
    folder: Folder
    most_bytes: float  # in a file
    most_samples: float
    ordered: bool


NumberedInputs = list[tuple[int, Any]]
Turn = tuple[int, list[Receipt]]  # how many inputs a writer used, and its new receipts


class Writer:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._kind = CommonKind()
        self._receipt, self._tally = Receipt(), Tally()
        self._written: list[Receipt] = []
        self._current = 0
        self._closed = False
        # Kept apart until its input ends, as a receipt may be written before then.
        self._input_tally = Tally()
        self._hold([])

    def take_turn(self, inputs: NumberedInputs) -> Turn:
        """Work for one turn. No inputs mean the end."""
        deadline, used = time.monotonic() + _TURN_SECONDS, 0
        for number, given in inputs:
            try:
                self._add(number, given)
            except BadSample as error:
                message = f"Input {number} ({repr(given)[:200]}): {error}"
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

    def _add(self, number: int, given: Any) -> None:
        ranges = self._receipt.inputs
        if self._assignment.ordered and ranges and ranges[-1][1] != number:
            self._commit()  # An earlier run's files belong in between.
        self._current, earlier = number, len(self._items)
        for item in self._assignment.work.items(given, self._input_tally):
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
        if (
            len(self._items) >= self._assignment.most_samples
            or self._size >= self._assignment.most_bytes
        ):
            self._commit()

    def _hold(self, items: list[Item]) -> None:
        self._items, self._size = items, sum(item.size for item in items)

    def _fits(self, item: Item) -> bool:
        assignment = self._assignment
        return (
            len(self._items) < assignment.most_samples
            and self._size + item.size <= assignment.most_bytes
        )

    def _write_file(self) -> None:
        if not self._items:
            return
        receipt = self._receipt
        # Names sort in the order of the inputs, and no two receipts share a first input.
        first = receipt.inputs[0][0] if receipt.inputs else self._current
        stem = f"part-{first:010d}-{sum(part.samples > 0 for part in receipt.files):05d}"
        for part, data in self._assignment.work.files(stem, self._items, self._kind.kind):
            self._assignment.folder.put(part.name, data)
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
        receipt.kind = CommonKind(self._kind.kind, self._kind.number)
        self._assignment.folder.put(receipt.name, msgspec.json.encode(receipt))
        self._written.append(receipt)
        self._receipt, self._tally = Receipt(), Tally()


def _arrow_file(stem: str, items: list[Item], kind: Kind) -> tuple[OutputFile, bytes]:
    """An Arrow IPC file, in record batches small enough for many to share the shuffle cache."""
    pa = require("pyarrow", "arrow", "Writing samples")
    schema, total = kind.schema(pa), sum(item.size for item in items)
    limit = min(max(total // _WANTED_BATCHES, _SMALLEST_BATCH), _LARGEST_BATCH)
    sink, spans = pa.BufferOutputStream(), []
    with pa.ipc.new_file(sink, schema) as writer:
        for values in _batched(items, limit):
            column = _column(pa, kind, values)
            columns = column.flatten() if kind.has_columns else [column]
            batch = pa.RecordBatch.from_arrays(columns, schema=schema)
            writer.write_batch(batch)
            size = pa.ipc.get_record_batch_size(batch)
            spans.append((sink.tell() - size, size, len(values)))
    data = sink.getvalue().to_pybytes()
    batches = [(at, size, rows, zlib.crc32(data[at : at + size])) for at, size, rows in spans]
    return OutputFile(f"{stem}.arrow", len(data), len(items), kind, batches), data


def _batched(items: list[Item], limit: int) -> Iterator[list[Any]]:
    """A batch holds the samples that end within the same stretch of `limit` bytes."""
    stretches = np.cumsum([item.size for item in items]) // limit
    cuts = np.flatnonzero(np.diff(stretches)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(items)]):
        yield [item.value for item in items[start:stop]]


def _column(pa: Any, kind: Kind, values: list[Any]) -> Any:
    if not kind.fields and kind.name not in ARRAY_KINDS:
        if kind.name == "list" and kind.dtype != MIXED:
            values = [packed and msgspec.msgpack.decode(packed) for packed in values]
        return pa.array(values, kind.arrow_type(pa))
    absent = [value is None for value in values]
    mask = pa.array(absent) if any(absent) else None
    if kind.fields:
        children = {
            key: _column(pa, child, [value and value[key] for value in values])
            for key, child in kind.fields.items()
        }
    else:
        shapes, data = zip(*(value or ((), b"") for value in values), strict=True)
        items = np.frombuffer(b"".join(data), kind.carrier)
        edges = pa.array(np.cumsum([0, *map(len, data)]) // items.itemsize, pa.int32())
        if kind.ndim == 1:
            return pa.ListArray.from_arrays(edges, pa.array(items), mask=mask)
        children = {
            "shape": pa.array(shapes, pa.list_(pa.int64())),
            "values": pa.ListArray.from_arrays(edges, pa.array(items)),
        }
    return pa.StructArray.from_arrays(list(children.values()), list(children), mask=mask)
