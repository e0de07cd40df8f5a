"""From a round's rows to this rank's batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from chunkdata.arrays import Floats, Ints, objects, offsets_of, slices_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.tensors import LateBatches
from chunkdata.errors import ChunkDataError
from chunkdata.giving_way import small_calls
from chunkdata.loader.ledger import STEP_TOTALS, Ledger, Plan, Total
from chunkdata.loader.rules import Rules
from chunkdata.randomness import Rngs
from chunkdata.tasks.protocol import Task, items_of
from chunkdata.tasks.rows import FILLED, SAMPLES, TARGETS, TOKENS, Rows

# The ledger's totals that add up a column of `Rows.counts`.
_SUMMED = {Total.SAMPLES: SAMPLES, Total.TOKENS: TOKENS, Total.TARGETS: TARGETS}

# What a source's task or the collate_fn has made for its steps.
Collated = list[Any] | LateBatches


class Provenance(NamedTuple):
    """Where this rank's rows of a round came from. Step i has those from `bounds[i]` on."""

    bounds: Ints
    fillers: Ints  # the rows after those of each step, which come from nowhere
    closes: list[bool]  # whether each step ends its optimizer step
    sources: Ints
    origins: NDArray[Any] | None

    @classmethod
    def of_no_batch(cls, closes: bool) -> "Provenance":
        zeros = np.zeros(2, np.int64)
        return cls(zeros, zeros, [closes], zeros, None)

    def source_ids(self, step: int) -> list[int]:
        own: list[int] = self.sources[self.bounds[step] : self.bounds[step + 1]].tolist()
        return own + [-1] * int(self.fillers[step])

    def origins_of(self, step: int) -> list[list[Any]]:
        if self.origins is None:
            return []
        own: list[list[Any]] = self.origins[self.bounds[step] : self.bounds[step + 1]].tolist()
        return own + [[] for _ in range(self.fillers[step])]


class Batches:
    """This rank's batches of a round. Each gets its last touches as it is handed out."""

    _counts: NDArray[np.float32]

    def __init__(
        self,
        places: list[tuple[Collated, int, bool]],
        provenance: Provenance,
        has_ids: bool,
        pins: bool,
    ) -> None:
        """Each step's place says where its batch is, and whether a task has made it."""
        self._places, self.provenance, self._has_ids, self._pins = places, provenance, has_ids, pins
        self._is_labelled = has_ids or provenance.origins is not None

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, step: int) -> Any:
        small_calls.give_way()
        made, index, is_ours = self._places[step]
        batch = made[index]
        if is_ours and isinstance(batch, Batch):
            count = torch.from_numpy(self._counts[step, ...])
            batch["num_items_in_batch"] = count.pin_memory() if self._pins else count
        if self._is_labelled and isinstance(batch, Batch):
            if self.provenance.origins is not None:
                batch.origins = self.provenance.origins_of(step)
            if self._has_ids and "source_ids" not in batch:
                ids = torch.from_numpy(np.array(self.provenance.source_ids(step), np.int64))
                batch["source_ids"] = ids.pin_memory() if self._pins else ids
        return batch

    def weigh(self, targets: Ints) -> Floats:
        """Each batch's sum of weights, or its number of `targets` if they have none."""
        sums = targets.astype(np.float64)
        for step, (made, index, _) in enumerate(self._places):
            if isinstance(made, LateBatches) and (total := made.total_weight(index)) is not None:
                sums[step] = total
        return sums

    def set_targets(self, targets: Ints | Floats, ranks: int) -> None:
        """What only all ranks together know: the targets of each batch's optimizer step."""
        self._counts = (np.where(targets > 0, targets, 1) / ranks).astype(np.float32)

    @property
    def has_empty_list(self) -> bool:
        empty = np.flatnonzero(np.diff(self.provenance.bounds) == 0).tolist()
        return not all(self._places[step][2] for step in empty)


@dataclass(frozen=True)
class Assembler:
    rules: Rules
    collate_fn: Callable[[list[Any]], Any] | None
    pin_memory: bool
    go_on: Callable[[], None]  # raises if the batches are no longer wanted

    @property
    def shows_samples(self) -> bool:
        """To the user's code, which then makes a round's batches at once."""
        return bool(self.collate_fn or self.rules.blend.join)

    def assemble(self, plan: Plan, tables: dict[int, Rows], ledger: Ledger) -> tuple[Batches, Ints]:
        """The batches, and this rank's counts `[step, source, total]`."""
        blend, steps = self.rules.blend, len(plan.makers)
        tasks = [dataset.task for dataset in blend.datasets]
        with small_calls:
            counts, filled = _counted(plan, tables.values(), len(tasks))
            tables = {
                maker: rows.only(np.argsort(rows.columns["place"])).real()
                for maker, rows in tables.items()
            }
        if blend.join:
            tables, tasks = {0: self._join(tables, tasks, ledger)} if tables else {}, [None]

        mine, origins = _in_order(list(tables.values()))
        sizes, made = np.bincount(plan.steps[mine], minlength=steps), dict[int, Collated]()
        indices, positions = np.zeros((2, steps), np.int64)
        is_ours = np.array([bool(task and not self.collate_fn) for task in tasks])[plan.makers]
        fillers = (self.rules.batch_size - sizes) * is_ours
        for maker in set(plan.makers.tolist()):
            own = np.flatnonzero(plan.makers == maker)
            made[maker] = self._make(tasks[maker], tables.get(maker), sizes[own].tolist())
            indices[own], positions[own] = np.arange(len(own)), _positions(made[maker])
            if isinstance(batches := made[maker], list):
                fillers[own] *= [isinstance(batch, Batch) for batch in batches]
        counts[np.arange(steps), plan.makers, Total.PADDING] = np.maximum(positions - filled, 0)

        closes = (np.diff(plan.groups, append=-1) != 0).tolist()
        sources = plan.sources_of(mine)
        provenance = Provenance(offsets_of(sizes), fillers, closes, sources, origins)
        columns = map(made.__getitem__, plan.makers.tolist()), indices.tolist(), is_ours.tolist()
        where = [*zip(*columns, strict=True)]
        return Batches(where, provenance, blend.has_source_ids, self.pin_memory), counts

    def _make(self, task: Task | None, rows: Rows | None, sizes: list[int]) -> Collated:
        if rows is None:
            rows = task.no_rows() if task else Rows.of({"sample": objects([])})
        made: Collated
        if task and not self.collate_fn:
            made = task.batches(rows, sizes, self.rules.batch_size)
        else:
            items = items_of(task, rows)
            made = [self._collate(items[span]) for span in slices_of(sizes)]
        if isinstance(made, LateBatches):
            made.pins = self.pin_memory
            return made
        return [*map(_pinned, made)] if self.pin_memory else made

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

    def _join(self, tables: dict[int, Rows], tasks: list[Task | None], ledger: Ledger) -> Rows:
        """Make one row from each source's rows at the same place."""
        blend, places = self.rules.blend, tables[0].columns["place"]
        assert blend.join is not None
        sources, numbers = list(tables.values()), (ledger.drawn + places // len(tasks)).tolist()
        samples = zip(*map(items_of, tasks, sources), strict=True)
        joined = [
            blend.join(each, Rngs(blend.seed, ledger.epoch, "row", number))
            for each, number in zip(samples, numbers, strict=True)
        ]
        columns = {"sample": objects(joined), "place": places}
        if "origins" in sources[0].columns:
            columns["origins"] = np.sum([rows.columns["origins"] for rows in sources], axis=0)
        return Rows.of(columns)


def _counted(plan: Plan, tables: Iterable[Rows], sources: int) -> tuple[Ints, Ints]:
    """The totals of these rows but for their padding, and the positions they fill in each step."""
    steps = len(plan.makers)
    counts, filled = np.zeros((steps * sources, STEP_TOTALS), np.int64), np.zeros(steps, np.int64)
    for rows in tables:
        places = rows.columns["place"]
        own_steps = plan.steps[places]
        cells = own_steps * sources + plan.sources_of(places)
        counts[:, Total.ROWS] += np.bincount(cells, minlength=len(counts))
        for total, column in _SUMMED.items():
            sums = np.bincount(cells, rows.counts[:, column], len(counts))
            counts[:, total] += sums.astype(np.int64)
        filled += np.bincount(own_steps, rows.counts[:, FILLED].clip(0), steps).astype(np.int64)
    return counts.reshape(steps, sources, STEP_TOTALS), filled


def _in_order(tables: list[Rows]) -> tuple[Ints, NDArray[Any] | None]:
    """The places of all these rows in their plan, and their origins."""
    places = np.concatenate([np.zeros(0, np.int64), *(rows.columns["place"] for rows in tables)])
    order = places.argsort(kind="stable")
    origins = [rows.columns["origins"] for rows in tables if "origins" in rows.columns]
    return places[order], np.concatenate(origins)[order] if origins else None


def _positions(made: Collated) -> Ints | list[int]:
    """Of each batch: its tokens and its padding."""
    if isinstance(made, LateBatches):
        return made.positions
    has_ids = (isinstance(batch, Batch) and "input_ids" in batch for batch in made)
    return [
        batch["input_ids"].numel() if has else 0 for batch, has in zip(made, has_ids, strict=True)
    ]


def _collated(values: list[Any]) -> Any:
    """As `default_collate`, which would first make a tensor of each array."""
    kinds = set(map(type, values))
    if kinds == {dict}:
        return {key: _collated([each[key] for each in values]) for key in values[0]}
    if kinds == {np.ndarray} and len({(each.dtype, each.shape) for each in values}) == 1:
        return torch.from_numpy(np.array(values))
    return default_collate(values)


def _pinned(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.pin_memory() if value.is_cpu else value
    if isinstance(value, Batch):
        return value.map(_pinned)
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if type(value) is dict:
        return {key: _pinned(item) for key, item in value.items()}
    # A list of ids may be long, and holds no tensor.
    if type(value) in (list, tuple) and not set(map(type, value)) <= {int, float, str, bytes}:
        return type(value)(map(_pinned, value))
    return value
