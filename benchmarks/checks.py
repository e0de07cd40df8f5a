"""Timing an epoch of packed batches, and checking it against an oracle that is not chunkdata.

Every batch adds to a sum of ids, which costs microseconds. Everyone pads with id 0, so the sum
must equal the oracle's. Some batches are kept, and checked token by token after the clock stops.
"""

import gc
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.inputs import EOS
from benchmarks.processes import Run, peak_megabytes

BATCH_SIZE, SEQ_LEN, PAD = 8, 2048, 0
Arrays = Mapping[str, NDArray[Any]]


class WrongResult(Exception):
    pass


class Oracle(NamedTuple):
    """An epoch must deliver the uint16 ids of this file so many times."""

    path: Path
    copies: int = 1

    @property
    def tokens(self) -> int:
        return self.path.stat().st_size // 2 * self.copies

    @property
    def id_sum(self) -> int:
        return int(np.fromfile(self.path, np.uint16).sum(dtype=np.int64)) * self.copies


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise WrongResult(f"{what}: found {repr(found)[:300]}, expected {repr(wanted)[:300]}.")


def copy_of(batch: Mapping[str, Any]) -> Arrays:
    return {name: tensor.numpy().copy() for name, tensor in batch.items()}


class Epoch(NamedTuple):
    first: float  # seconds to the first batch
    seconds: float
    steps: int
    id_sum: int
    kept: list[Arrays]


def drain(make_batches: Callable[[], Iterable[Any]]) -> Epoch:
    """The clock runs from before the files are opened to the last batch."""
    id_sum, steps, kept = 0, 0, []
    gc.collect()  # or the imports' first full collection falls to whoever runs longest
    start = first = end = time.perf_counter()
    for steps, batch in enumerate(make_batches(), 1):
        id_sum += int(batch["input_ids"].numpy().sum())
        if steps & (steps - 1) == 0:
            kept.append(copy_of(batch))
        end = time.perf_counter()
        first = end if steps == 1 else first
    return Epoch(first - start, end - start, steps, id_sum, kept)


def timed_epoch(make_batches: Callable[[], Iterable[Any]], oracle: Oracle) -> Run:
    epoch = drain(make_batches)
    peak = peak_megabytes()
    expect("The sum of all ids", epoch.id_sum, oracle.id_sum)
    check_batches(epoch.kept, oracle)
    positions = epoch.steps * epoch.kept[0]["input_ids"].size
    return {
        "speed": oracle.tokens / epoch.seconds / 1e6,
        "first": epoch.first,
        "seconds": epoch.seconds,
        "peak": peak,
        "padding": 100 * (1 - oracle.tokens / positions),
    }


def check_batches(batches: Sequence[Arrays], oracle: Oracle) -> None:
    """The first and last row of each: their tensors agree, and they start with real text."""
    corpus = oracle.path.read_bytes()
    for batch in batches:
        for row in (0, -1):
            ids = batch["input_ids"][row].tolist()
            if "labels" in batch:
                _check_row(ids, {name: each[row] for name, each in batch.items() if each.ndim > 1})
            start = np.trim_zeros(np.array(ids[: [*ids, EOS].index(EOS)], np.uint16), "b")
            expect("A row starts with text of the corpus", start.tobytes() in corpus, True)
        if "labels" in batch:
            targets = max(1, int((batch["labels"] != -100).sum()))
            if "num_items_in_batch" in batch:
                expect("num_items_in_batch", int(batch["num_items_in_batch"]), targets)


def _check_row(ids: list[int], row: Arrays) -> None:
    real = int(np.count_nonzero(row["segment_ids"]))
    expect("The padding", ids[real:], [PAD] * (len(ids) - real))
    labels, positions, segments = [], [], []
    position, segment = 0, 1
    for token in ids[:real]:
        labels.append(token if position else -100)
        positions.append(position)
        segments.append(segment)
        position, segment = (0, segment + 1) if token == EOS else (position + 1, segment)
    padding = len(ids) - real
    expect("labels", row["labels"].tolist(), labels + [-100] * padding)
    expect("position_ids", row["position_ids"].tolist(), [*positions, *range(padding)])
    expect("segment_ids", row["segment_ids"].tolist(), segments + [0] * padding)
