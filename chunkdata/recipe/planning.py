"""The course of a run, worked out before or while it runs from the size of each source's pass."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from threading import Event
from typing import Any

import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped]

from chunkdata.arguments import check_int, suggest
from chunkdata.data.mixing import empty_source
from chunkdata.errors import warn
from chunkdata.loader.counting import Change, Stretch, count_steps, stretches
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.loader import ChunkLoader, engine_of
from chunkdata.processes import usable_cores
from chunkdata.readers.subset import held_out_share
from chunkdata.recipe.loading import load_recipe
from chunkdata.recipe.run_plan import (
    Draw,
    Moment,
    Period,
    PhasePlan,
    RunPlan,
    SourcePlan,
    WeightChange,
)
from chunkdata.recipe.sources import ACCESS
from chunkdata.reporting import abbreviated
from chunkdata.stream.estimating import Volume, count_rows, estimate_rows
from chunkdata.stream.geometry import Division, Sizing
from chunkdata.stream.source import Source

# Decompressing is cheap next to tokenizing, so the sample is spread over 20 times its size.
_REACH = 20
_OPTIONS = "global_batch", "batch_size", "ranks", "exact"


def plan(
    recipe_or_loader: str | os.PathLike[str] | ChunkLoader,
    *,
    global_batch: int | None = None,
    batch_size: int | None = None,
    ranks: int | None = None,
    exact: bool = False,
    **access: Any,
) -> RunPlan:
    """The tokens, steps and passes of a run. For a loader, of its epoch as it has been steered.

    It needs no other rank, and a loader stays as it is.

    Args:
        global_batch: The rows of an optimizer step, in phases that do not say. By default the
            loader's, or `ranks` times `batch_size`.
        batch_size, ranks: For each phase's accumulation. By default the loader's.
        exact: Tokenize everything, in place of a sample of each large source.
        access: For a recipe's remote files, such as `storage_options`.
    """
    is_loader = isinstance(recipe_or_loader, ChunkLoader)
    if unknown := access.keys() - (() if is_loader else ACCESS):
        raise TypeError(f"plan has no option {min(unknown)!r}. {suggest(min(unknown), _OPTIONS)}")
    if isinstance(recipe_or_loader, str | os.PathLike):
        loader = load_recipe(recipe_or_loader, batch_size=1, distributed=False, **access)
    elif not isinstance(recipe_or_loader, ChunkLoader):
        kind = type(recipe_or_loader).__name__
        raise ValueError(f"plan takes the path of a recipe or a ChunkLoader, not a {kind}.")
    else:
        loader = recipe_or_loader
        ranks = loader.num_replicas if ranks is None else ranks
        if global_batch is None:
            batch_size = loader.batch_size if batch_size is None else batch_size
            global_batch = ranks * batch_size * loader.accumulation_steps
    planner = _Planner(loader, global_batch, batch_size, 1 if ranks is None else ranks, exact)
    made = planner.plan()
    if made.ends_early:
        warn(
            f"The run ends after about {abbreviated(made.tokens)} of its "
            f"{abbreviated(engine_of(loader).blend.phase_ends[-1])} tokens: every source of a "
            "phase reaches its max_passes. Raise one, or add data."
        )
    return made


class _Planner:
    def __init__(
        self, loader: ChunkLoader, rows: int | None, size: int | None, ranks: int, exact: bool
    ) -> None:
        engine = engine_of(loader)
        self._edition, self._exact, blend = engine.edition, exact, engine.blend
        self._ledger = ledger = engine.ledger_of_run()
        self._names = list(blend.sources)
        if loader.task is None or not all(dataset.task for dataset in blend.datasets):
            raise ValueError("plan counts tokens, so it needs a task. Use loader.estimate_steps().")
        if blend.schedule:
            raise ValueError("plan cannot know what a function for weights will give. Use phases.")
        self._knows_batch, self._knows_ranks = bool(rows or size), bool(size)
        ranks, size, accumulation = _shape(rows, size, ranks)
        steered = engine.rules(ledger)
        self._rules = steered._replace(
            blend=replace(blend, peaks=steered.blend.peaks),
            ranks=ranks,
            batch_size=size,
            accumulation_steps=accumulation,
        )

        log = ledger.steering.weights
        changes = zip(log.steps.tolist(), log.phases.tolist(), log.shares(self._names), strict=True)
        # Those of an earlier epoch have ended with their phase, if they had one.
        first = ledger.first_group if blend.phase_ends else 0
        self._changes = [Change(*each) for each in changes if each[0] >= first]

    def plan(self) -> RunPlan:
        blend, sizes = self._rules.blend, self._measure()
        rows = {length: [size.rows for size in own] for length, own in sizes.items()}
        first = self._ledger.first_group
        changes = [each._replace(step=each.step - first) for each in self._changes]
        course = []
        for stretch in stretches(self._rules, rows.__getitem__, changes):
            course.append(stretch)
            if stretch.runs_dry and blend.ends_with_first:
                break

        phases = list(self._phases(course, rows[blend.seq_len]))
        steps = [each.steps for each in phases]
        batches, tokens = {each.global_batch for each in phases}, course[-1].stop
        return RunPlan(
            exact=self._exact,
            seq_len=blend.seq_len,
            tokens=tokens,
            global_batch=batches.pop() if len(batches) == 1 else None,
            steps=None if None in steps else sum(filter(None, steps)),
            ends_early=bool(blend.phase_ends) and tokens < blend.phase_ends[-1],
            sources={
                name: self._source(number, sizes[blend.seq_len][number], course)
                for number, name in enumerate(self._names)
            },
            phases=phases,
            weight_changes=[
                WeightChange(each.step, self._by_name(each.shares) if each.shares.any() else {})
                for each in self._changes
            ],
            mixture=[Period(each.start, each.stop, self._by_name(each.shares)) for each in course],
        )

    def _measure(self) -> dict[int, list[Volume]]:
        """By `seq_len`, a pass over each source. Those that are not read at a length count 0."""
        blend, steering = self._rules.blend, self._ledger.steering
        wanted = {blend.seq_len: np.ones(len(self._names), bool)}
        for phase, shape in enumerate(blend.shapes):
            steered = [each.shares for each in self._changes if each.phase == phase]
            length = shape.seq_len or blend.seq_len
            wanted[length] = wanted.get(length, False) | np.any([blend.table[phase], *steered], 0)
        passes: dict[tuple[int, int], tuple[Source, Sizing]] = {}
        for length, is_read in wanted.items():
            datasets = self._edition.at_length(length).blend.sources
            sources = [self._edition.source(*each, steering) for each in datasets.items()]
            pairs = list(zip(sources, self._rules.sizings(sources), strict=True))
            passes |= {(length, n): pairs[n] for n in np.flatnonzero(is_read).tolist()}
        sizes = {length: [Volume(0, 0)] * len(self._names) for length in wanted}
        measured = _sizes(list(passes.values()), self._ledger.epoch, self._exact)
        for (length, number), size in zip(passes, measured, strict=True):
            if not size.rows:
                raise empty_source(self._names[number])
            sizes[length][number] = size
        return sizes

    def _phases(self, course: list[Stretch], rows: list[int]) -> Iterator[PhasePlan]:
        blend, last = self._rules.blend, course[-1]
        total = last.steps_so_far
        if not blend.cycles:  # The last steps follow rules of their own.
            whole = self._rules._replace(
                ranks=1, batch_size=self._rules.global_batch, accumulation_steps=1
            )
            total = count_steps(whole, rows, Ledger.fresh(len(rows), 0))
        starts = [0, *blend.phase_ends[:-1]]
        # A phase that the step before it has passed over begins, and ends, where the next does.
        firsts = [
            next((each.step_at(0) for each in course if each.phase >= phase), total)
            for phase in range(len(starts))
        ]
        for phase, (first, stop) in enumerate(zip(firsts, [*firsts[1:], total], strict=True)):
            own = [each for each in course if each.phase == phase]
            stage = self._rules.in_stage(starts[phase])
            draws = {name: _draw(own, number) for number, name in enumerate(self._names)}
            has_batch = self._has_batch(phase)
            yield PhasePlan(
                tokens=own[-1].stop - own[0].start if own else 0,
                rows=round(sum(each.rows for each in own)),
                seq_len=stage.seq_len,
                global_batch=stage.global_batch if has_batch else None,
                first_step=self._step(first, phase - 1 if blend.shapes else phase),
                steps=stop - first if self._step(first, phase) is not None else None,
                batch_size=stage.batch_size if self._knows_ranks else None,
                accumulation_steps=stage.accumulation_steps if self._knows_ranks else None,
                sources={name: draw for name, draw in draws.items() if draw.drawn},
            )

    def _source(self, number: int, size: Volume, course: list[Stretch]) -> SourcePlan:
        blend, name = self._rules.blend, self._names[number]
        dataset, limit, draw = blend.sources[name], blend.most_passes[number], _draw(course, number)
        assert dataset.task is not None
        dry = (
            Moment(each.stop, self._step(each.step_at(each.rows), each.phase), each.phase + 1)
            for each in course
            if number in each.runs_dry
        )
        return SourcePlan(
            tokens=size.tokens,
            rows=size.rows,
            drawn=draw.drawn,
            passes=draw.passes,
            max_passes=limit if limit < math.inf else None,
            runs_dry=next(dry, None),
            validation=held_out_share(dataset.chunk_reader),
            excluded=sum(map(len, self._ledger.steering.excluded(name))),
            fim_rate=dataset.task.settings().get("fim_rate", 0.0),
        )

    def _has_batch(self, phase: int) -> bool:
        shapes = self._rules.blend.shapes
        return self._knows_batch or bool(shapes and shapes[phase].global_batch)

    def _step(self, in_epoch: int, phase: int) -> int | None:
        """Over all epochs, if the global batch is known up to this phase."""
        is_known = all(map(self._has_batch, range(phase + 1)))
        return self._ledger.first_group + in_epoch if is_known else None

    def _by_name(self, shares: Any) -> dict[str, float]:
        return dict(zip(self._names, shares.tolist(), strict=True))


def _shape(rows: int | None, size: int | None, ranks: int) -> tuple[int, int, int]:
    """Ranks, batch size and accumulation, with stand-ins for what is not given."""
    ranks = check_int("ranks", ranks)
    rows = None if rows is None else check_int("global_batch", rows)
    if size is None:
        return 1, rows or 1, 1
    accumulation, rest = divmod(rows or ranks * size, ranks * check_int("batch_size", size))
    if rest:
        raise ValueError(
            f"global_batch={rows} is no multiple of ranks={ranks} times batch_size={size}. Change "
            "one, or give the phases a global_batch, which may be any number."
        )
    return ranks, size, accumulation


def _draw(course: list[Stretch], source: int) -> Draw:
    tokens = sum((each.stop - each.start) * each.shares[source] for each in course)
    return Draw(round(tokens), round(float(sum(each.passes[source] for each in course)), 4))


def _sizes(passes: list[tuple[Source, Sizing]], epoch: int, exact: bool) -> list[Volume]:
    stored = sum(source.reader.size for source, _ in passes)
    # It appears only on a terminal, and only if the work takes a while.
    bar = tqdm(None, "Counting", stored, False, unit="B", unit_scale=True, delay=1, disable=None)
    has_ended = Event()

    def advance(stored: float) -> None:
        if has_ended.is_set():  # Or Ctrl-C would wait for whole streams.
            raise CancelledError
        bar.update(stored)

    def measure(source: Source, division: Division, stream: int) -> Volume:
        if exact:
            return count_rows(source, division, epoch, [stream], advance)
        size = estimate_rows(source, division, epoch, _REACH)
        advance(source.reader.size)
        return size

    pool = ThreadPoolExecutor(usable_cores())
    try:
        divisions = pool.map(lambda each: Source.division(*each), passes)
        jobs = [
            [pool.submit(measure, source, each, n) for n in range(each.streams if exact else 1)]
            for (source, _), each in zip(passes, divisions, strict=True)
        ]
        return [Volume.total([job.result() for job in own]) for own in jobs]
    finally:
        has_ended.set()
        pool.shutdown(wait=False, cancel_futures=True)
        bar.close()
