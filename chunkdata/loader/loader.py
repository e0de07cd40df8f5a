"""The loader, as users see it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar, cast

import torch.distributed as dist

from chunkdata.arguments import check_choice, check_int
from chunkdata.data.blend import Weights, checked_weights
from chunkdata.data.epochs import EpochDataset
from chunkdata.data.parallel import NO_PARALLEL_EXCLUSIONS
from chunkdata.errors import ChunkDataError
from chunkdata.loader.batches import Provenance
from chunkdata.loader.changes import Changes
from chunkdata.loader.connection import Connection
from chunkdata.loader.counting import estimate_steps
from chunkdata.loader.engine import Engine, LoaderOptions
from chunkdata.loader.iteration import begin_epoch, peek_batch, skip_steps
from chunkdata.loader.pixels import UNDECODABLE
from chunkdata.loader.state import decode_state, encode_state
from chunkdata.loader.stats import Stats, epoch_progress
from chunkdata.processes import usable_cores
from chunkdata.stream.excluding import names_by_source
from chunkdata.tasks.protocol import Task

_MOST_THREADS = 16

_Value = TypeVar("_Value")


class _Option(Generic[_Value]):
    """An attribute of the loader that its engine keeps."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: "ChunkLoader | None", owner: type | None = None) -> _Value:
        value = self if loader is None else getattr(engine_of(loader).options, self._name)
        return cast(_Value, value)

    def __set__(self, loader: "ChunkLoader", value: _Value) -> None:
        setattr(engine_of(loader).options, self._name, value)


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

    batch_size = _Option[int]()
    streams = _Option[int | None]()
    rewind = _Option[bool]()
    num_workers = _Option[int]()
    collate_fn = _Option[Callable[[list[Any]], Any] | None]()
    drop_last = _Option[bool]()
    accumulation_steps = _Option[int]()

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
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        # A plain fork is unsafe beside the prefetch threads.
        check_choice("start_method", start_method, ("spawn", "forkserver"))
        if num_threads is None:
            num_threads = min(max(usable_cores(), 2), _MOST_THREADS)
        options = LoaderOptions(
            batch_size=check_int("batch_size", batch_size),
            streams=None if streams is None else check_int("streams", streams),
            rewind=bool(rewind),
            num_workers=check_int("num_workers", num_workers, 0),
            num_threads=check_int("num_threads", num_threads),
            collate_fn=collate_fn,
            drop_last=bool(drop_last),
            accumulation_steps=check_int("accumulation_steps", accumulation_steps),
            prefetch_factor=check_int("prefetch_factor", prefetch_factor),
            pin_memory=pin_memory,
            timeout=timeout,
            track_origins=track_origins,
            start_method=start_method,
        )
        self._engine = Engine(dataset, options, Connection(group, distributed, timeout))

    def __repr__(self) -> str:
        options = {"streams": self.streams, "accumulation_steps": self.accumulation_steps}
        shown = "".join(f", {name}={value}" for name, value in options.items() if value)
        return (
            f"ChunkLoader({self.dataset!r}, batch_size={self.batch_size}{shown}) "
            f"at epoch {self.epoch}, step {self.step}"
        )

    @property
    def dataset(self) -> EpochDataset:
        return self._engine.dataset

    @property
    def epoch(self) -> int:
        """The current epoch, from 0."""
        return self._engine.epoch

    @property
    def task(self) -> Task | None:
        """The task that makes the batches; in a mixture, that of the first source."""
        return self._engine.blend.task

    @property
    def num_replicas(self) -> int:
        """The number of data-parallel ranks that share the data."""
        return self._engine.connection.find_ranks()[1]

    @property
    def step(self) -> int:
        """The number of batches handed out or skipped in this epoch."""
        cursor = self._engine.cursor
        return 0 if self._engine.was_rewound else cursor.start.step + cursor.steps

    @property
    def optimizer_step(self) -> int:
        """The number of optimizer steps that are complete or skipped, over all epochs."""
        return self._engine.ledger().optimizer_step

    @property
    def ends_optimizer_step(self) -> bool:
        """Whether the batch just handed out is the last of its accumulation group."""
        provenance, step = self._engine.last_batch
        return provenance.closes[step]

    @property
    def sets_accumulation(self) -> bool:
        """Whether phases decide the batches in an optimizer step, and not `accumulation_steps`."""
        return bool(self._engine.blend.shapes)

    @property
    def batches_left_in_step(self) -> int:
        """Those of its optimizer step that follow the batch just handed out."""
        provenance, step = self._engine.last_batch
        if provenance.closes[-1]:
            return provenance.closes.index(True, step) - step
        ledger = self._engine.ledger()  # which was loaded inside a step
        rules = self._engine.stage_rules(ledger)
        rows = rules.global_batch - ledger.into_rows
        return len(rules.batch_sizes(rows, False, ledger.into_group))

    @property
    def origins(self) -> list[list[Any]]:
        """For each row of the batch just handed out, where its documents came from."""
        if not self._engine.options.track_origins:
            raise ChunkDataError("Origins are recorded only with track_origins=True.")
        return Provenance.origins_of(*self._engine.last_batch)

    @property
    def source_ids(self) -> list[int]:
        """For each row of the batch just handed out, the index of its source; -1 for filler."""
        ids = Provenance.source_ids(*self._engine.last_batch)
        return ids if self._engine.blend.is_mixture else [each for each in ids if each >= 0]

    @property
    def stats(self) -> Stats:
        """What was delivered, left out and changed, over all ranks and epochs."""
        engine = self._engine
        stats = Stats.of(engine.ledger_of_run(), engine.blend, engine.waited, engine.slowest_rank)
        if engine.undecodable:  # Only this rank knows of these: they are found after planning.
            stats.left_out[UNDECODABLE] = engine.undecodable
        return stats

    @property
    def progress(self) -> float:
        """The fraction of the epoch that all ranks together have done, for progress bars."""
        return epoch_progress(self._engine.ledger(), self._engine.blend)

    def estimate_steps(self, *, exact: bool = False) -> int:
        """Each rank's batches in the current epoch, from a sample of the data. Equal on all ranks.

        `exact` reads and tokenizes everything. Once the process group has started, the ranks share
        that work, so all of them must call it.
        """
        engine = self._engine
        if engine.blend.is_endless:
            raise ChunkDataError("With cycle=True an epoch has no end. Choose a number of steps.")
        ledger = engine.ledger()
        start = ledger.rewound(engine.epoch)
        return estimate_steps(engine.rules(ledger), start, engine.connection if exact else None)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch just handed out. Equal on all ranks; no communication."""
        return self.bookmark()()

    def bookmark(self) -> Callable[[], dict[str, Any]]:
        """A function that gives the state as of now. It costs nothing until it is called."""
        position = self._engine.bookmark()
        return lambda: encode_state(*position())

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
        ledger, saved = decode_state(state)
        changes = self._engine.restore(
            ledger, saved, adapt, force_override_state_dict, verifies=True
        )
        return changes if adapt else None

    def peek(self) -> Any:
        """The next batch, or None at the end of the epoch. Position and `stats` stay as they are.

        Outside a loop it starts and stops the loader as `iter()` does, so all ranks must call it.
        """
        return peek_batch(self._engine)

    def skip(self, steps: int) -> None:
        """Pass over the next optimizer steps, as far as the epoch goes. All ranks must call it."""
        skip_steps(self._engine, check_int("steps", steps, 0))

    def set_weights(self, weights: Weights) -> None:
        """Mix by these from the next optimizer step to the end of its phase. Call it on all ranks.

        Args:
            weights: A list, or a dict by name, in which sources that are paused may be left out.
        """
        ledger, blend = self._engine.ledger(), self._engine.blend
        if blend.join or blend.delivers_all:
            raise ChunkDataError(
                "set_weights needs a mixture that follows weights, and this loader delivers all of "
                "its data once. Give a CombinedDataset phases, or weights and cycle=True."
            )
        rules = self._engine.stage_rules(ledger)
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
        self._engine.steer(ledger.steering.with_weights(ledger.next_step, blend, phase, own))

    def exclude(self, documents: Any) -> None:
        """Make padding of these documents from the next optimizer step on. Call it on all ranks.

        Args:
            documents: Their names as `trace` prints them, such as `["a.jsonl:17"]`; or the path of
                a file with such a name in each line.
        """
        if self._engine.blend.join:
            raise ChunkDataError(NO_PARALLEL_EXCLUSIONS)
        shelves = {name: each.source().shelf for name, each in self._engine.blend.sources.items()}
        ledger, names = self._engine.ledger(), names_by_source(documents, shelves)
        new = self._engine.edition.not_excluded(names, ledger.steering)
        affected = [name for name in new if new[name]]
        self._refuse_reading_again(affected, "Give it exclude= from the start, or a transform.")
        self._engine.exclude_calls.append(names)
        self._engine.steer(ledger.steering.with_excluded(ledger.next_step, new))

    def _refuse_reading_again(self, sources: list[str], remedy: str) -> None:
        for name in sources if self._engine.live_run else ():
            if self._engine.blend.sources[name].source().reader.is_one_shot:
                raise ChunkDataError(
                    f"This call would make the source {name!r} read its open samples again, and it "
                    f"is a one-shot iterator. {remedy}"
                )

    def close(self) -> None:
        """Stop all threads and workers. The position stays, and the loader can be used again."""
        self._engine.connection.close()

    def __enter__(self) -> "ChunkLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        return begin_epoch(self._engine)


def engine_of(loader: ChunkLoader) -> Engine:
    """For the package's own use: tracing, planning and the adapters."""
    return loader._engine
