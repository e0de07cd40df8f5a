"""The loader."""

import json
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from chunkdata.arrays import Ints
from chunkdata.dataset import EpochDataset, refuse_lightning_fit
from chunkdata.errors import ChunkDataError, check_choice, check_int, differences, warn
from chunkdata.hashing import digest
from chunkdata.loader.batches import Assembler, Delivery
from chunkdata.loader.changes import Changes, fit_ledger
from chunkdata.loader.counting import count_steps
from chunkdata.loader.holdings import Holdings
from chunkdata.loader.ledger import PASSES, Ledger
from chunkdata.loader.plan import Rules
from chunkdata.loader.ranks import Lockstep
from chunkdata.loader.rounds import Connection, Run, end_processes, make_rounds
from chunkdata.loader.state import Setup, decode_state, encode_position, encode_state
from chunkdata.loader.stats import Stats, epoch_progress
from chunkdata.mixing import blend_of
from chunkdata.processes import usable_cores
from chunkdata.stream.workers import Pool, start_processes
from chunkdata.tasks.protocol import Task

_MOST_THREADS = 16


class ChunkLoader:
    """Batches of a dataset: each sample once over all ranks, in equal steps, and resumable.

    It is not a DataLoader on purpose, since trainers shard those a second time.

    Args:
        streams: Makes the run the same on any ranks, batch size and accumulation: the data is read
            as so many streams, which take turns. None has one for each rank.
        rewind: False lets `iter()` go on from the last batch handed out.
        num_workers: Processes for readers and transforms in pure Python. With 0, threads prefetch.
        num_threads: How many of those. None follows the cores that this rank may use.
        drop_last: Leave out, and count, the rows that do not fill a last step on all ranks.
        accumulation_steps: Batches to an optimizer step, for `num_items_in_batch`.
        prefetch_factor: Rounds of batches (16 to 64 MB each) to keep ready.
        pin_memory: None pins where CUDA is available.
        group: The data-parallel process group, if it is not all processes.
        distributed: False runs alone on purpose, as for evaluation on one rank.
        timeout: Seconds to wait for a reader, `collate_fn`, a worker or another rank.
        track_origins: Record the file and position of each document, in `origins`.
        start_method: How workers start: "spawn" or "forkserver".
    """

    _skipped: tuple[Ints, int]
    _end_of_run: Ledger | None

    def __init__(
        self,
        dataset: EpochDataset,
        batch_size: int,
        *,
        streams: int | None = None,
        rewind: bool = True,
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
        self._blend = blend_of(dataset)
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

        self._place(Ledger.fresh(len(self._blend.sources), dataset.epoch))
        self._delivery = Delivery(None)
        self._said: set[str] = set()
        self._waited, self._slowest_rank = 0.0, 0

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
        return self.dataset.epoch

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
        return 0 if self._was_rewound else self._step

    @property
    def optimizer_step(self) -> int:
        """The number of optimizer steps that are complete or skipped, over all epochs."""
        return self._ledger().optimizer_step

    @property
    def ends_optimizer_step(self) -> bool:
        """Whether the batch just handed out is the last of its accumulation group."""
        return self._delivery.ends_group

    @property
    def origins(self) -> list[list[Any]]:
        """For each row of the batch just handed out, where its documents came from."""
        if not self._track_origins:
            raise ChunkDataError("Origins are recorded only with track_origins=True.")
        return self._delivery.origins or []

    @property
    def source_ids(self) -> list[int]:
        """For each row of the batch just handed out, the index of its source; -1 for filler."""
        return self._delivery.source_ids or [0] * self._delivery.rows

    @property
    def stats(self) -> Stats:
        """What was delivered, left out and changed, over all ranks and epochs."""
        return Stats.of(self._ledger(), self._blend, self._waited, self._slowest_rank)

    @property
    def progress(self) -> float:
        """The fraction of the epoch that all ranks together have done, for progress bars."""
        return epoch_progress(self._ledger(), self._blend)

    def estimate_steps(self, *, exact: bool = False) -> int:
        """Each rank's batches in the current epoch, from a sample of the data. Equal on all ranks.

        `exact` reads and tokenizes everything. Once the process group has started, the ranks share
        that work, so all of them must call it.
        """
        rules, blend, epoch = self._rules(), self._blend, self.epoch
        is_limited = len(blend.max_passes) == len(blend.sources) and not blend.schedule
        if blend.until == "never" and not (blend.phase_ends or is_limited):
            raise ChunkDataError("With cycle=True an epoch has no end. Choose a number of steps.")
        sources = [dataset.source() for dataset in blend.sources.values()]
        pairs = list(zip(sources, rules.first_parts(sources), strict=True))
        if blend.phase_ends and not blend.max_passes:
            rows = [1] * len(sources)
        elif exact:
            rows = self._connection.sum_over_ranks(
                lambda rank, ranks: [
                    source.count(part, epoch, range(rank, part.lanes, ranks)).rows
                    for source, part in pairs
                ]
            )
        else:
            rows = [source.estimate(part, epoch).rows for source, part in pairs]
        return count_steps(rules, rows, self._ledger().rewound(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch just handed out. Equal on all ranks; no communication."""
        return self.bookmark()()

    def bookmark(self) -> Callable[[], dict[str, Any]]:
        """A function that gives the state as of now. It costs nothing until it is called."""
        ledger, end = self._position(), None if self._was_rewound else self._end_of_run
        return lambda: encode_state(end or ledger(), self._setup)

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
        force, rules = force_override_state_dict, self._rules()
        ledger, changes = fit_ledger(*decode_state(state), self._setup, rules, adapt, force)
        if force and ledger.shape != self._shape():
            ledger = replace(ledger, into_group=0)
        if changes.lines and adapt and ledger.into_group and not force:
            raise ChunkDataError(
                f"{changes.lines[0]} But the state was saved inside an optimizer step, so it "
                "cannot adapt. Save only when loader.ends_optimizer_step is true."
            )
        self._check_group(ledger)
        self._connection.stop()
        self.dataset.reset(ledger.epoch)
        self._place(ledger, is_kept=True)
        self._delivery = Delivery(None, ends_group=not ledger.into_group)
        return changes if adapt else None

    def peek(self) -> Any:
        """The next batch, or None at the end of the epoch. Position and `stats` stay as they are.

        Outside a loop it starts and stops the loader as `iter()` does, so all ranks must call it.
        """
        if (run := self._live_run()) is not None:
            delivery = self._upcoming(run)
        elif run := self._start(self._first_ledger(warns=False)):
            delivery = self._upcoming(run)
            run.stop()
        else:
            return None
        return delivery and delivery.batch

    def skip(self, steps: int) -> None:
        """Pass over the next optimizer steps, as far as the epoch goes. All ranks must call it."""
        left, before = check_int("steps", steps, 0), self._ledger()
        if before.into_group:
            raise ChunkDataError(
                "skip() was called inside an optimizer step, whose loss is scaled for all of its "
                "batches. Call it when loader.ends_optimizer_step is true."
            )
        run = live = self._live_run()
        if run is None:
            run = self._start(before)
            self._place(before, is_kept=True)
        try:
            while run and left and (delivery := self._hand_out(run)):
                left -= delivery.ends_group
        finally:
            after, skipped = self._ledger(), self._skipped
            counts = (after.counts - before.counts) * (np.arange(after.counts.shape[1]) != PASSES)
            self._skipped = skipped[0] + counts, skipped[1] + after.steps - before.steps
        if run and not live:
            run.stop()
        if left:
            warn(f"The epoch ended after {steps - left} of the {steps} steps to skip.")

    def close(self) -> None:
        """Stop all threads and workers. The position stays, and the loader can be used again."""
        self._connection.close()

    def __enter__(self) -> "ChunkLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        ledger = self._first_ledger(warns=True)
        run = self._start(ledger)
        self._place(replace(ledger, shape=self._shape()))
        return _Batches(self, run)

    # The position: `_at()` is the ledger after the batch just handed out, unless the user has
    # rewound the dataset since. A dataset does not know its loaders, so they have to look.

    def _place(self, ledger: Ledger, *, is_kept: bool = False) -> None:
        """A position that `is_kept` outlasts a reset to its own epoch, and the next `iter()`."""
        self._at: Callable[[], Ledger] = lambda: ledger
        self._epoch, self._step, self._resets = ledger.epoch, ledger.step, self.dataset.resets
        self._is_kept, self._end_of_run = is_kept, None
        # The counts and steps that `_at` takes for delivered.
        self._skipped = 0 * ledger.counts, 0

    @property
    def _was_rewound(self) -> bool:
        was_reset = self._resets != self.dataset.resets and not self._is_kept
        return was_reset or self._epoch != self.dataset.epoch

    def _position(self) -> Callable[[], Ledger]:
        at, skipped, epoch = self._at, self._skipped, self.epoch if self._was_rewound else None

        def ledger() -> Ledger:
            found = at().without(*skipped) if skipped[1] else at()
            return found if epoch is None else found.rewound(epoch)

        return ledger

    def _ledger(self) -> Ledger:
        return self._position()()

    def _first_ledger(self, warns: bool) -> Ledger:
        """Where a new iteration begins."""
        ledger = self._ledger()
        if self._is_kept or not self.rewind:
            return ledger
        if ledger.step and warns:
            warn(
                f"iter(loader) starts epoch {ledger.epoch} over, so its first {ledger.step} "
                "batches come again. To go on instead, pass rewind=False; to look at a batch, "
                "call loader.peek(). If you mean to rewind, call loader.dataset.reset() first."
            )
        return ledger.rewound(ledger.epoch)

    def _live_run(self) -> Run | None:
        run = self._connection.run
        return run if run and not run.is_stopped and not self._was_rewound else None

    def _upcoming(self, run: Run) -> Delivery | None:
        if run.round and run.handed_out < len(run.round.deliveries):
            return run.round.deliveries[run.handed_out]
        start = time.monotonic()
        try:
            delivery = run.upcoming()
        except BaseException:
            run.stop()
            raise
        assert run.round is not None
        self._waited += time.monotonic() - start
        self._slowest_rank = run.round.slowest_rank
        for kind in run.round.notices.keys() - self._said:
            self._said.add(kind)
            warn(run.round.notices[kind])
        return delivery

    def _hand_out(self, run: Run) -> Delivery | None:
        delivery = self._upcoming(run)
        assert run.round is not None
        run.handed_out += delivery is not None
        self._at = partial(run.round.ledger_after, run.handed_out)
        self._step = run.round.before.step + run.handed_out
        return delivery

    def _end_epoch(self) -> None:
        """Move on to the next one, unless the user has chosen another already."""
        last = self._ledger()
        if self.dataset.epoch == self._epoch:
            self.dataset.reset(self._epoch + 1)
        self._place(self._ledger())
        if self._blend.until == "never" and last.finished:
            # A final checkpoint must not run the phases again, and may be given a further one.
            self._end_of_run = last

    def _start(self, ledger: Ledger) -> Run | None:
        """Collective. None if the epoch has nothing left."""
        connection, pool = self._connection, None
        lockstep = connection.start()
        try:
            self._check_group(ledger)
            rules = self._agree(ledger, lockstep)
            if ledger.finished:
                return None
            sources = [each.source(self._track_origins) for each in self._blend.sources.values()]
            if len(connection.processes) != self.num_workers:
                end_processes(connection.processes)
                connection.processes += start_processes(self.num_workers, self._start_method)
            pool = Pool(sources, self._threads, connection.processes)
            pins = self._pin_memory is not False and torch.cuda.is_available()
            assembler = Assembler(rules, self.collate_fn, pins, lockstep.rank, pool.go_on)
            holdings = Holdings(rules, sources, pool, lockstep)
            ledger = replace(ledger, shape=self._shape()).reopened(rules.blend.most_passes)
            ledger = holdings.open(ledger, list(enumerate(ledger.laps)))
            orders = zip(rules.blend.sources, ledger.current(), strict=True)
            lockstep.agree({f"the sampler's order ({name})": each.order for name, each in orders})
            rounds = make_rounds(rules, ledger, holdings, assembler, lockstep)
            limits = self._prefetch_factor, self._timeout
            device = torch.cuda.current_device() if pins else None
            connection.run = Run(
                rounds, holdings, pool, lockstep, connection.processes, *limits, device
            )
        except BaseException as error:
            end_processes(connection.processes)
            if isinstance(error, Exception):
                lockstep.leave(error)
            raise
        return connection.run

    def _agree(self, ledger: Ledger, lockstep: Lockstep) -> Rules:
        """Raise on all ranks unless they would plan alike."""
        place, setup, blend = (lockstep.rank, lockstep.ranks), self._setup, self._blend
        for sampler in (dataset.chunk_sampler for dataset in blend.sources.values()):
            if sampler.follows_group:
                sampler.rank, sampler.num_replicas = place
            if (sampler.rank, sampler.num_replicas) != place:
                raise ChunkDataError(
                    f"The sampler has rank={sampler.rank} and num_replicas={sampler.num_replicas}, "
                    f"but the loader is rank {place[0]} of {place[1]}: samples would repeat or be "
                    "lost. Give the sampler the same numbers and start the process group; pass "
                    "group= if not all processes are data-parallel, or distributed=False to run "
                    "alone."
                )
        if lockstep.ranks == 1:
            return self._rules()
        if blend.until == "all":  # Sizes may be guessed, through a transform that is random.
            blend = replace(blend, table=lockstep.exchange(blend.table)[0])
        mine: dict[str, Any] = {"sources": setup.names}
        for name, kinds in zip(setup.names, setup.settings, strict=True):
            suffix = f" of source {name!r}" if blend.is_mixture else ""
            mine |= {key + suffix: value for each in kinds.values() for key, value in each.items()}
        options = "batch_size", "drop_last", "accumulation_steps", "streams"
        mine |= blend.settings() | {name: getattr(self, name) for name in options}
        mine |= {"track_origins": self._track_origins, "epoch": ledger.epoch, "step": ledger.step}
        lockstep.agree(mine)
        lockstep.agree({"the loaded state": digest(encode_position(ledger, setup))})
        return self._rules()._replace(blend=blend)

    @cached_property
    def _setup(self) -> Setup:
        datasets = self._blend.sources
        settings = [
            {"data": each.data_settings(), "rows": each.row_settings()}
            for each in datasets.values()
        ]
        listings = [each.source().reader.listing() for each in datasets.values()]
        settings, mixing = json.loads(json.dumps(settings)), self._blend.fingerprint()
        return Setup(list(datasets), settings, listings, self.streams, mixing)

    def _rules(self) -> Rules:
        return Rules(self._blend, *self._shape(), self.drop_last, self.streams)

    def _shape(self) -> tuple[int, int, int]:
        return self.num_replicas, self.batch_size, self.accumulation_steps

    def _check_group(self, ledger: Ledger) -> None:
        names = "ranks", "batch_size", "accumulation_steps"
        saved, own = (dict(zip(names, each, strict=True)) for each in (ledger.shape, self._shape()))
        if ledger.into_group and saved != own:
            raise ChunkDataError(
                f"The state was saved inside an optimizer step, after {ledger.into_group} of its "
                "batches, and that step can be finished only as it began: "
                f"{differences(saved, own, ('in the state', 'here'))}. "
                "Save only when loader.ends_optimizer_step is true."
            )


class _Batches(Iterator[Any]):
    """One epoch. Dropping it, as `break` does, stops the threads and workers."""

    def __init__(self, loader: ChunkLoader, run: Run | None) -> None:
        self._loader, self._run = loader, run
        self._has_begun = self._is_done = False
        if run:
            weakref.finalize(self, run.stop)

    def __next__(self) -> Any:
        loader, run = self._loader, self._run
        if self._is_done:
            raise StopIteration
        if run and run.is_stopped:
            raise ChunkDataError(
                "This iterator was ended by an error, or by close(), load_state_dict() or a newer "
                "iter() of its loader. Call iter(loader) again."
            )
        if not self._has_begun:
            self._has_begun = True
            # Not in iter(), where Lightning would bury the error under one of its own.
            refuse_lightning_fit()
        if run and (delivery := loader._hand_out(run)):
            loader._delivery = delivery
            return delivery.batch
        self._is_done = True
        if run:
            run.stop(keep_processes=True)
        loader._end_epoch()
        raise StopIteration

    def close(self) -> None:
        if self._run:
            self._run.stop()
