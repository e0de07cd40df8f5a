"""The ledger: where every stream of every source stands. All ranks keep the same one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Floats, Ints
from chunkdata.data.blend import StepShape
from chunkdata.loader.passes import Pass
from chunkdata.loader.steering import Steering
from chunkdata.stream.geometry import StreamCount
from chunkdata.tally import Tally


class Total(IntEnum):
    """The columns of `Ledger.counts`, in the order in which states hold them."""

    ROWS, SAMPLES, TOKENS, PADDING, TARGETS, PASSES = range(6)


STEP_TOTALS = len(Total) - 1  # those that each step adds to: all but the passes

# A source's number and a lap: the passes over it that were finished before, in this epoch.
PassKey = tuple[int, int]


class PassEnd(NamedTuple):
    row: int  # of the plan: it counts once the row of this number has been delivered
    key: PassKey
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
    spans: dict[PassKey, slice]
    ends: list[PassEnd]
    ends_epoch: bool
    dropped: int = 0  # rows at the end of the epoch, under drop_last
    unfinished: Sequence[int] = ()  # sources that the end of the epoch leaves rows in
    ends_stage: bool = False  # and the epoch goes on in another shape

    def sources_of(self, rows: Ints) -> Ints:
        sizes = [span.stop - span.start for span in self.spans.values()]
        return np.repeat([source for source, _ in self.spans], sizes)[self.streams[rows]]


class Course(NamedTuple):
    """A plan, and what all ranks together found its steps to deliver."""

    plan: Plan
    counts: Ints  # `[step, source, total]`
    targets: Ints | Floats  # of each step's whole optimizer step, or the sum of their weights
    seq_len: int


@dataclass(frozen=True)
class Ledger:
    # Each source's current pass, and the later ones that the streams have opened already.
    passes: dict[PassKey, Pass]
    laps: tuple[int, ...]
    # `[source, total]` over all ranks and epochs. A last row has what belongs to no source.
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
    stage: StepShape = field(default_factory=StepShape)  # as its phase has it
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
        counts = np.zeros((sources + 1, len(Total)), np.int64)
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
        totals[:-1, :STEP_TOTALS] += counts[:steps].sum(0)
        dropped = plan.dropped * finished
        for end in plan.ends:
            if end.row < rows or finished:
                own = passes[end.key] if end.limit else passes[end.key].after(None, tally)
                passes[end.key] = replace(own, is_over=True, limit=end.limit)
                totals[end.key[0], Total.PASSES] += not end.limit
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
        tally.left_out["skipped_rows"] += int(skipped[:, Total.ROWS].sum())
        return replace(self, counts=self.counts - skipped, steps=self.steps - steps, tally=tally)
