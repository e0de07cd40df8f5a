"""Running a loader's past again, in one process, on copies of its datasets.

A replay begins at the nearest state before its step. Whether the run went on from there as the
loader would now, only the next state can tell, so the replay is held against that one.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

from chunkdata.data.blend import Blend
from chunkdata.data.mixing import MixedDataset, blend_of
from chunkdata.errors import ChunkDataError, check_int, warn
from chunkdata.loader.counting import stages
from chunkdata.loader.ledger import Ledger, Pass
from chunkdata.loader.loader import ChunkLoader, engine_of
from chunkdata.loader.state import Setup
from chunkdata.loader.steering import Steering
from chunkdata.processes import SharedInt
from chunkdata.stream.geometry import Division
from chunkdata.stream.position import ALGORITHM
from chunkdata.stream.source import Part
from chunkdata.tasks.protocol import Task
from chunkdata.tracing.states import Saved

_QUIET_SECONDS = 3

# A row's source, the row, and the origins of its documents.
Row = tuple[int, Any, list[Any]]


class Replay:
    _outdated: Setup | None = None  # of the state that it began at, if that had to adapt
    _knows_exclusions = False  # from a state after the step, which says when each began

    def __init__(
        self,
        loader: ChunkLoader,
        states: list[Saved],
        step: int,
        global_batch: int | None,
        adapt: bool,
    ) -> None:
        if not isinstance(loader, ChunkLoader):
            raise ValueError(f"Only a ChunkLoader can be traced, not a {type(loader).__name__}.")
        if global_batch is None:
            global_batch = loader.num_replicas * loader.batch_size * loader.accumulation_steps
        self.rows = check_int("global_batch", global_batch)
        self.blend, self._streams = blend_of(loader.dataset), loader.streams
        if (named := [each.global_batch for each in self.blend.shapes]) and all(named):
            self.rows = max(named)
        own = Saved("the loader's own state", *engine_of(loader).saved())
        states = _of_this_run(states, own)
        states = [*states, own] if own.step else states
        # A state holds all that was steered before it. Those in a folder may be of a run that was
        # given up, so the loader's own comes first.
        latest = max(states or [own], key=lambda each: (each.step, len(each.ledger.steering.steps)))
        latest = own if own.step > step or own.step == latest.step else latest
        self.steering = latest.ledger.steering
        # A run that chose its own streams did so by its first number of ranks.
        chosen = next((each.ledger for each in states if each.ledger.streams), own.ledger)
        chosen = own.ledger if loader.streams else chosen
        rules = engine_of(loader).rules(replace(chosen, steering=Steering()))
        self.rules = rules._replace(ranks=1, batch_size=self.rows, accumulation_steps=1)
        own = own._replace(ledger=replace(own.ledger, streams=self.rules.streams))
        # A loop may have cut an epoch short, so only a state can say where its own began.
        starts = [_start_of_epoch(each.ledger, own) for each in states if each.ledger.epoch]
        starts = [each for each in starts if each.step <= step]
        starts = [each for each in starts if not any(each.step <= s.step <= step for s in states)]
        self._states = sorted([*states, *starts], key=lambda each: each.step)
        self._before = [each for each in self._states if each.step <= step]
        self._refuse_earlier_release(step, adapt)
        with suppress(ChunkDataError):  # `check` reports a state that does not fit.
            self.steering = ledger_of(self._restored(latest)[0]).steering
        self._knows_exclusions = step < latest.step
        if self._before:
            nearest = self._before[-1].step
            self._begin_at([each for each in self._before if each.step == nearest], adapt)
        else:
            epoch = 0 if own.ledger.first_group else own.ledger.epoch
            fresh = Ledger.fresh(len(own.setup.names), epoch, self.rules.streams)
            self.loader, self.origin = self._restored(own._replace(ledger=fresh))[0], "the start"
        self._steer()
        self.start = ledger_of(self.loader)

    def _refuse_earlier_release(self, step: int, adapt: bool) -> None:
        """It put the rows in another order, which no longer exists here."""
        if not self._states:
            return
        newest = max(self._states, key=lambda each: each.ledger.shuffled_since)
        since, begin = newest.ledger.shuffled_since, self._before[-1].step if self._before else 0
        cause = "An earlier release of chunkdata, which shuffled in another order,"
        if begin < since:
            remedy = "that release" if step < since else f"a state from step {since:,} or later"
            raise ChunkDataError(
                f"{cause} made the steps before step {since:,}, as {newest.name} shows. "
                f"Trace step {step:,} with {remedy}."
            )
        later = self._states[len(self._before) - 1 :] if self._before else self._states
        if not adapt and not any(each.setup.algorithm == ALGORITHM for each in later):
            raise ChunkDataError(
                f"{cause} saved {newest.name}. If the run went on under it, trace with that "
                "release. If it was resumed from this very state under this one, pass adapt=True."
            )

    def _steer(self) -> None:
        """Make the changes that the run made before the loader's next step."""
        engine = engine_of(self.loader)
        engine.steer(self.steering.until(engine.ledger().next_step))

    def task_of(self, source: int) -> Task | None:
        """At the length of the step that was replayed last."""
        engine = engine_of(self.loader)
        edition = engine.edition.at_length(engine.ledger().stage.seq_len)
        return edition.blend.datasets[source].task

    def _twin(self, parts: int) -> ChunkLoader:
        options = {"streams": self._streams, "drop_last": self.rules.drop_last}
        rows, adds_filler = max(1, self.rows // parts), self.rules.adds_filler
        return alone(self.blend, rows, adds_filler, accumulation_steps=parts, **options)

    def _restored(self, saved: Saved) -> tuple[ChunkLoader, str]:
        """A loader at that state, and what has changed since."""
        ranks, batch_size, parts = saved.ledger.shape
        loader = self._twin(parts if saved.ledger.into_group and not self.blend.shapes else 1)
        shape = engine_of(loader).shape if self.blend.shapes else (1, ranks * batch_size, parts)
        ledger = replace(saved.ledger, shape=shape)
        if self._knows_exclusions:  # So those that the recipe has gained since are no change.
            steering = replace(ledger.steering, exclusions=self.steering.exclusions)
            ledger = replace(ledger, steering=steering)
        try:
            changes = engine_of(loader).restore(ledger, saved.setup, adapt=True, force=False)
        except ChunkDataError as error:
            cause = str(error).partition(", or pass force_override")[0].rstrip(".")
            raise ChunkDataError(f"{saved.name}: {cause}.") from error
        return loader, " ".join(changes.lines)

    def _changes(self, saved: Saved) -> str:
        try:
            return self._restored(saved)[1]
        except ChunkDataError as error:
            return str(error)

    def _begin_at(self, nearest: list[Saved], adapt: bool) -> None:
        saved = min(nearest, key=lambda each: bool(self._changes(each)))
        (self.loader, changes), self.origin = self._restored(saved), saved.name
        if changes and not adapt:
            raise ChunkDataError(
                f"The data or settings have changed since {saved.name} was saved at step "
                f"{saved.step}: {changes} If the run was resumed from this very state with these "
                "changes, pass adapt=True to make them here too. For a step before the change, use "
                "the recipe and the files as they were; for one after it, a later state."
            )
        self._outdated = saved.setup if changes else None
        if saved.ledger.into_group:
            next(self._steps())
            state = self.loader.state_dict()
            self.loader.close()
            self.loader = self._twin(1)
            self.loader.load_state_dict(state)

    def check(self, step: int) -> None:
        """Raise or warn if the states show that the run came to `step` in another way."""
        later = self._states[len(self._before) :]
        if not later:
            ranks, batch_size, parts = self._before[-1].ledger.shape if self._before else (0, 0, 0)
            if (rows := ranks * batch_size * parts) not in (0, self.rows) and not self.blend.shapes:
                warn(
                    f"The step before {self.origin} had {rows} rows, not {self.rows}. The result "
                    "holds only if the run changed its global batch there."
                )
            return
        saved = next((each for each in later if each.step > step), later[-1])
        if later[0].setup == self._outdated:
            raise ChunkDataError(
                f"The run was not changed at {self.origin}: at step {later[0].step}, "
                f"{later[0].name} still has the old data and settings. Trace with those."
            )
        if changes := self._changes(saved):
            warn(
                f"The run was changed between {self.origin} and {saved.name}, at step "
                f"{saved.step}, so the result holds only for steps before that change. That state "
                f"differs so: {changes}"
            )
        elif what := self._difference(saved):
            raise ChunkDataError(
                f"The run did not get from {self.origin} to {saved.name}, at step {saved.step}, "
                f"with these settings: {what}. Use those of the step's own time, and a state from "
                "after the last change before it."
            )

    def _difference(self, saved: Saved) -> str:
        start, later = self.start, ledger_of(self._restored(saved)[0])
        # A run that max_passes has ended is open again once it is loaded.
        later = replace(later, finished=later.finished or saved.ledger.finished)
        if later.mixed_since > start.optimizer_step:
            return f"its weights or phases changed at step {later.mixed_since:,}"
        if self.blend.shapes:
            return self._other_shapes(later)
        is_first = not self._before or (not start.step and later.epoch == start.epoch)
        if is_first and not len(later.steering.weights.steps):
            sources = [dataset.source() for dataset in self.blend.datasets]
            sizings = self.rules.sizings(sources)
            for own, source, sizing in zip(later.current(), sources, sizings, strict=True):
                if own.parts and not _is_as_begun(own, source.division(sizing)):
                    return "it began with other files, weights, streams or seq_len"
        if later.epoch != start.epoch or later.finished or later.into_group:
            return ""
        steps, rows = later.group - start.group, later.drawn - start.drawn
        # Only the last step of an epoch is short, or the one before it that has lent it rows.
        may_be_short = not self.rules.adds_filler or any(each.is_over for each in later.current())
        most_lacking = self.rows * (may_be_short and math.prod(later.shape) == self.rows)
        if not 0 <= steps * self.rows - rows < max(1, most_lacking):
            return f"its {steps:,} steps had {rows:,} rows, and not {self.rows} each"
        if later.tokens_drawn - start.tokens_drawn != rows * self.blend.seq_len:
            return "some of its steps had another seq_len"
        return ""

    def _other_shapes(self, later: Ledger) -> str:
        start, rows = self.start, 0
        if later.epoch != start.epoch or later.finished or later.into_group:
            return ""
        steps = left = later.group - start.group
        for rules, count in stages(self.rules, tokens=start.tokens_drawn):
            own = min(left, count // rules.global_batch)
            rows, left = rows + own * rules.global_batch, left - own
        if (found := later.drawn - start.drawn) != rows:
            return f"its {steps:,} steps had {found:,} rows, and not {rows:,}"
        return ""

    def _steps(self) -> Iterator[tuple[int, list[Row]]]:
        loader, rows, steered = self.loader, list[Row](), set(self.steering.steps)
        for batch in loader:
            rows += zip(loader.source_ids, batch, loader.origins, strict=True)
            if loader.ends_optimizer_step:
                yield loader.optimizer_step - 1, rows
                rows = []
                if loader.optimizer_step in steered:
                    self._steer()

    def steps(self) -> Iterator[tuple[int, list[Row]]]:
        """Each optimizer step and its rows. A run with phases is one epoch; others go on."""
        with self.loader:
            while True:
                is_whole, first = not self.loader.step, self.loader.optimizer_step
                yield from self._steps()
                if self.blend.phase_ends or (is_whole and self.loader.optimizer_step == first):
                    return


def _of_this_run(states: list[Saved], own: Saved) -> list[Saved]:
    """A checkpoint may also hold the state of a loader for evaluation, which reads other data."""
    fitting = [each for each in states if each.setup.settings == own.setup.settings]
    checkpoints = {each.checkpoint for each in fitting}
    kept = set(map(id, fitting))
    return [each for each in states if id(each) in kept or each.checkpoint not in checkpoints]


def _is_as_begun(own: Pass, division: Division) -> bool:
    return (own.parts, own.geometry) == (
        (Part(division.streams, division.hand),),
        division.geometry,
    )


def _start_of_epoch(of: Ledger, own: Saved) -> Saved:
    fresh = Ledger.fresh(len(own.setup.names), of.epoch, own.ledger.streams)
    ledger = replace(fresh, first_step=of.first_step, first_group=of.first_group)
    ledger = replace(ledger, steering=own.ledger.steering)
    return Saved(f"the start of epoch {of.epoch}", ledger, own.setup)


def ledger_of(loader: ChunkLoader) -> Ledger:
    return engine_of(loader).ledger_of_run()


def alone(blend: Blend, batch_size: int, adds_filler: bool, **options: Any) -> ChunkLoader:
    """A loader of this process only, whose batches are lists of rows."""
    fixed: dict[str, Any] = {"distributed": False, "pin_memory": False}
    loader = ChunkLoader(
        _Copy(blend), batch_size, collate_fn=list, track_origins=True, **fixed, **options
    )
    engine_of(loader).adds_filler = adds_filler  # It decides the last two steps.
    return loader


class _Copy(MixedDataset):
    """Shares readers and tasks with the datasets of a blend, but not their epoch or rank."""

    def __init__(self, blend: Blend) -> None:
        self.datasets = {name: copy.copy(dataset) for name, dataset in blend.sources.items()}
        for dataset in self.datasets.values():
            dataset.source().reader.refuse_one_shot()
            sampler = dataset.chunk_sampler = copy.copy(dataset.chunk_sampler)
            sampler._epoch, sampler.follows_group = SharedInt(), True
        self._blend = replace(blend, sources=self.datasets)

    def blend(self) -> Blend:
        return self._blend

    def _iterate(self) -> Iterator[Any]:
        raise TypeError("Only a loader iterates over this dataset.")


@contextmanager
def progress(total: int | None) -> Iterator[Callable[[int], None]]:
    """Takes the steps done. Its bar appears once they have taken a while, in a log too."""
    began, bars = time.monotonic(), list[Any]()

    def reach(done: int) -> None:
        # With tqdm's own delay, any warning would bring the bar out early.
        if not bars and time.monotonic() - began >= _QUIET_SECONDS:
            bars.append(tqdm(None, "Replaying", total, unit=" steps", initial=done, mininterval=1))
        for bar in bars:
            bar.update(done - bar.n)

    try:
        yield reach
    finally:
        for bar in bars:
            bar.close()
