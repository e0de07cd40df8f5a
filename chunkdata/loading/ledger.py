"""The ledger: every rank's position in every source. All ranks keep the same one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.common.tally import Tally
from chunkdata.shuffling.blocks import Mark
from chunkdata.shuffling.places import Geometry, Place


@dataclass(frozen=True)
class SourceLedger:
    geometry: Geometry | None = None  # None until the pass begins
    lap: int = 0  # passes finished in this epoch
    # For each earlier deal of this pass, the number of chunks that each of its ranks opened.
    history: tuple[tuple[int, ...], ...] = ()
    places: tuple[Place, ...] = ()
    order: str = ""  # hash of the order, if a sampler subclass made it
    done: int = 0  # of this pass, in the unit of `Mark.extent`
    # Over all epochs:
    rows: int = 0
    passes: int = 0
    # Each rank's blocks that are built but not wholly delivered. Never saved.
    offered: tuple[tuple[Mark, ...], ...] = ()

    def on_ranks(self, ranks: int, geometry: Geometry) -> "SourceLedger":
        """Ready to go on with `ranks` ranks: for a new number, all that is left is dealt afresh."""
        history, places = self.history, self.places
        if len(places) != ranks:
            if places:
                history += (tuple(place.opened for place in places),)
            cursors = [cursor for place in places for cursor in place.cursors]
            places = tuple(Place(0, tuple(cursors[rank::ranks])) for rank in range(ranks))
        geometry = self.geometry or geometry
        return replace(
            self, geometry=geometry, history=history, places=places, offered=((),) * ranks
        )

    def rewound(self) -> "SourceLedger":
        return SourceLedger(rows=self.rows, passes=self.passes)

    def after(self, taken: Sequence[int] | None, tally: Tally) -> "SourceLedger":
        """After each rank's next `taken` rows; with None, after all that they have offered."""
        places, offered, done = list(self.places), list(self.offered), self.done
        for rank, marks in enumerate(offered):
            wanted = None if taken is None else taken[rank]
            while marks and wanted != 0:
                mark, marks = marks[0], marks[1:]
                rows = mark.left if wanted is None else min(wanted, mark.left)
                wanted = None if wanted is None else wanted - rows
                places[rank] = mark.advance(places[rank], rows, len(self.history))
                done += mark.extent_before(mark.cursor.row + rows) - mark.counted
                if mark.tally:
                    tally.add(mark.tally)
                if rows < mark.left:
                    cursor = mark.cursor._replace(row=mark.cursor.row + rows)
                    marks = (mark._replace(cursor=cursor, tally=None), *marks)
            offered[rank] = marks
        rows = self.rows + sum(taken or ())
        return replace(self, places=tuple(places), offered=tuple(offered), done=done, rows=rows)


@dataclass(frozen=True)
class Ledger:
    sources: dict[str, SourceLedger]
    epoch: int = 0
    step: int = 0  # batches handed out in this epoch
    first_step: int = 0  # batches of the epochs that were finished before it
    finished: bool = False  # the epoch has nothing left
    # Of the last step, so that a group of accumulated steps is not resumed in another shape.
    shape: tuple[int, int, int] = (0, 0, 1)  # ranks, batch size, accumulation steps
    into_group: int = 0  # batches of an unfinished group that were handed out
    group_targets: int = 0  # of that whole group
    # Over all epochs and ranks: steps, samples, tokens, padding and targets.
    totals: tuple[int, ...] = (0, 0, 0, 0, 0)
    tally: Tally = field(default_factory=Tally)

    def rewound(self, epoch: int) -> "Ledger":
        """The start of an epoch. The counts go on."""
        sources = {name: source.rewound() for name, source in self.sources.items()}
        first_step = self.first_step + (self.step if epoch != self.epoch else 0)
        return Ledger(sources, epoch, 0, first_step, totals=self.totals, tally=self.tally)


class Offered(NamedTuple):
    source: str
    marks: Sequence[Sequence[Mark]]  # for each rank


class Taken(NamedTuple):
    source: str
    step: int
    rows: Ints  # `[step, rank]`, from `step` on


class PassEnded(NamedTuple):
    source: str
    step: int
    following: SourceLedger | None  # the next pass, if there is one
    dropped: int = 0  # rows, under drop_last


Event = Offered | Taken | PassEnded


@dataclass(frozen=True)
class Journal:
    """What happens to a ledger in the next few steps, which are numbered from 0.

    Steps are planned ahead, but the ledger is asked for as of the batch just handed out. So it is
    worked out from here only when someone asks.
    """

    before: Ledger
    events: Iterable[Event]
    totals: Ints  # `[step, total]`
    group_targets: Sequence[int]
    ends_epoch: bool

    def ledger(self, steps: int) -> Ledger:
        sources, tally = dict(self.before.sources), self.before.tally.copy()
        finished = self.ends_epoch and steps == len(self.totals)
        for event in self.events:
            source = sources[event.source]
            if isinstance(event, Offered):
                pairs = zip(source.offered, event.marks, strict=True)
                source = replace(source, offered=tuple((*old, *new) for old, new in pairs))
            elif event.step >= steps and not finished:
                continue
            elif isinstance(event, Taken):
                source = source.after(event.rows[: steps - event.step].sum(0).tolist(), tally)
            else:
                source = source.after(None, tally)
                if event.dropped:
                    tally.left_out["drop_last_rows"] += event.dropped
                source = replace(
                    event.following or source, rows=source.rows, passes=source.passes + 1
                )
            sources[event.source] = source
        into_group = 0 if finished else (self.before.into_group + steps) % self.before.shape[2]
        return replace(
            self.before,
            sources=sources,
            step=self.before.step + steps,
            finished=finished,
            into_group=into_group,
            group_targets=self.group_targets[steps - 1] if into_group else 0,
            totals=tuple((np.array(self.before.totals) + self.totals[:steps].sum(0)).tolist()),
            tally=tally,
        )
