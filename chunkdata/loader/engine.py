"""What a `ChunkLoader` runs on: its options, its position, and the rules that hold there.

Users never see it. The rest of the package reaches it through `engine_of` in `loader.py`.
"""

import copy
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from chunkdata.data.blend import Blend, StepShape
from chunkdata.data.epochs import EpochDataset
from chunkdata.data.mixing import blend_of
from chunkdata.errors import ChunkDataError, differences, warn
from chunkdata.loader.batches import Provenance
from chunkdata.loader.changes import Changes
from chunkdata.loader.connection import Connection
from chunkdata.loader.cursor import Cursor
from chunkdata.loader.edition import Edition
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.resuming import fit_ledger, fit_steering, verify_open_blocks
from chunkdata.loader.rules import Rules
from chunkdata.loader.run import Run
from chunkdata.loader.state import Setup, as_decoded
from chunkdata.loader.steering import Steering
from chunkdata.stream.excluding import Names
from chunkdata.stream.geometry import USUAL_STREAMS, StreamCount


@dataclass
class LoaderOptions:
    """`ChunkLoader` describes and checks them."""

    batch_size: int
    streams: int | None
    rewind: bool
    num_workers: int
    num_threads: int
    collate_fn: Callable[[list[Any]], Any] | None
    drop_last: bool
    accumulation_steps: int
    prefetch_factor: int
    pin_memory: bool | None
    timeout: float
    track_origins: bool
    start_method: str


class Engine:
    def __init__(
        self, dataset: EpochDataset, options: LoaderOptions, connection: Connection
    ) -> None:
        self._given = Edition(blend := blend_of(dataset))
        self._loaded = -1, self._given  # a loaded state's epoch, and its defaults
        self.dataset, self.options, self.connection = dataset, options, connection
        weakref.finalize(self, connection.close)

        # A task's own is what the loader does anyway, and that way it adds filler rows.
        if options.collate_fn in [each.task.collate for each in blend.datasets if each.task]:
            options.collate_fn = None
        has_tasks = bool(blend.task) and all(each.task for each in blend.datasets)
        self.adds_filler = has_tasks and not options.collate_fn
        self.repeats_first_epoch = False  # Each iteration gives it, from its start.

        excluded = {name: each.exclude for name, each in blend.sources.items()}
        fresh = Ledger.fresh(len(blend.sources), dataset.epoch, self._fixed_streams)
        self.place(replace(fresh, steering=Steering().with_excluded(0, excluded)))
        self.exclude_calls: list[dict[str, Names]] = []  # which outlast loading a state
        self.last_batch = Provenance.of_no_batch(True), 0
        # Of this rank and since the loader was made, so they are in no state:
        self.waited, self.slowest_rank, self.undecodable = 0.0, 0, 0
        self._muted: set[str] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        weakref.finalize(self, self.connection.close)

    @property
    def epoch(self) -> int:
        return self.cursor.epoch(self.dataset.requests())

    @property
    def was_rewound(self) -> bool:
        """Through the dataset, since the cursor was placed."""
        return self.cursor.was_rewound(self.dataset.requests())

    @property
    def is_resumed(self) -> bool:
        return self.cursor.is_resumed and not self.was_rewound

    @property
    def end_of_run(self) -> Ledger | None:
        """The last ledger of a cycling run, while the loader rests behind it."""
        return None if self.was_rewound else self.cursor.end_of_run

    @property
    def live_run(self) -> Run | None:
        run = self.connection.run
        return run if run and not run.is_stopped and not self.was_rewound else None

    @property
    def edition(self) -> Edition:
        return self._edition_of(self.epoch)

    def _edition_of(self, epoch: int) -> Edition:
        return self._loaded[1] if epoch == self._loaded[0] else self._given

    @property
    def blend(self) -> Blend:
        return self.edition.blend

    @property
    def shape(self) -> tuple[int, int, int]:
        """As `Ledger.shape`."""
        ranks = self.connection.find_ranks()[1]
        return ranks, self.options.batch_size, self.options.accumulation_steps

    @property
    def _fixed_streams(self) -> StreamCount | None:
        return StreamCount(self.options.streams, True) if self.options.streams else None

    def ledger(self) -> Ledger:
        """As of the batch just handed out."""
        return self.cursor.ledger(self.epoch if self.was_rewound else None)

    def ledger_of_run(self) -> Ledger:
        """Where a run has ended, its last, and not that of the epoch after it."""
        return self.end_of_run or self.ledger()

    def bookmark(self) -> Callable[[], tuple[Ledger, Setup]]:
        """A function that gives what a state holds, as of now."""
        cursor, epoch = copy.copy(self.cursor), self.epoch if self.was_rewound else None
        end = self.end_of_run
        edition = self._edition_of(end.epoch if end else self.epoch)
        return lambda: (end or cursor.ledger(epoch), edition.setup)

    def saved(self) -> tuple[Ledger, Setup]:
        """For `restore`, as if it had been through a state."""
        return as_decoded(*self.bookmark()())

    def rules(self, ledger: Ledger, blend: Blend | None = None) -> Rules:
        """With the weights that hold at this ledger, and with the loader's own shape."""
        shape = self.shape
        streams = ledger.streams or StreamCount(max(USUAL_STREAMS, shape[0]))
        steering = ledger.steering.until(ledger.optimizer_step)
        blend = steering.applied(blend or self.blend, ledger.first_group)
        return Rules(blend, *shape, self.options.drop_last, streams, self.adds_filler)

    def stage_rules(self, ledger: Ledger, blend: Blend | None = None) -> Rules:
        """As `rules`, but with the shape of the ledger's phase."""
        rules = self.rules(ledger, blend).in_stage(ledger.tokens_before_step)
        sources = self.edition.at_length(rules.shape.seq_len).blend.sources
        return rules._replace(blend=replace(rules.blend, sources=sources))

    def begun(self, ledger: Ledger) -> Ledger:
        """With the shape and the streams that its next step has in this loader."""
        rules = self.rules(ledger)
        stage = rules.in_stage(ledger.tokens_before_step).shape
        return replace(ledger, shape=self.shape, stage=stage, streams=rules.streams)

    def place(self, ledger: Ledger, *, is_kept: bool = False, is_resumed: bool = False) -> None:
        """Go to a ledger of this loader's own."""
        self.cursor = Cursor(ledger, self.dataset.requests(), is_kept, is_resumed)

    def restore(
        self, ledger: Ledger, saved: Setup, adapt: bool, force: bool, verifies: bool = False
    ) -> Changes:
        """Go to a ledger that was saved with this setup, which may differ from the loader's."""
        edition, streams = self._given.as_saved(saved), self._fixed_streams
        ledger, changes = fit_ledger(ledger, saved, edition, streams, adapt, force)
        if edition is not self._given and not ledger.step:  # Nothing of this epoch was made so.
            edition, ledger = self._given, ledger.rewound(ledger.epoch)
        if force and self._misfit(ledger):
            ledger = replace(ledger, into_group=0, into_rows=0)
        if changes.lines and adapt and ledger.into_group and not force:
            raise ChunkDataError(
                f"{changes.lines[0]} But the state was saved inside an optimizer step, so it "
                "cannot adapt. Save only when loader.ends_optimizer_step is true."
            )
        self.check_open_step(ledger)
        ledger = fit_steering(ledger, saved, edition, self.exclude_calls, changes)
        self.connection.stop()
        if verifies:
            verify_open_blocks(edition, self.rules(ledger, edition.blend), ledger, adapt)
        self.dataset.follow(ledger.epoch)
        self.place(ledger, is_kept=True, is_resumed=True)
        self._loaded = ledger.epoch, edition
        self.last_batch = Provenance.of_no_batch(not ledger.into_group), 0
        return changes

    def check_open_step(self, ledger: Ledger) -> None:
        if ledger.into_group and (found := self._misfit(ledger)):
            raise ChunkDataError(
                f"The state was saved inside an optimizer step, after {ledger.into_group} of its "
                f"batches, and that step can be finished only as it began: {found}. "
                "Save only when loader.ends_optimizer_step is true."
            )

    def _misfit(self, ledger: Ledger) -> str:
        """How the shape of the ledger's last step differs from that of a step there now."""
        names = "ranks", "batch_size", "accumulation_steps", *StepShape._fields
        shapes = ((*each.shape, *each.stage) for each in (ledger, self.begun(ledger)))
        saved, own = (dict(zip(names, each, strict=True)) for each in shapes)
        return differences(saved, own, ("in the state", "here"))

    def steer(self, steering: Steering) -> None:
        """A run under way plans anew once it is between two optimizer steps."""
        self.cursor.steer(steering)
        if run := self.connection.run:
            run.is_outdated = True

    def tell(self, notices: Mapping[str, str]) -> None:
        """Warn once of each kind."""
        for kind in notices.keys() - self._muted:
            self.mute(kind)
            warn(notices[kind])

    def mute(self, kind: str) -> None:
        self._muted.add(kind)
