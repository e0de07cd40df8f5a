"""From a round's rows to this rank's batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from chunkdata.common.arrays import Ints, objects, slices_of
from chunkdata.common.seeding import Rngs
from chunkdata.errors import ChunkDataError
from chunkdata.loading.supply import Part
from chunkdata.mixing.blend import Blend
from chunkdata.tasks.batch import Batch
from chunkdata.tasks.protocol import Task, items_of
from chunkdata.tasks.rows import FILLED, SAMPLES, TARGETS, TOKENS, Rows

# The columns of a round's totals.
STEP_TOTAL, SAMPLE_TOTAL, TOKEN_TOTAL, PADDING_TOTAL, TARGET_TOTAL = range(5)


@dataclass
class Delivery:
    batch: Any
    rows: int = 0
    origins: list[list[Any]] | None = None
    source_ids: list[int] | None = None
    ends_group: bool = True


@dataclass(frozen=True)
class Assembler:
    blend: Blend
    batch_size: int
    collate_fn: Callable[[list[Any]], Any] | None
    pin_memory: bool
    rank: int

    def assemble(
        self, parts: list[Part], step_sources: list[int], epoch: int, first_step: int
    ) -> tuple[list[Delivery], Ints]:
        """A delivery for each step of a round, and this rank's totals for each."""
        tasks = [dataset.task for dataset in self.blend.sources.values()]
        totals = np.zeros((len(step_sources), 5), np.int64)
        if parts:
            counts = np.concatenate([rows.counts for part in parts for rows in part.rows])
            row_steps = np.concatenate([part.steps for part in parts])
            for total, count in enumerate((SAMPLES, TOKENS, FILLED, TARGETS), SAMPLE_TOTAL):
                totals[:, total] = np.bincount(row_steps, counts[:, count], len(totals))
            totals[:, PADDING_TOTAL] *= -1  # minus the filled positions; batches add all of theirs
        if self.blend.method == "parallel":
            parts, tasks = self._join(parts, tasks, epoch, first_step), [None]
        # Each source of "per_stream" has batches of its own; else the first task makes them all.
        apart = self.blend.method == "per_stream"
        makers = np.array(step_sources if apart else [0] * len(step_sources))
        deliveries = [Delivery([]) for _ in step_sources]
        for maker in set(makers.tolist()):
            steps = np.flatnonzero(makers == maker)
            chosen = [part for part in parts if part.source == maker or not apart]
            made = self._deliver(tasks[maker], chosen, steps)
            for step, delivery in zip(steps.tolist(), made, strict=True):
                deliveries[step] = delivery
        totals[:, PADDING_TOTAL] += np.array(
            [
                each.batch["input_ids"].numel() if isinstance(each.batch, Batch) else 0
                for each in deliveries
            ],
            np.int64,
        )
        return deliveries, np.maximum(totals, 0)

    def _deliver(self, task: Task | None, parts: list[Part], steps: Ints) -> list[Delivery]:
        rows, row_steps, sources = _in_batch_order(parts)
        if rows is None:
            rows = task.no_rows() if task else Rows.of({"sample": objects([])})
        sizes = np.bincount(row_steps, minlength=steps[-1] + 1)[steps].tolist()
        spans = slices_of(sizes)
        if task and not self.collate_fn:
            batches: list[Any] = task.batches(rows, sizes, self.batch_size)
        else:
            items = items_of(task, rows)
            batches = [self._collate(items[span]) for span in spans]
        deliveries = []
        for batch, size, span in zip(batches, sizes, spans, strict=True):
            delivery = Delivery(batch, size)
            # Filler rows come from nowhere.
            filler = self.batch_size - size if isinstance(batch, Batch) else 0
            if "origins" in rows.columns:
                delivery.origins = rows.columns["origins"][span].tolist() + [[]] * filler
                if isinstance(batch, Batch):
                    batch.origins = delivery.origins
            if self.blend.is_mixture and self.blend.method != "parallel":
                delivery.source_ids = sources[span].tolist() + [-1] * filler
                if isinstance(batch, Batch):
                    batch["source_ids"] = torch.from_numpy(np.array(delivery.source_ids))
            if self.pin_memory:
                delivery.batch = _pinned(batch)
            deliveries.append(delivery)
        return deliveries

    def _collate(self, samples: list[Any]) -> Any:
        if not samples:
            return []
        if self.collate_fn:
            return self.collate_fn(samples)
        try:
            return default_collate(samples)
        except (TypeError, RuntimeError, KeyError) as error:
            raise ChunkDataError(
                f"torch's default collate cannot batch these samples ({type(error).__name__}: "
                f"{error}). Give the dataset a task, or pass collate_fn; collate_fn=list gives "
                "the samples as they are."
            ) from error

    def _join(
        self, parts: list[Part], tasks: list[Task | None], epoch: int, first_step: int
    ) -> list[Part]:
        """Make one row from each source's rows at the same place."""
        tables = [
            _in_batch_order([part for part in parts if part.source == source])
            for source in range(len(tasks))
        ]
        steps, sources = tables[0][1], [rows for rows, _, _ in tables if rows is not None]
        if not sources:
            return []
        assert self.blend.join is not None
        places = np.arange(len(steps)) - np.searchsorted(steps, steps)
        keys = zip((first_step + steps).tolist(), places.tolist(), strict=True)
        joined = [
            self.blend.join(samples, Rngs(self.blend.seed, epoch, self.rank, *key))
            for samples, key in zip(
                zip(*map(items_of, tasks, sources), strict=True), keys, strict=True
            )
        ]
        columns = {"sample": objects(joined)}
        if "origins" in sources[0].columns:
            columns["origins"] = np.sum([rows.columns["origins"] for rows in sources], axis=0)
        return [Part(0, steps, [Rows.of(columns)])]


def _in_batch_order(parts: list[Part]) -> tuple[Rows | None, Ints, Ints]:
    """The rows with their steps and sources. Within a step, the sources are interleaved."""
    if not parts:
        return None, np.zeros(0, np.int64), np.zeros(0, np.int64)
    rows = Rows.concatenate([rows for part in parts for rows in part.rows])
    steps = np.concatenate([part.steps for part in parts])
    sources = np.repeat([part.source for part in parts], [len(part.steps) for part in parts])
    if len({part.source for part in parts}) == 1:
        return rows, steps, sources
    cells = steps * (sources.max() + 1) + sources
    order = np.argsort(cells, kind="stable")
    cells = cells[order]
    first, end = np.searchsorted(cells, cells), np.searchsorted(cells, cells, "right")
    order = order[np.lexsort(((np.arange(len(cells)) - first + 0.5) / (end - first), steps[order]))]
    return rows[order], steps[order], sources[order]


def _pinned(value: Any) -> Any:
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if type(value) is dict:
        return {key: _pinned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_pinned, value))
    return value
