"""How many steps an epoch has, once the rows of its sources are counted or estimated."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Floats
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.plan import Rules
from chunkdata.loader.sequence import schedule

_AT_ONCE = 1 << 20


class Stretch(NamedTuple):
    """A part of a run in which the sources keep their proportions."""

    phase: int
    rows: float
    shares: Floats
    runs_dry: list[int]  # the sources that reach their max_passes at its end


def stretches(rules: Rules, rows: Sequence[int]) -> Iterator[Stretch]:
    """The course of a cycling mixture whose sources have so many rows."""
    blend = rules.blend
    left = np.array(rows) * blend.most_passes
    ends: Sequence[float] = [-(-end // blend.seq_len) for end in blend.phase_ends] or [np.inf]
    for phase, (weights, length) in enumerate(zip(blend.table, np.diff([0, *ends]), strict=True)):
        while length > 0:
            if not (alive := weights * (left > 0)).any():
                return
            shares = alive / alive.sum()
            lasts = np.divide(left, shares, out=np.full(len(left), np.inf), where=shares > 0)
            stretch = min(length, lasts.min())
            yield Stretch(phase, stretch, shares, np.flatnonzero(lasts <= stretch).tolist())
            left, length = np.where(lasts <= stretch, 0, left - shares * stretch), length - stretch


def count_steps(rules: Rules, rows: Sequence[int], ledger: Ledger) -> int:
    """Each rank's batches in the epoch that `ledger` begins."""
    blend, step_rows, unit = rules.blend, rules.ranks * rules.batch_size, rules.unit

    def steps(count: int) -> int:
        return count // (unit * step_rows) * unit if rules.drop_last else -(-count // step_rows)

    if blend.until == "never":
        drawn = round(sum(each.rows for each in stretches(rules, rows)))
        is_whole = blend.phase_ends and drawn * blend.seq_len >= blend.phase_ends[-1]
        return steps(drawn + -drawn % (rules.accumulation_steps * step_rows) * bool(is_whole))
    if blend.method == "parallel":
        return steps(min(rows))
    pooled = blend.method == "stratified"
    own = [-(-steps(count) // unit) * unit for count in rows]
    most = steps(sum(rows)) if pooled else sum(own)
    if blend.until == "all":
        return most
    if rules.streams:
        return steps(_rows_until_one_lacks(rules, rows, ledger))
    left = np.array(rows if pooled else [count * step_rows for count in own])
    for start in range(0, most, 1024):
        numbers = np.arange(start, start + 1024)
        weights = blend.weights(ledger.first_step + numbers)
        quotas = blend.quotas(weights, numbers, np.full(rules.ranks, rules.batch_size)).sum(2)
        # A step is not taken if one of its sources has run out before it.
        stops = ((quotas.cumsum(0) - quotas >= left) & (weights > 0)).any(1)
        if stops.any():
            return min(most, start + int(stops.argmax()))
        left -= quotas.sum(0)
    return most


def _rows_until_one_lacks(rules: Rules, rows: Sequence[int], ledger: Ledger) -> int:
    left, alive, start = np.array(rows), np.ones(len(rows), bool), 0
    while True:
        count = min(_AT_ONCE, int(left.sum()) + 1)
        sources = schedule(rules, replace(ledger, into_group=0), alive, start, start + count)
        drawn = np.bincount(sources, minlength=len(left))
        if len(lacking := np.flatnonzero(drawn > left)):
            return start + min(int(np.flatnonzero(sources == n)[left[n]]) for n in lacking)
        left, start = left - drawn, start + count
