"""How many steps an epoch has, once the rows of its sources are counted or estimated."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Floats
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.rules import Rules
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
    for phase, (weights, length) in enumerate(zip(blend.weights, np.diff([0, *ends]), strict=True)):
        while length > 0:
            if not (alive := weights * (left > 0)).any():
                return
            shares = alive / alive.sum()
            lasts = np.divide(left, shares, out=np.full(len(left), np.inf), where=shares > 0)
            stretch = min(length, lasts.min())
            yield Stretch(phase, stretch, shares, np.flatnonzero(lasts <= stretch).tolist())
            left, length = np.where(lasts <= stretch, 0, left - shares * stretch), length - stretch


def stages(rules: Rules, rows: Sequence[int] = (), tokens: int = 0) -> Iterator[tuple[Rules, int]]:
    """The rules of each stage of phases after so many tokens, and its rows at its own length.

    With the `rows` of each source, it ends where they have all reached their `max_passes`.
    """
    blend, dry = rules.blend, np.inf
    if rows and blend.max_passes:
        drawn = round(sum(each.rows for each in stretches(rules, rows))) * blend.seq_len
        dry = drawn if drawn < blend.phase_ends[-1] else dry
    while tokens < min(dry, blend.phase_ends[-1]):
        own = rules.in_stage(tokens)
        length = own.shape.seq_len or blend.seq_len
        count = -((tokens - own.end) // (length * own.global_batch)) * own.global_batch
        count = int(min(count, np.ceil((dry - tokens) / length)))
        yield own, count
        tokens += count * length


def count_steps(rules: Rules, rows: Sequence[int], ledger: Ledger) -> int:
    """Each rank's batches in the epoch that `ledger` begins."""
    blend, unit = rules.blend, rules.global_batch
    if blend.shapes:
        return sum(_batches(own, count) for own, count in stages(rules, rows))
    if blend.until == "never":
        drawn = round(sum(each.rows for each in stretches(rules, rows)))
        is_whole = blend.phase_ends and drawn * blend.seq_len >= blend.phase_ends[-1]
        return _batches(rules, drawn + -drawn % unit * bool(is_whole))
    if blend.method == "parallel":
        return _batches(rules, min(rows))
    if blend.until == "first":
        return _batches(rules, _rows_until_one_lacks(rules, rows, ledger))
    if blend.method == "per_stream":
        return sum(_batches(rules, count, ends_epoch=False) for count in rows)
    return _batches(rules, sum(rows))


def _batches(rules: Rules, rows: int, ends_epoch: bool = True) -> int:
    whole, last = divmod(rows, rules.global_batch)
    usual = len(rules.batch_sizes(rules.global_batch, False))
    if rules.drop_last or not last:
        return whole * usual
    moved = max(0, rules.least_last - last) if whole else 0
    before = rules.batch_sizes(rules.global_batch - moved, False)
    ending = before + rules.batch_sizes(last + moved, ends_epoch)
    return (whole - 1) * usual + len(ending)


def _rows_until_one_lacks(rules: Rules, rows: Sequence[int], ledger: Ledger) -> int:
    left, alive, start = np.array(rows), np.ones(len(rows), bool), 0
    while True:
        count = min(_AT_ONCE, int(left.sum()) + 1)
        sources = schedule(rules, replace(ledger, into_rows=0), alive, start, start + count)
        drawn = np.bincount(sources, minlength=len(left))
        if len(lacking := np.flatnonzero(drawn > left)):
            return start + min(int(np.flatnonzero(sources == n)[left[n]]) for n in lacking)
        left, start = left - drawn, start + count
