"""An epoch's course and steps, once the rows of its sources are counted or estimated."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Floats
from chunkdata.errors import ChunkDataError
from chunkdata.loader.connection import Connection
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.rules import Rules
from chunkdata.loader.sequence import schedule
from chunkdata.stream.estimating import count_rows, estimate_rows
from chunkdata.stream.source import Source

_AT_ONCE = 1 << 20


class Change(NamedTuple):
    """Of `set_weights`. Shares that are all 0 stand for the phase's own."""

    step: int
    phase: int
    shares: Floats


class Stretch(NamedTuple):
    """A part of a run in which the sources keep their proportions, and the steps their shape."""

    stage: Rules
    phase: int
    # Before its stage:
    steps_before: int
    tokens_before: int
    first_row: float  # in its stage
    rows: float
    shares: Floats
    passes: Floats  # that it makes over each source
    runs_dry: list[int]  # the sources that reach their max_passes at its end

    @property
    def start(self) -> int:
        """In the run's tokens."""
        return self.tokens_before + round(self.first_row) * self.stage.seq_len

    @property
    def stop(self) -> int:
        return self.tokens_before + self.stage_rows * self.stage.seq_len

    @property
    def stage_rows(self) -> int:
        """Up to its end."""
        return round(self.first_row + self.rows)

    def step_at(self, row: float) -> int:
        return self.steps_before + round(self.first_row + row) // self.stage.global_batch

    @property
    def steps_so_far(self) -> int:
        """The optimizer steps of a run that ends with it."""
        return self.step_at(self.rows + (self.stage.global_batch - 1) * (not self.stage.drop_last))


def stages(rules: Rules, tokens: int = 0) -> Iterator[tuple[Rules, int]]:
    """The rules of each stage of phases after so many tokens, and its rows at its own length."""
    while tokens < rules.blend.phase_ends[-1]:
        own = rules.in_stage(tokens)
        count = -((tokens - own.end) // (own.seq_len * own.global_batch)) * own.global_batch
        yield own, count
        tokens += count * own.seq_len


def stretches(
    rules: Rules, rows_at: Callable[[int], Sequence[float]], changes: Sequence[Change] = ()
) -> Iterator[Stretch]:
    """The course of a mixture. `rows_at` gives the rows of each source's pass at a `seq_len`."""
    blend, steps, tokens = rules.blend, 0, 0
    left, changed = np.array(blend.most_passes, np.float64), [each.step for each in changes]
    for stage, count in stages(rules) if blend.phase_ends else [(rules, np.inf)]:
        sizes, unit = np.maximum(rows_at(stage.seq_len), 1e-9), stage.global_batch
        ends = [-((tokens - end) // stage.seq_len) for end in blend.phase_ends[: stage.last_phase]]
        turns, row = [(step - steps) * unit for step in changed], 0.0
        while row < count:
            phase, turn = bisect(ends, row), bisect(turns, row)
            weights = blend.weights[phase]
            if turn and changes[turn - 1].phase == phase and changes[turn - 1].shares.any():
                weights = changes[turn - 1].shares
            if not (alive := weights * (left > 0)).any():
                return
            shares = alive / alive.sum()
            lasts = np.divide(left * sizes, shares, np.full(len(left), np.inf), where=shares > 0)
            stop = min(count, row + lasts.min(), *ends[phase:][:1], *turns[turn:][:1])
            if stop == np.inf:
                raise ChunkDataError(
                    "With cycle=True an epoch has no end. Give the mixture phases."
                )
            passes, is_dry = shares * (stop - row) / sizes, row + lasts <= stop
            dry = np.flatnonzero(is_dry).tolist()
            yield Stretch(stage, phase, steps, tokens, row, stop - row, shares, passes, dry)
            left, row = np.where(is_dry, 0, left - passes), stop
        steps, tokens = steps + int(count) // unit, tokens + int(count) * stage.seq_len


def estimate_steps(rules: Rules, start: Ledger, counters: Connection | None) -> int:
    """As `count_steps`, from a sample of the data; or from all, which these ranks then share."""
    blend, epoch = rules.blend, start.epoch
    if blend.phase_ends and not blend.max_passes:
        return count_steps(rules, [1] * len(blend.sources), start)
    sources = [dataset.source() for dataset in blend.datasets]
    pairs = [*zip(sources, map(Source.division, sources, rules.sizings(sources)), strict=True)]
    if counters:
        rows = counters.sum_over_ranks(
            lambda rank, ranks: [
                count_rows(source, division, epoch, range(rank, division.streams, ranks)).rows
                for source, division in pairs
            ]
        )
    else:
        rows = [estimate_rows(source, division, epoch).rows for source, division in pairs]
    return count_steps(rules, rows, start)


def count_steps(rules: Rules, rows: Sequence[int], ledger: Ledger) -> int:
    """Each rank's batches in the epoch that `ledger` begins."""
    blend = rules.blend
    if blend.cycles:
        course = stretches(rules, lambda length: [n * blend.seq_len / length for n in rows])
        lasts = {each.steps_before: each for each in course}  # of each stage
        return sum(_batches(each.stage, each.stage_rows) for each in lasts.values())
    if blend.ends_with_first:
        return _batches(rules, _places_until_one_lacks(rules, rows, ledger) // blend.width)
    # The short last step of a source that has steps to itself is not known to end the epoch.
    by_maker = np.bincount(blend.makers, rows).tolist()
    return sum(_batches(rules, int(count), ends_epoch=rules.grain == 1) for count in by_maker)


def _batches(rules: Rules, rows: int, ends_epoch: bool = True) -> int:
    whole, last = divmod(rows, rules.global_batch)
    usual = len(rules.batch_sizes(rules.global_batch, False))
    if rules.drop_last or not last:
        return whole * usual
    moved = max(0, rules.least_last - last) if whole else 0
    before = rules.batch_sizes(rules.global_batch - moved, False)
    ending = before + rules.batch_sizes(last + moved, ends_epoch)
    return (whole - 1) * usual + len(ending)


def _places_until_one_lacks(rules: Rules, rows: Sequence[int], ledger: Ledger) -> int:
    left, alive, start = np.array(rows), np.ones(len(rows), bool), 0
    while True:
        count = min(_AT_ONCE, int(left.sum()) + 1)
        sources = schedule(rules, replace(ledger, into_rows=0), alive, start, start + count)
        drawn = np.bincount(sources, minlength=len(left))
        if len(lacking := np.flatnonzero(drawn > left)):
            return start + min(int(np.flatnonzero(sources == n)[left[n]]) for n in lacking)
        left, start = left - drawn, start + count
