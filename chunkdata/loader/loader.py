"""The loader."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from chunkdata.data.blend import Blend, Shape, Weights, checked_weights
from chunkdata.data.dataset import EpochDataset
from chunkdata.data.guards import is_lightning_evaluating
from chunkdata.data.mixing import NO_PARALLEL_EXCLUSIONS, blend_of
from chunkdata.errors import ChunkDataError, check_choice, check_int, differences, warn
from chunkdata.loader.batches import Provenance
from chunkdata.loader.changes import Changes, fit_ledger, fit_steering
from chunkdata.loader.connection import Connection
from chunkdata.loader.counting import count_steps
from chunkdata.loader.cursor import Cursor
from chunkdata.loader.edition import Edition
from chunkdata.loader.iteration import Epoch, has_next, pass_batch, start_run
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.pixels import UNDECODABLE
from chunkdata.loader.rules import Rules
from chunkdata.loader.run import Run
from chunkdata.loader.state import Setup, decode_state, encode_state
from chunkdata.loader.stats import Stats, epoch_progress
from chunkdata.loader.steering import Steering
from chunkdata.loader.verifying import verify_open_blocks
from chunkdata.processes import usable_cores
from chunkdata.stream.excluding import Names, names_by_source
from chunkdata.stream.geometry import USUAL_STREAMS, StreamCount
from chunkdata.stream.source import Source
from chunkdata.tasks.protocol import Task

_MOST_THREADS = 16


class ChunkLoader:
    """Batches of a dataset: each sample once over all ranks, in equal steps, and resumable.

    It is not a DataLoader on purpose, since trainers shard those a second time.

    Args:
        streams: The data is read as so many streams, which take turns. So a run is the same on any
            ranks, batch size and accumulation. None chooses from the data and the settings, or
            takes the number of a loaded state.
        rewind: True makes `iter()` start the epoch over, and not go on after the last batch.
        num_workers: Processes for readers and transforms in pure Python. With 0, threads prefetch.
        num_threads: How many of those. None follows the cores that this rank may use.
        drop_last: Leave out, and count, the rows that do not fill a last step on all ranks.
        accumulation_steps: Batches to an optimizer step, for `num_items_in_batch`. A phase's
            `global_batch` takes its place.
        prefetch_factor: Rounds of batches (up to 16 MB of rows each) to keep ready.
        pin_memory: None pins where CUDA is available.
        group: The data-parallel process group, if it is not all processes.
        distributed: False runs alone on purpose, as for evaluation on one rank.
        timeout: Seconds to wait for a reader, `collate_fn`, a worker or another rank.
        track_origins: Record the file and position of each document, in `origins`.
        start_method: How workers start: "spawn" or "forkserver".
    """

    def __init__(
        self,
        dataset: EpochDataset,
        batch_size: int,
        *,
        streams: int | None = None,
        rewind: bool = False,
        num_workers: int = 0,
        num_threads: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        accumulation_steps: int = 1,
        prefetch_factor: int = 2,
        pin_memory: bool | None = None,
        group: "dist.ProcessGroup | None" = None,
        distributed: bool = True,
        timeout: float = 1800,
        track_origins: bool = False,
        start_method: str = "spawn",
    ) -> None:
        self._given = Edition(blend_of(dataset))
        fresh = Ledger.fresh(len(self._given.blend.sources), dataset.epoch)
        self._cursor = Cursor(fresh, dataset.requests())
        self._loaded = -1, self._given  # a loaded state's epoch, and its defaults
        self.dataset = dataset
        self.batch_size = check_int("batch_size", batch_size)
        self.streams = None if streams is None else check_int("streams", streams)
        self.rewind = bool(rewind)
        self.num_workers = check_int("num_workers", num_workers, 0)
        self._threads = min(max(usable_cores(), 2), _MOST_THREADS)
        if num_threads is not None:
            self._threads = check_int("num_threads", num_threads)
        # A task's own is what the loader does anyway, and that way it adds filler rows.
        own = [source.task.collate for source in self._blend.sources.values() if source.task]
        self.collate_fn = None if collate_fn in own else collate_fn
        has_tasks = bool(self.task) and len(own) == len(self._blend.sources)
        self._adds_filler = has_tasks and not self.collate_fn
        self.drop_last = bool(drop_last)
        self.accumulation_steps = check_int("accumulation_steps", accumulation_steps)
        self._prefetch_factor = check_int("prefetch_factor", prefetch_factor)
        self._pin_memory = pin_memory
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._timeout = timeout
        self._track_origins = track_origins
        # A plain fork is unsafe beside the prefetch threads.
        check_choice("start_method", start_method, ("spawn", "forkserver"))
        self._start_method = start_method
        self._connection = Connection(group, distributed, timeout)
        weakref.finalize(self, self._connection.close)

        given = {name: each.exclude for name, each in self._blend.sources.items()}
        steering = Steering().with_excluded(0, given)
        self._place(replace(fresh, streams=self._fixed_streams, steering=steering))
        self._exclude_calls: tuple[dict[str, Names], ...] = ()  # which outlast loading a state
        self._last_batch = Provenance.of_no_batch(True), 0
        self._said: set[str] = set()
        self._waited, self._slowest_rank, self._undecodable = 0.0, 0, 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        weakref.finalize(self, self._connection.close)

    def __repr__(self) -> str:
        options = {"streams": self.streams, "accumulation_steps": self.accumulation_steps}
        shown = "".join(f", {name}={value}" for name, value in options.items() if value)
        return (
            f"ChunkLoader({self.dataset!r}, batch_size={self.batch_size}{shown}) "
            f"at epoch {self.epoch}, step {self.step}"
        )

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._cursor.epoch(self.dataset.requests())

    @property
    def task(self) -> Task | None:
        """The task that makes the batches; in a mixture, that of the first source."""
        first = next(iter(self._blend.sources.values()))
        return None if self._blend.method == "parallel" else first.task

    @property
    def num_replicas(self) -> int:
        """The number of data-parallel ranks that share the data."""
        return self._connection.find_ranks()[1]

    @property
    def step(self) -> int:
        """The number of batches handed out or skipped in this epoch."""
        return 0 if self._was_rewound else self._cursor.start.step + self._cursor.steps

    @property
    def optimizer_step(self) -> int:
        """The number of optimizer steps that are complete or skipped, over all epochs."""
        return self._ledger().optimizer_step

    @property
    def ends_optimizer_step(self) -> bool:
        """Whether the batch just handed out is the last of its accumulation group."""
        provenance, step = self._last_batch
        return provenance.closes[step]

    @property
    def sets_accumulation(self) -> bool:
        """Whether phases decide the batches in an optimizer step, and not `accumulation_steps`."""
        return bool(self._blend.shapes)

    @property
    def batches_left_in_step(self) -> int:
        """Those of its optimizer step that follow the batch just handed out."""
        provenance, step = self._last_batch
        if provenance.closes[-1]:
            return provenance.closes.index(True, step) - step
        ledger = self._ledger()  # which was loaded inside a step
        rules = self._stage(self._rules(ledger), ledger)
        rows = rules.global_batch - ledger.into_rows
        return len(rules.batch_sizes(rows, False, ledger.into_group))

    @property
    def origins(self) -> list[list[Any]]:
        """For each row of the batch just handed out, where its documents came from."""
        if not self._track_origins:
            raise ChunkDataError("Origins are recorded only with track_origins=True.")
        return Provenance.origins_of(*self._last_batch)

    @property
    def source_ids(self) -> list[int]:
        """For each row of the batch just handed out, the index of its source; -1 for filler."""
        ids = Provenance.source_ids(*self._last_batch)
        return ids if self._blend.is_mixture else [each for each in ids if each >= 0]

    @property
    def stats(self) -> Stats:
        """What was delivered, left out and changed, over all ranks and epochs."""
        stats = Stats.of(self._ledger_of_run(), self._blend, self._waited, self._slowest_rank)
        if self._undecodable:  # Only this rank knows of these, since they are found after planning.
            stats.left_out[UNDECODABLE] = self._undecodable
        return stats

    @property
    def progress(self) -> float:
        """The fraction of the epoch that all ranks together have done, for progress bars."""
        return epoch_progress(self._ledger(), self._blend)

    def estimate_steps(self, *, exact: bool = False) -> int:
        """Each rank's batches in the current epoch, from a sample of the data. Equal on all ranks.

        `exact` reads and tokenizes everything. Once the process group has started, the ranks share
        that work, so all of them must call it.
        """
        ledger, blend, epoch = self._ledger(), self._blend, self.epoch
        rules = self._rules(ledger)
        is_limited = len(blend.max_passes) == len(blend.sources) and not blend.schedule
        if blend.until == "never" and not (blend.phase_ends or is_limited):
            raise ChunkDataError("With cycle=True an epoch has no end. Choose a number of steps.")
        if blend.phase_ends and not blend.max_passes:
            return count_steps(rules, [1] * len(blend.sources), ledger.rewound(epoch))
        sources = [dataset.source() for dataset in blend.datasets]
        pairs = [*zip(sources, map(Source.division, sources, rules.sizings(sources)), strict=True)]
        if exact:
            rows = self._connection.sum_over_ranks(
                lambda rank, ranks: [
                    source.count(division, epoch, range(rank, division.streams, ranks)).rows
                    for source, division in pairs
                ]
            )
        else:
            rows = [source.estimate(division, epoch).rows for source, division in pairs]
        return count_steps(rules, rows, ledger.rewound(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch just handed out. Equal on all ranks; no communication."""
        return self.bookmark()()

    def bookmark(self) -> Callable[[], dict[str, Any]]:
        """A function that gives the state as of now. It costs nothing until it is called."""
        cursor, epoch = copy.copy(self._cursor), self.epoch if self._was_rewound else None
        end = cursor.end_of_run if epoch is None else None
        edition = self._loaded[1] if end and end.epoch == self._loaded[0] else self._edition
        return lambda: encode_state(end or cursor.ledger(epoch), edition.setup)

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        *,
        adapt: bool = False,
        force_override_state_dict: bool = False,
    ) -> Changes | None:
        """Make the next `iter()` continue from `state`, on any ranks and batch size.

        A state from other data or settings is refused. With `adapt`, files and `seq_len` may have
        changed: nothing unseen is lost, and the result says what changed and what repeats. With
        `force_override_state_dict` anything may, and a warning says which samples will repeat.
        """
        changes = self._restore(*decode_state(state), adapt, force_override_state_dict, True)
        return changes if adapt else None

    def _restore(
        self, ledger: Ledger, saved: Setup, adapt: bool, force: bool, verifies: bool = False
    ) -> Changes:
        edition, streams = self._given.as_saved(saved), self._fixed_streams
        ledger, changes = fit_ledger(
            ledger, saved, edition.setup, edition.blend, streams, adapt, force
        )
        if edition is not self._given and not ledger.step:  # Nothing of this epoch was made so.
            edition, ledger = self._given, ledger.rewound(ledger.epoch)
        if force and self._misfit(ledger):
            ledger = replace(ledger, into_group=0, into_rows=0)
        if changes.lines and adapt and ledger.into_group and not force:
            raise ChunkDataError(
                f"{changes.lines[0]} But the state was saved inside an optimizer step, so it "
                "cannot adapt. Save only when loader.ends_optimizer_step is true."
            )
        self._check_group(ledger)
        ledger = fit_steering(ledger, saved, edition, self._exclude_calls, changes)
        self._connection.stop()
        if verifies:
            verify_open_blocks(edition, self._rules(ledger, edition.blend), ledger, adapt)
        self.dataset.follow(ledger.epoch)
        self._place(ledger, is_kept=True, is_resumed=True)
        self._loaded = ledger.epoch, edition
        self._last_batch = Provenance.of_no_batch(not ledger.into_group), 0
        return changes

    def peek(self) -> Any:
        """The next batch, or None at the end of the epoch. Position and `stats` stay as they are.

        Outside a loop it starts and stops the loader as `iter()` does, so all ranks must call it.
        """
        # Before training begins a rank may not have chosen its GPU, which pinning would then pick.
        live = self._live_run()
        run = live or start_run(self, self._first_ledger(warns=False), may_pin=False)
        try:
            if run and has_next(self, run) and run.round:
                return run.round.batches[run.handed_out]
            return None
        finally:
            if run and not live:
                run.stop()

    def skip(self, steps: int) -> None:
        """Pass over the next optimizer steps, as far as the epoch goes. All ranks must call it."""
        self._cursor.refuse_going_back(self.dataset.requests())
        left, before = check_int("steps", steps, 0), self._ledger()
        if before.into_group:
            raise ChunkDataError(
                "skip() was called inside an optimizer step, whose loss is scaled for all of its "
                "batches. Call it when loader.ends_optimizer_step is true."
            )
        run = live = self._live_run()
        if run is None:
            run = start_run(self, before)
            self._place(before, is_kept=True, is_resumed=self._is_resumed)
        try:
            while run and left and pass_batch(self, run) and run.round:
                left -= run.round.batches.provenance.closes[run.handed_out - 1]
        finally:
            self._cursor.count_as_skipped(before)
        if run and not live:
            run.stop()
        if left:
            warn(f"The epoch ended after {steps - left} of the {steps} steps to skip.")

    def set_weights(self, weights: Weights) -> None:
        """Mix by these from the next optimizer step to the end of its phase. Call it on all ranks.

        Args:
            weights: A list, or a dict by name, in which sources that are paused may be left out.
        """
        ledger, blend = self._ledger(), self._blend
        if not blend.is_mixture or blend.method == "parallel" or blend.until == "all":
            raise ChunkDataError(
                "set_weights needs a mixture that follows weights, and this loader delivers all of "
                "its data once. Give a CombinedDataset phases, or weights and cycle=True."
            )
        rules = self._stage(self._rules(ledger), ledger)
        rest = -ledger.into_rows % rules.global_batch
        tokens, names = ledger.tokens_drawn + rest * rules.blend.seq_len, tuple(blend.sources)
        if isinstance(weights, Mapping):
            now = zip(names, rules.blend.shares_at(tokens, ledger.next_step), strict=True)
            weights = {name: 0 for name, share in now if not share} | dict(weights)
        own = checked_weights(weights, names)
        passes = zip(own, ledger.reopened(blend.most_passes).current(), strict=True)
        if not ledger.finished and all(each.is_over for weight, each in passes if weight):
            raise ChunkDataError(
                "Every source with a weight has reached its max_passes, so the run would end. "
                "Give another source a weight too."
            )
        if self.collate_fn:  # It may have changed the samples that were prefetched.
            bare = [name for name, dataset in blend.sources.items() if not dataset.task]
            self._refuse_reading_again(bare, "Give it a task, or do without collate_fn.")
        phase = blend.phase_at(tokens)
        self._steer(ledger.steering.with_weights(ledger.next_step, blend, phase, own))

    def exclude(self, documents: Any) -> None:
        """Make padding of these documents from the next optimizer step on. Call it on all ranks.

        Args:
            documents: Their names as `trace` prints them, such as `["a.jsonl:17"]`; or the path of
                a file with such a name in each line.
        """
        if self._blend.method == "parallel":
            raise ChunkDataError(NO_PARALLEL_EXCLUSIONS)
        shelves = {name: each.source().shelf for name, each in self._blend.sources.items()}
        ledger, names = self._ledger(), names_by_source(documents, shelves)
        new = self._edition.not_excluded(names, ledger.steering)
        affected = [name for name in new if new[name]]
        self._refuse_reading_again(affected, "Give it exclude= from the start, or a transform.")
        self._exclude_calls += (names,)
        self._steer(ledger.steering.with_excluded(ledger.next_step, new))

    def _refuse_reading_again(self, sources: list[str], remedy: str) -> None:
        for name in sources if self._live_run() else ():
            if self._blend.sources[name].source().reader.is_one_shot:
                raise ChunkDataError(
                    f"This call would make the source {name!r} read its open samples again, and it "
                    f"is a one-shot iterator. {remedy}"
                )

    def _steer(self, steering: Steering) -> None:
        self._cursor.steer(steering)
        if run := self._connection.run:
            run.is_outdated = True

    def close(self) -> None:
        """Stop all threads and workers. The position stays, and the loader can be used again."""
        self._connection.close()

    def __enter__(self) -> "ChunkLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        ledger = self._first_ledger(warns=True)
        run = start_run(self, ledger)
        try:
            self._place(self._begun(ledger), is_resumed=self._is_resumed and not self.rewind)
            if self.dataset.epoch != ledger.epoch:  # Another loader has moved it.
                self.dataset.follow(ledger.epoch)
            return Epoch(self, run)
        except BaseException:  # Ctrl-C, before anything owns the run
            self._connection.stop()
            raise

    def _place(self, ledger: Ledger, *, is_kept: bool = False, is_resumed: bool = False) -> None:
        self._cursor = Cursor(ledger, self.dataset.requests(), is_kept, is_resumed)

    def _rewind_to(self, epoch: int) -> None:
        """As `dataset.reset(epoch)`, for this loader alone."""
        self._place(self._ledger().rewound(epoch))

    @property
    def _is_resumed(self) -> bool:
        return self._cursor.is_resumed and not self._was_rewound

    @property
    def _was_rewound(self) -> bool:
        return self._cursor.was_rewound(self.dataset.requests())

    def _ledger(self) -> Ledger:
        return self._cursor.ledger(self.epoch if self._was_rewound else None)

    def _ledger_of_run(self) -> Ledger:
        """Where a run has ended, its last, and not that of the epoch after it."""
        return (None if self._was_rewound else self._cursor.end_of_run) or self._ledger()

    def _begun(self, ledger: Ledger) -> Ledger:
        rules = self._rules(ledger)
        stage = rules.in_stage(ledger.tokens_before_step).shape
        return replace(ledger, shape=self._shape(), stage=stage, streams=rules.streams)

    def _first_ledger(self, warns: bool) -> Ledger:
        """Where a new iteration begins."""
        self._cursor.refuse_going_back(self.dataset.requests())
        if self._blend.refusal and not self._is_resumed:
            raise ChunkDataError(self._blend.refusal)
        ledger = self._ledger()
        if self._cursor.is_kept or not (self.rewind or is_lightning_evaluating()):
            return ledger
        if ledger.step and warns and self.rewind:
            warn(
                f"iter(loader) starts epoch {ledger.epoch} over, so its first {ledger.step} "
                "batches come again. To go on instead, pass rewind=False; to look at a batch, "
                "call loader.peek(). If you mean to rewind, call loader.dataset.reset() first."
            )
        return ledger.rewound(ledger.epoch)

    def _live_run(self) -> Run | None:
        run = self._connection.run
        return run if run and not run.is_stopped and not self._was_rewound else None

    @property
    def _edition(self) -> Edition:
        epoch, loaded = self._loaded
        return loaded if epoch == self.epoch else self._given

    @property
    def _blend(self) -> Blend:
        return self._edition.blend

    @property
    def _fixed_streams(self) -> StreamCount | None:
        return StreamCount(self.streams, True) if self.streams else None

    def _rules(self, ledger: Ledger, blend: Blend | None = None) -> Rules:
        """With the weights that hold at this ledger, and with the loader's own shape."""
        streams = ledger.streams or StreamCount(max(USUAL_STREAMS, self.num_replicas))
        steering = ledger.steering.until(ledger.optimizer_step)
        blend = steering.applied(blend or self._blend, ledger.first_group)
        return Rules(blend, *self._shape(), self.drop_last, streams, self._adds_filler)

    def _stage(self, rules: Rules, ledger: Ledger) -> Rules:
        """With the shape of the ledger's phase."""
        rules = rules.in_stage(ledger.tokens_before_step)
        sources = self._edition.at_length(rules.shape.seq_len).blend.sources
        return rules._replace(blend=replace(rules.blend, sources=sources))

    def _shape(self) -> tuple[int, int, int]:
        return self.num_replicas, self.batch_size, self.accumulation_steps

    def _misfit(self, ledger: Ledger) -> str:
        """How the shape of the ledger's last step differs from that of a step there now."""
        names = "ranks", "batch_size", "accumulation_steps", *Shape._fields
        shapes = ((*each.shape, *each.stage) for each in (ledger, self._begun(ledger)))
        saved, own = (dict(zip(names, each, strict=True)) for each in shapes)
        return differences(saved, own, ("in the state", "here"))

    def _check_group(self, ledger: Ledger) -> None:
        if ledger.into_group and (found := self._misfit(ledger)):
            raise ChunkDataError(
                f"The state was saved inside an optimizer step, after {ledger.into_group} of its "
                f"batches, and that step can be finished only as it began: {found}. "
                "Save only when loader.ends_optimizer_step is true."
            )
