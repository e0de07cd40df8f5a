"""The loader."""

import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from chunkdata.common.checks import check_choice, check_int
from chunkdata.common.settings import differences
from chunkdata.dataset import EpochDataset
from chunkdata.errors import ChunkDataError, warn
from chunkdata.loading.assembly import Assembler, Delivery
from chunkdata.loading.batches import Batches
from chunkdata.loading.bookmark import Bookmark
from chunkdata.loading.counting import count_rows, count_steps, estimate_rows
from chunkdata.loading.ledger import Ledger, SourceLedger
from chunkdata.loading.lockstep import Lockstep
from chunkdata.loading.planner import Planner
from chunkdata.loading.prefetch import Lane
from chunkdata.loading.producer import Producer
from chunkdata.loading.ranks import Connection
from chunkdata.loading.rounds import make_rounds
from chunkdata.loading.state import Settings, decode_state, encode_state
from chunkdata.loading.stats import Stats, epoch_progress
from chunkdata.loading.supply import Supply
from chunkdata.loading.threads import Patience
from chunkdata.loading.workers import Workers
from chunkdata.mixing.blend import blend_of
from chunkdata.shuffling.recipe import Route
from chunkdata.tasks.protocol import Task


class ChunkLoader:
    """Batches of a dataset: each sample once over all ranks, in equal steps, and resumable.

    It is not a DataLoader on purpose, since trainers shard those a second time.

    Args:
        num_workers: Processes for readers and transforms in pure Python. With 0, threads prefetch.
        drop_last: Leave out, and count, the rows that do not fill a last step on all ranks.
        accumulation_steps: Batches to an optimizer step, for `num_items_in_batch`.
        prefetch_factor: Rounds of batches (up to 16 MB each) to keep ready.
        pin_memory: None pins where CUDA is available.
        group: The data-parallel process group, if it is not all processes.
        distributed: False runs alone on purpose, as for evaluation on one rank.
        timeout: Seconds to wait for a reader, a worker or another rank.
        track_origins: Record the file and position of each document, in `origins`.
        start_method: How workers start: "spawn" or "forkserver".
    """

    def __init__(
        self,
        dataset: EpochDataset,
        batch_size: int,
        *,
        num_workers: int = 0,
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
        self.num_workers = check_int("num_workers", num_workers, 0)
        # A task's own is what the loader does anyway, and that way it adds filler rows.
        own = [source.task.collate for source in self._blend.sources.values() if source.task]
        self.collate_fn = None if collate_fn in own else collate_fn
        self.drop_last = bool(drop_last)
        self.accumulation_steps = check_int("accumulation_steps", accumulation_steps)
        self._prefetch_factor = check_int("prefetch_factor", prefetch_factor)
        self._pin_memory = pin_memory is not False and torch.cuda.is_available()
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._timeout = timeout
        self._track_origins = track_origins
        # A plain fork is unsafe beside the prefetch threads.
        check_choice("start_method", start_method, ("spawn", "forkserver"))
        self._start_method = start_method
        samplers = [source.chunk_sampler for source in self._blend.sources.values()]
        self._connection = Connection(samplers, group, distributed, timeout)
        weakref.finalize(self, self._connection.close)

        sources = dict.fromkeys(self._blend.sources, SourceLedger())
        self._bookmark = Bookmark(dataset, Ledger(sources, dataset.epoch), self._connection.stop)
        self._said: set[str] = set()

    @property
    def epoch(self) -> int:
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
        """The number of batches handed out in this epoch."""
        return self._bookmark.step

    @property
    def ends_optimizer_step(self) -> bool:
        """Whether the batch just handed out is the last of its accumulation group."""
        return self._bookmark.delivery.ends_group

    @property
    def origins(self) -> list[list[Any]]:
        """For each row of the batch just handed out, where its documents came from."""
        if not self._track_origins:
            raise ChunkDataError("Origins are recorded only with track_origins=True.")
        return self._bookmark.delivery.origins or []

    @property
    def source_ids(self) -> list[int]:
        """For each row of the batch just handed out, the index of its source; -1 for filler."""
        return self._bookmark.delivery.source_ids or [0] * self._bookmark.delivery.rows

    @property
    def stats(self) -> Stats:
        return Stats.of(self._bookmark.ledger(), self._blend)

    @property
    def progress(self) -> float:
        """The fraction of the epoch that all ranks together have done, for progress bars."""
        return epoch_progress(self._bookmark.ledger(), self._blend)

    def estimate_steps(self, *, exact: bool = False) -> int:
        """Each rank's batches in the current epoch, from a sample of the data. Equal on all ranks.

        `exact` reads and tokenizes everything. Once the process group has started, the ranks share
        that work, so all of them must call it.
        """
        blend, ranks = self._blend, self.num_replicas
        if blend.until == "never":
            raise ChunkDataError("With cycle=True an epoch has no end. Choose a number of steps.")
        sources = list(zip(blend.sources.values(), blend.cache_shares(), strict=True))
        if exact:
            rows = self._connection.sum_over_ranks(
                lambda lanes: [count_rows(*source, ranks, lanes) for source in sources]
            )
        else:
            rows = [estimate_rows(*source, ranks) for source in sources]
        first_step = self._bookmark.ledger().first_step
        return count_steps(blend, rows, ranks, self.batch_size, self.drop_last, first_step)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch just handed out. Equal on all ranks; no communication."""
        return encode_state(self._bookmark.ledger(), self._settings)

    def bookmark(self) -> Callable[[], dict[str, Any]]:
        """A function that gives the state as of now. It costs nothing until it is called."""
        ledger = self._bookmark.later()
        return lambda: encode_state(ledger(), self._settings)

    def load_state_dict(
        self, state: Mapping[str, Any], *, force_override_state_dict: bool = False
    ) -> None:
        """Make the next `iter()` continue from `state`, on any ranks and batch size.

        A state from other data or settings is refused. With `force_override_state_dict` the
        constructor's settings win instead, and a warning says which samples will repeat.
        """
        ledger = decode_state(state, self._settings, force_override_state_dict)
        if force_override_state_dict and ledger.shape != self._shape():
            ledger = replace(ledger, into_group=0)
        self._check_group(ledger)
        self._connection.stop()
        self.dataset.reset(ledger.epoch)
        self._bookmark.put(ledger, restored=True)
        self._bookmark.delivery = Delivery(None, ends_group=not ledger.into_group)

    def close(self) -> None:
        """Stop all threads and workers. The position stays, and the loader can be used again."""
        self._connection.close()

    def __enter__(self) -> "ChunkLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        lockstep, patience = self._connection.start()
        workers = None
        try:
            ledger = self._bookmark.ledger()
            if not self._bookmark.restored:
                ledger = ledger.rewound(ledger.epoch)
            self._check_group(ledger)
            self._agree(ledger, lockstep)
            ledger = replace(ledger, shape=self._shape())
            if ledger.finished:
                self._bookmark.put(ledger)
                return Batches(None, self._bookmark, ledger.epoch, self._tell)
            recipes = [each.recipe(self._track_origins) for each in self._blend.sources.values()]
            workers = Workers(recipes, self.num_workers, self._start_method)
            producer = self._start(ledger, workers, lockstep, patience)
        except BaseException as error:
            patience.cancel()
            if workers:
                workers.close(0)
            if isinstance(error, Exception):
                lockstep.leave(error)
            raise
        self._connection.producer = producer
        return Batches(producer, self._bookmark, ledger.epoch, self._tell)

    def _start(
        self, ledger: Ledger, workers: Workers, lockstep: Lockstep, patience: Patience
    ) -> Producer:
        blend = self._blend
        # Sources share the builders, so each keeps fewer blocks under way.
        depth = max(1, -(-2 * workers.build_slots // len(blend.sources)))

        def open_lane(route: Route, source: int) -> Lane:
            return Lane(route, source, workers, patience, depth)

        supply = Supply(blend, workers.recipes, ledger, lockstep, open_lane, self.batch_size)
        orders = {name: source.order for name, source in supply.ledger.sources.items()}
        lockstep.agree({f"the sampler's order ({name})": each for name, each in orders.items()})
        planner = Planner(blend, supply, self.batch_size, self.drop_last)
        assembler = Assembler(
            blend, self.batch_size, self.collate_fn, self._pin_memory, lockstep.rank
        )
        self._bookmark.put(supply.ledger)
        rounds = make_rounds(supply, planner, assembler, lockstep)
        device = torch.cuda.current_device() if self._pin_memory else None
        return Producer(rounds, self._prefetch_factor, lockstep, patience, workers, device)

    def _tell(self, notices: dict[str, str]) -> None:
        for kind in notices.keys() - self._said:
            self._said.add(kind)
            warn(notices[kind])

    def _agree(self, ledger: Ledger, lockstep: Lockstep) -> None:
        self._connection.check_samplers()
        if lockstep.ranks == 1:
            return
        mine: dict[str, Any] = {"sources": list(self._settings)}
        for name, kinds in self._settings.items():
            suffix = f" of source {name!r}" if self._blend.is_mixture else ""
            mine |= {key + suffix: value for each in kinds.values() for key, value in each.items()}
        mine |= self._blend.settings() | {
            "batch_size": self.batch_size,
            "drop_last": self.drop_last,
            "accumulation_steps": self.accumulation_steps,
            "track_origins": self._track_origins,
            "epoch": ledger.epoch,
            "step": ledger.step,
        }
        lockstep.agree(mine)
        lockstep.agree({"the loaded state": encode_state(ledger, self._settings)["checksum"]})

    @cached_property
    def _settings(self) -> Settings:
        settings = {
            name: {"data": source.data_settings(), "rows": source.row_settings()}
            for name, source in self._blend.sources.items()
        }
        as_saved: Settings = json.loads(json.dumps(settings))
        return as_saved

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
