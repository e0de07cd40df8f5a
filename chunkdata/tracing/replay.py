"""Running a loader's past again, in one process, from the nearest state before a step."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from chunkdata.arguments import check_int
from chunkdata.data.blend import Blend
from chunkdata.data.mixing import MixedDataset, blend_of
from chunkdata.data.sampler import detached
from chunkdata.errors import ChunkDataError
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.loader import ChunkLoader, engine_of
from chunkdata.loader.state import Setup
from chunkdata.readers.origins import Origin
from chunkdata.tasks.protocol import Task
from chunkdata.tracing.history import History
from chunkdata.tracing.states import Snapshot


class ReplayedRow(NamedTuple):
    source: int
    item: Any
    origins: list[Origin]  # of its documents


class Replay:
    outdated: Setup | None = None  # of the state that it began at, if that had to adapt
    _knows_exclusions = False  # from a state after the step, which says when each began

    def __init__(
        self,
        loader: ChunkLoader,
        states: list[Snapshot],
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
        self.history = history = History(loader, states, step)
        history.refuse_earlier_release(adapt)
        self.rules = history.rules._replace(ranks=1, batch_size=self.rows, accumulation_steps=1)
        self.steering = history.latest.ledger.steering
        with suppress(ChunkDataError):  # `check_course` reports a state that does not fit.
            self.steering = self.ledger_at(history.latest).steering
        self._knows_exclusions = step < history.latest.step
        if history.before:
            self._begin_at(history.nearest(), adapt)
        else:
            self.loader, self.start_name = self._restored(history.start_of_run())[0], "the start"
        self._steer()
        self.start = engine_of(self.loader).ledger_of_run()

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

    def _restored(self, saved: Snapshot) -> tuple[ChunkLoader, str]:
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
            cause = error.args[0].rstrip(".")  # A `Misfit` then offers no forcing.
            raise ChunkDataError(f"{saved.name}: {cause}.") from error
        return loader, " ".join(changes.lines)

    def ledger_at(self, saved: Snapshot) -> Ledger:
        """As the loader has it once it is fitted to today's data and settings."""
        return engine_of(self._restored(saved)[0]).ledger_of_run()

    def changes_since(self, saved: Snapshot) -> str:
        try:
            return self._restored(saved)[1]
        except ChunkDataError as error:
            return str(error)

    def _begin_at(self, nearest: list[Snapshot], adapt: bool) -> None:
        saved = min(nearest, key=lambda each: bool(self.changes_since(each)))
        (self.loader, changes), self.start_name = self._restored(saved), saved.name
        if changes and not adapt:
            raise ChunkDataError(
                f"The data or settings have changed since {saved.name} was saved at step "
                f"{saved.step}: {changes} If the run was resumed from this very state with these "
                "changes, pass adapt=True to make them here too. For a step before the change, use "
                "the recipe and the files as they were; for one after it, a later state."
            )
        self.outdated = saved.setup if changes else None
        if saved.ledger.into_group:  # Its step is finished in its own shape.
            next(self._steps())
            ledger, setup = engine_of(self.loader).saved()
            self.loader.close()
            self.loader = self._twin(1)
            engine_of(self.loader).restore(ledger, setup, adapt=False, force=False)

    def _steps(self) -> Iterator[tuple[int, list[ReplayedRow]]]:
        loader, rows, steered = self.loader, list[ReplayedRow](), set(self.steering.steps)
        for batch in loader:
            rows += map(
                ReplayedRow._make, zip(loader.source_ids, batch, loader.origins, strict=True)
            )
            if loader.ends_optimizer_step:
                yield loader.optimizer_step - 1, rows
                rows = []
                if loader.optimizer_step in steered:
                    self._steer()

    def steps(self) -> Iterator[tuple[int, list[ReplayedRow]]]:
        """Each optimizer step and its rows. A run with phases is one epoch; others go on."""
        with self.loader:
            while True:
                is_whole, first = not self.loader.step, self.loader.optimizer_step
                yield from self._steps()
                if self.blend.phase_ends or (is_whole and self.loader.optimizer_step == first):
                    return


def alone(blend: Blend, batch_size: int, adds_filler: bool, **options: Any) -> ChunkLoader:
    """A loader of this process only, which gives lists of rows and leaves the user's as it is."""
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
            sampler = dataset.chunk_sampler = detached(dataset.chunk_sampler, 0)
            sampler.follows_group = True
        self._blend = replace(blend, sources=self.datasets)

    def blend(self) -> Blend:
        return self._blend

    def _iterate(self) -> Iterator[Any]:
        raise TypeError("Only a loader iterates over this dataset.")
