"""From a round's rows to this rank's batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from chunkdata.arrays import Ints, objects, slices_of
from chunkdata.errors import ChunkDataError
from chunkdata.hashing import Rngs
from chunkdata.loader.ledger import PADDING, PASSES, Ledger, Plan, sources_of
from chunkdata.loader.plan import Rules
from chunkdata.tasks.batch import Batch
from chunkdata.tasks.protocol import Rows, Task, items_of


@dataclass
class Delivery:
    batch: Any
    rows: int = 0
    origins: list[list[Any]] | None = None
    source_ids: list[int] | None = None
    ends_group: bool = True


@dataclass(frozen=True)
class Assembler:
    rules: Rules
    collate_fn: Callable[[list[Any]], Any] | None
    pin_memory: bool
    rank: int
    go_on: Callable[[], None]  # raises if the batches are no longer wanted

    def assemble(
        self, plan: Plan, tables: dict[int, Rows], ledger: Ledger
    ) -> tuple[list[Delivery], Ints]:
        """A delivery for each step, and this rank's counts `[step, source, count]`."""
        blend, steps = self.rules.blend, len(plan.makers)
        tasks = [dataset.task for dataset in blend.sources.values()]
        source_of = sources_of(plan.spans)
        counts = np.zeros((steps, len(tasks), PASSES), np.int64)
        for maker, rows in tables.items():
            places = rows.columns["place"]
            cells = plan.steps[places] * len(tasks) + source_of[plan.streams[places]]
            tables[maker] = rows.only(self._batch_order(places, cells, len(tasks)))
            # A row's counts lie in the same order, with the positions filled in place of padding.
            for column, values in enumerate([None, *rows.counts.T]):
                sums = np.bincount(cells, values, steps * len(tasks)).astype(np.int64)
                counts[:, :, column] += sums.reshape(steps, len(tasks))
        if blend.method == "parallel":
            tables, tasks = {0: self._join(plan, tables, tasks, ledger)} if tables else {}, [None]
        # Each source of "per_stream" has batches of its own; else the first task makes them all.
        makers = plan.makers * (blend.method == "per_stream")
        deliveries = [Delivery([]) for _ in makers]
        for maker in set(makers.tolist()):
            own_steps, task = np.flatnonzero(makers == maker), tasks[maker]
            if not (own := tables.get(maker)):
                own = task.no_rows() if task else Rows.of({"sample": objects([])})
            places = own.columns.get("place", own_steps[:0])
            sizes = np.bincount(plan.steps[places], minlength=steps)[own_steps].tolist()
            made = self._deliver(task, own, sizes, source_of[plan.streams[places]])
            for step, delivery in zip(own_steps.tolist(), made, strict=True):
                deliveries[step] = delivery
        padding = -counts[:, :, PADDING].sum(1)
        for step, each in enumerate(deliveries):
            padding[step] += each.batch["input_ids"].numel() if isinstance(each.batch, Batch) else 0
        counts[:, :, PADDING] = 0
        counts[np.arange(steps), plan.makers, PADDING] = np.maximum(padding, 0)
        return deliveries, counts

    def finish(self, deliveries: list[Delivery], targets: Ints, into_group: int) -> None:
        """Add what only all ranks together know: the targets of each batch's optimizer step."""
        shares = (np.maximum(targets, 1) / self.rules.ranks).astype(np.float32)
        for step, delivery in enumerate(deliveries):
            closes = (into_group + step + 1) % self.rules.accumulation_steps == 0
            delivery.ends_group = closes or step == len(deliveries) - 1
            if isinstance(delivery.batch, Batch):
                delivery.batch["num_items_in_batch"] = torch.from_numpy(shares[step, ...])

    def _batch_order(self, places: Ints, cells: Ints, sources: int) -> Ints:
        """The plan's. A plan by rank lists a step source by source, so those are interleaved."""
        if self.rules.streams or len(set((cells % sources).tolist())) == 1:
            return np.argsort(places)
        order = np.lexsort((places, cells))
        cells = cells[order]
        first, end = np.searchsorted(cells, cells), np.searchsorted(cells, cells, "right")
        within = (np.arange(len(cells)) - first + 0.5) / (end - first)
        return order[np.lexsort((within, cells // sources))]

    def _deliver(
        self, task: Task | None, rows: Rows, sizes: list[int], sources: Ints
    ) -> list[Delivery]:
        blend, batch_size, spans = self.rules.blend, self.rules.batch_size, slices_of(sizes)
        if task and not self.collate_fn:
            batches: list[Any] = task.batches(rows, sizes, batch_size)
        else:
            items = items_of(task, rows)
            batches = [self._collate(items[span]) for span in spans]
        deliveries = []
        for batch, size, span in zip(batches, sizes, spans, strict=True):
            delivery = Delivery(batch, size)
            # Filler rows come from nowhere.
            filler = batch_size - size if isinstance(batch, Batch) else 0
            if "origins" in rows.columns:
                delivery.origins = rows.columns["origins"][span].tolist() + [[]] * filler
                if isinstance(batch, Batch):
                    batch.origins = delivery.origins
            if blend.is_mixture and blend.method != "parallel":
                delivery.source_ids = sources[span].tolist() + [-1] * filler
                if isinstance(batch, Batch):
                    batch["source_ids"] = torch.from_numpy(np.array(delivery.source_ids))
            if self.pin_memory:
                delivery.batch = _pinned(batch)
            deliveries.append(delivery)
        return deliveries

    def _collate(self, samples: list[Any]) -> Any:
        self.go_on()
        if not samples:
            return []
        if self.collate_fn:
            return self.collate_fn(samples)
        try:
            return _collated(samples)
        except (TypeError, RuntimeError, KeyError) as error:
            raise ChunkDataError(
                f"torch's default collate cannot batch these samples ({type(error).__name__}: "
                f"{error}). Give the dataset a task, or pass collate_fn; collate_fn=list gives "
                "the samples as they are."
            ) from error

    def _join(
        self, plan: Plan, tables: dict[int, Rows], tasks: list[Task | None], ledger: Ledger
    ) -> Rows:
        """Make one row from each source's rows at the same place."""
        blend, places = self.rules.blend, tables[0].columns["place"]
        assert blend.join is not None
        steps = plan.steps[places]
        keys: list[Any] = [("row", n) for n in (ledger.drawn + places // len(tasks)).tolist()]
        if not self.rules.streams:
            within = np.arange(len(steps)) - np.searchsorted(steps, steps)
            pairs = zip((ledger.step + steps).tolist(), within.tolist(), strict=True)
            keys = [(self.rank, *pair) for pair in pairs]
        sources = list(tables.values())
        samples = zip(*map(items_of, tasks, sources), strict=True)
        joined = [
            blend.join(each, Rngs(blend.seed, ledger.epoch, *key))
            for each, key in zip(samples, keys, strict=True)
        ]
        columns = {"sample": objects(joined), "place": places}
        if "origins" in sources[0].columns:
            columns["origins"] = np.sum([rows.columns["origins"] for rows in sources], axis=0)
        return Rows.of(columns)


def _collated(values: list[Any]) -> Any:
    """As `default_collate`, which would first make a tensor of each array."""
    kinds = set(map(type, values))
    if kinds == {dict}:
        return {key: _collated([each[key] for each in values]) for key in values[0]}
    if kinds == {np.ndarray} and len({(each.dtype, each.shape) for each in values}) == 1:
        return torch.from_numpy(np.array(values))
    return default_collate(values)


def _pinned(value: Any) -> Any:
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if type(value) is dict:
        return {key: _pinned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_pinned, value))
    return value
