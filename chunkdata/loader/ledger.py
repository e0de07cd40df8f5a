"""The ledger: where every stream of every source stands. All ranks keep the same one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from chunkdata.arrays import Floats, Ints
from chunkdata.data.blend import Shape
from chunkdata.loader.absences import Absence
from chunkdata.loader.steering import Steering
from chunkdata.stream.geometry import Geometry, StreamCount
from chunkdata.stream.position import Mark, Position, Route, advance
from chunkdata.stream.reading import Reading
from chunkdata.stream.source import Part, Source
from chunkdata.tally import Tally

# The columns of `Ledger.counts`.
ROWS, SAMPLES, TOKENS, PADDING, TARGETS, PASSES = range(6)

# A source's number and a lap: the passes over it that were finished before, in this epoch.
Key = tuple[int, int]


def sources_of(spans: dict[Key, slice]) -> Ints:
    """The source of each stream."""
    return np.repeat([key[0] for key in spans], [s.stop - s.start for s in spans.values()])


@dataclass(frozen=True)
class Pass:
    """One pass over one source. Its streams are those of its parts, end to end."""

    parts: tuple[Part, ...] = ()  # none until it begins
    routes: tuple[Route, ...] = ()
    given: tuple[int, ...] = ()  # each stream's rows since the streams last changed
    geometry: Geometry | None = None  # of each stream
    budget: int = 0  # the cache that it was divided for; 0 if it must be divided anew
    order: str = ""  # hash of the order, if a sampler subclass made it,
    order_ranks: int = 1  # and the ranks that it made it for
    done: int = 0  # in the unit of `Mark.extent`
    is_over: bool = False  # and no other follows in this epoch
    limit: float = 0.0  # the `max_passes` that has ended it early, if one has
    lengths: tuple[int, int] | None = None  # of the task that its open blocks were built by
    absences: tuple[Absence, ...] = ()
    # Each stream's blocks that are built but not wholly delivered. Never saved.
    offered: tuple[tuple[Mark, ...], ...] = ()

    @property
    def has_begun(self) -> bool:
        return any(len(route) > 1 or route[0].first or route[0].deal for route in self.routes)

    def by_part(self) -> list[tuple[Part, Sequence[Route]]]:
        ends = np.cumsum([part.streams for part in self.parts]).tolist()
        pairs = zip(self.parts, ends, strict=True)
        return [(part, self.routes[end - part.streams : end]) for part, end in pairs]

    def with_parts(self, parts: Sequence[tuple[Part, Sequence[Route]]]) -> "Pass":
        routes = tuple(route for _, own in parts for route in own)
        given = (0,) * len(routes)
        return replace(self, parts=tuple(part for part, _ in parts), routes=routes, given=given)

    def with_positions(self, change: Callable[[Position], Position]) -> "Pass":
        """For those of its open windows."""
        routes = tuple((*map(change, route[:-1]), route[-1]) for route in self.routes)
        return replace(self, routes=routes)

    def readings(self, source: Source, epoch: int, lap: int) -> list[Reading]:
        """For each stream, that of its part."""
        assert self.geometry is not None
        parts = (
            source.reading(part, self.geometry, epoch, lap, number, order_ranks=self.order_ranks)
            for number, part in enumerate(self.parts)
        )
        return [each for each in parts for _ in range(each.deals[-1].seats)]

    def after(self, taken: Ints | None, tally: Tally) -> "Pass":
        """After each stream's next `taken` rows; with None, after all that they have offered."""
        routes, offered, done = list(self.routes), list(self.offered), self.done
        if taken is None:
            wanted, given = [sum(m.left for m in marks) + 1 for marks in offered], self.given
        else:
            wanted, given = taken.tolist(), tuple((taken + self.given).tolist())
        for stream, count in enumerate(wanted):
            if not (count and (marks := offered[stream])):
                continue
            for used, mark in enumerate(marks, 1):  # noqa: B007
                rows = min(count, left := mark.left)
                done += mark.extent_of(rows)
                if mark.tally or mark.blanks:
                    mark.count_into(tally, rows)
                if not (count := count - rows):
                    break
            routes[stream], offered[stream] = advance(routes[stream], mark, rows), marks[used:]
            if rows < left:
                rest = structs.replace(mark, position=routes[stream][0], tally=None)
                offered[stream] = rest, *marks[used:]
        return replace(self, routes=tuple(routes), given=given, done=done, offered=tuple(offered))


class PassEnd(NamedTuple):
    row: int  # of the plan: it counts once the row of this number has been delivered
    key: Key
    follows: bool  # whether the source goes on with another lap
    dropped: int = 0  # rows, under drop_last
    limit: float = 0.0  # as in `Pass`


class Plan(NamedTuple):
    """The next steps, numbered from 0. A stream gives its rows in the order listed."""

    # For each row:
    steps: Ints
    streams: Ints  # numbered over all passes, as in `spans`
    ranks: Ints  # that gets it
    # For each step:
    makers: Ints  # the source whose task makes the batches
    groups: Ints  # the optimizer step that it is of
    drawn: Ints  # rows of the epoch's sequence, from the start of the plan to the end of this step
    spans: dict[Key, slice]
    ends: list[PassEnd]
    ends_epoch: bool
    dropped: int = 0  # rows at the end of the epoch, under drop_last
    unfinished: Sequence[int] = ()  # sources that the end of the epoch leaves rows in
    ends_stage: bool = False  # and the epoch goes on in another shape


class Course(NamedTuple):
    """A plan, and what all ranks together found its steps to deliver."""

    plan: Plan
    counts: Ints  # `[step, source, count]`
    targets: Ints | Floats  # of each step's whole optimizer step, or the sum of their weights
    seq_len: int


@dataclass(frozen=True)
class Ledger:
    # Each source's current pass, and the later ones that the streams have opened already.
    passes: dict[Key, Pass]
    laps: tuple[int, ...]
    # `[source, count]` over all ranks and epochs. A last row has what belongs to no source.
    counts: Ints
    epoch: int = 0
    # In this epoch, also what was skipped:
    step: int = 0  # batches
    group: int = 0  # optimizer steps that are complete
    drawn: int = 0  # rows
    tokens_drawn: int = 0  # rows times their seq_len
    finished: bool = False  # the epoch has nothing left
    # The batches and optimizer steps of the epochs before it:
    first_step: int = 0
    first_group: int = 0
    # Of the last step, so that a group of accumulated steps is not resumed in another shape.
    shape: tuple[int, int, int] = (0, 0, 1)  # ranks, batch size, accumulation steps
    stage: Shape = field(default_factory=Shape)  # as its phase has it
    into_group: int = 0  # batches of an unfinished group that were handed out
    into_rows: int = 0  # in those batches
    group_targets: float = 0  # of that whole group
    steps: int = 0  # handed out, over all epochs
    tally: Tally = field(default_factory=Tally)
    mixed_since: int = 0  # the optimizer step at which weights or phases last changed
    shuffled_since: int = 0  # and that from which today's algorithm has made the order
    streams: StreamCount | None = None  # None until the user or the first iteration has chosen
    steering: Steering = field(default_factory=Steering)

    @classmethod
    def fresh(cls, sources: int, epoch: int, streams: StreamCount | None = None) -> "Ledger":
        passes = {(source, 0): Pass() for source in range(sources)}
        counts = np.zeros((sources + 1, PASSES + 1), np.int64)
        return cls(passes, (0,) * sources, counts, epoch, streams=streams)

    @property
    def optimizer_step(self) -> int:
        return self.first_group + self.group

    @property
    def next_step(self) -> int:
        """The first optimizer step that has not begun."""
        return self.optimizer_step + bool(self.into_group)

    @property
    def tokens_before_step(self) -> int:
        """Where phases have shapes: as the current optimizer step began."""
        return self.tokens_drawn - self.into_rows * self.stage.seq_len

    def current(self) -> list[Pass]:
        return [self.passes[key] for key in enumerate(self.laps)]

    def reopened(self, max_passes: Sequence[float]) -> "Ledger":
        """A cycling source that had run out goes on if it may have more passes now."""
        passes = {}
        for (source, lap), own in zip(enumerate(self.laps), self.current(), strict=True):
            if 0 < own.limit < max_passes[source]:
                passes[source, lap] = replace(own, is_over=False, limit=0.0)
            elif own.is_over and not own.limit and lap + 1 < max_passes[source]:
                passes[source, lap + 1] = Pass()
            else:
                passes[source, lap] = own
        laps = tuple(lap for _, lap in passes)
        return replace(self, laps=laps, passes=passes)

    def rewound(self, epoch: int) -> "Ledger":
        """The start of an epoch. The counts go on."""
        moves_on = epoch != self.epoch
        first_group = self.first_group + self.group * moves_on
        return replace(
            Ledger.fresh(len(self.laps), epoch, self.streams),
            counts=self.counts,
            first_step=self.first_step + self.step * moves_on,
            first_group=first_group,
            steering=self.steering.rewound(first_group),
            steps=self.steps,
            tally=self.tally,
            mixed_since=self.mixed_since,
            shuffled_since=self.shuffled_since
            if moves_on
            else min(self.shuffled_since, self.first_group),
        )

    def after(self, course: Course, steps: int) -> "Ledger":
        """After so many steps of a course that begins here."""
        plan, counts, targets, seq_len = course
        finished = plan.ends_epoch and steps == len(plan.makers)
        rows = int(np.searchsorted(plan.steps, steps))
        passes, laps, tally = dict(self.passes), list(self.laps), self.tally.copy()
        total = max(span.stop for span in plan.spans.values())
        taken = np.bincount(plan.streams[:rows], minlength=total)
        for key, span in plan.spans.items():
            if taken[span].any():
                passes[key] = passes[key].after(taken[span], tally)
        totals = self.counts.copy()
        totals[:-1, :PASSES] += counts[:steps].sum(0)
        dropped = plan.dropped * finished
        for end in plan.ends:
            if end.row < rows or finished:
                own = passes[end.key] if end.limit else passes[end.key].after(None, tally)
                passes[end.key] = replace(own, is_over=True, limit=end.limit)
                totals[end.key[0], PASSES] += not end.limit
                dropped += end.dropped
                if end.follows:
                    del passes[end.key]
                    laps[end.key[0]] += 1
        if dropped:
            tally.left_out["drop_last_rows"] += dropped
        drawn = int(plan.drawn[steps - 1]) if steps else 0
        if steps == len(plan.groups):
            groups, into_group, into_rows = int(plan.groups[-1]) + 1 if steps else 0, 0, 0
            groups += not steps and self.into_group > 0
        elif groups := int(plan.groups[steps]):
            first = int(plan.groups.searchsorted(groups))
            into_group, into_rows = steps - first, drawn - int(plan.drawn[first - 1])
        else:
            into_group, into_rows = self.into_group + steps, self.into_rows + drawn
        return replace(
            self,
            passes=passes,
            laps=tuple(laps),
            counts=totals,
            step=self.step + steps,
            group=self.group + groups,
            drawn=self.drawn + drawn,
            tokens_drawn=self.tokens_drawn + drawn * seq_len,
            finished=finished,
            into_group=into_group,
            into_rows=into_rows,
            group_targets=targets[steps].item() if into_group else 0,
            steps=self.steps + steps,
            tally=tally,
        )

    def without(self, skipped: Ints, steps: int) -> "Ledger":
        """With the counts and steps that were skipped taken out of what was delivered."""
        tally = self.tally.copy()
        tally.left_out["skipped_rows"] += int(skipped[:, ROWS].sum())
        return replace(self, counts=self.counts - skipped, steps=self.steps - steps, tally=tally)
