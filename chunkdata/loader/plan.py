"""Planning steps: which stream gives each row, which rank gets it, and when the epoch ends.

A plan is a pure function of row counts. Nobody has counted the rows, so a stream that has not ended
is taken to have plenty. A step stands only once every stream has shown that it holds its part;
until then the answer is what must be known. So timing never changes a plan.

By default each rank has one stream, and takes its own rows while they last. With 2 ranks, batches
of 3, and 9 and 4 rows:

    step 0    rank 0: own own own    rank 1: own own own
    step 1    rank 0: own own own    rank 1: own given
    step 2    rank 0: own            rank 1: given         (step 1 held a row back for this)

`sequence.py` plans for `streams`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Floats, Ints
from chunkdata.loader.ledger import Key, Ledger, PassEnd, Plan
from chunkdata.mixing import Blend, empty_source
from chunkdata.stream.source import Part, Source

PLENTY = 1 << 40
_LEAST_GROUPED_BYTES = 2 << 20


class Rules(NamedTuple):
    blend: Blend
    ranks: int
    batch_size: int
    accumulation_steps: int
    drop_last: bool
    streams: int | None

    @property
    def unit(self) -> int:
        """The batches that `drop_last`, "per_stream" and weights by step take for one step."""
        return self.accumulation_steps if self.streams else 1

    def step_number(self, ledger: Ledger) -> int:
        """In that unit, over all epochs."""
        return ledger.optimizer_step if self.streams else ledger.first_step + ledger.step

    def first_parts(self, sources: Sequence[Source]) -> list[Part]:
        """What each source's passes begin with: its number of streams, and their sizes."""
        parts = []
        for source, share in zip(sources, self.blend.shares(), strict=True):
            lanes, scale = None, 1.0
            if self.streams:
                # Nobody knows what weight a function will give a source later.
                share = max(share, 1 / len(sources)) if self.blend.schedule else share
                lanes = max(1, round(self.streams * share))
                # Many small sources, with a stream each, pad a little more to need less memory.
                scale = min(1.0, max(0.5, self.streams * share * 2))
                task = source.builder.task
                if task and task.group_by_length and source.reader.weighs_bytes:
                    # A stream of few rows has too few of like length.
                    lanes = min(lanes, 1 + source.reader.size // _LEAST_GROUPED_BYTES)
            parts.append(Part(lanes or self.ranks, (source.geometry(share, lanes, scale),)))
        return parts


class Supply(NamedTuple):
    """What is known of each stream of each pass that is open."""

    spans: dict[Key, slice]
    held: Ints  # rows that are offered and not yet taken
    ended: NDArray[np.bool_]  # whether that is all
    holders: Ints  # the rank that reads it


class Unknown(Exception):
    """The plan needs to know whether the streams hold so many rows, or needs a pass opened."""

    def __init__(self, rows: Ints, opens: Key | None = None) -> None:
        self.rows, self.opens = rows, opens


def refuse_empty(rules: Rules, ledger: Ledger, supply: Supply, key: Key) -> None:
    """For a pass that has run out."""
    had_rows = ledger.passes[key].has_begun or supply.held[supply.spans[key]].any()
    if rules.blend.is_mixture and not had_rows:
        raise empty_source(list(rules.blend.sources)[key[0]])


def spread(total: int, limits: Ints) -> Ints:
    """Hand out up to `total`, one at a time to each in turn that is below its limit."""
    if total >= limits.sum():
        return limits.copy()
    ordered = np.sort(limits)
    below = np.cumsum(ordered) - ordered
    above = np.arange(len(limits), 0, -1)
    first = int(np.searchsorted(below + ordered * above, total, "right"))
    level, extra = divmod(total - int(below[first]), int(above[first]))
    given = np.minimum(limits, level)
    given[np.flatnonzero(limits > level)[:extra]] += 1
    return given


def plan_by_rank(rules: Rules, ledger: Ledger, supply: Supply, most: int) -> Plan:
    """Up to `most` steps, and on to the end of an optimizer step. Raises Unknown for none."""
    draft, plan = _Draft(rules, ledger, supply), None
    try:
        while not draft.is_over and (plan is None or draft.steps < most or draft.missing):
            if not draft.plan_steady(draft.missing or max(1, most - draft.steps)):
                draft.plan_step()
            if draft.is_over or not draft.missing:
                plan = draft.mark()
    except Unknown:
        if plan is None:
            raise
    assert plan is not None
    return draft.plan(*plan)


class _Draft:
    """The steps planned so far, and what they leave of the supply: `[source, rank]`."""

    def __init__(self, rules: Rules, ledger: Ledger, supply: Supply) -> None:
        self._rules, self._ledger, self._supply, self._blend = rules, ledger, supply, rules.blend
        self._laps, self._ranks = list(ledger.laps), np.arange(rules.ranks)
        firsts = [supply.spans[key].start for key in enumerate(ledger.laps)]
        self._streams = np.array(firsts)[:, None] + self._ranks
        self._held, self._ended = supply.held[self._streams], supply.ended[self._streams]
        self._full = np.full(rules.ranks, rules.batch_size)
        self._step_rows = rules.ranks * rules.batch_size
        # A source with fewer rows than this has run out.
        pooled = self._blend.method == "stratified"
        self._least = self._step_rows if rules.drop_last and not pooled else 1
        self._rows: list[tuple[Ints, Ints, Ints]] = []  # steps, streams, ranks
        self._makers: list[int] = []
        self._ends: list[PassEnd] = []
        self._unfinished: list[int] = []
        self.is_over = False
        for source in np.flatnonzero(self._ended.all(1) & ~self._held.any(1)).tolist():
            refuse_empty(rules, ledger, supply, (source, self._laps[source]))

    @property
    def steps(self) -> int:
        return len(self._makers)

    @property
    def missing(self) -> int:
        """Steps to the end of the optimizer step."""
        return -(self._ledger.into_group + self.steps) % self._rules.accumulation_steps

    def mark(self) -> tuple[int, int, int]:
        return len(self._rows), self.steps, len(self._ends)

    def plan(self, lists: int, steps: int, ends: int) -> Plan:
        columns = zip(np.zeros((3, 0), np.int64), *self._rows[:lists], strict=True)
        row_steps, streams, ranks = map(np.concatenate, columns)
        drawn = np.searchsorted(row_steps, np.arange(steps), "right")
        makers = np.array(self._makers[:steps], np.int64)
        ending = self._ends[:ends], self.is_over, 0, self._unfinished
        return Plan(row_steps, streams, ranks, makers, drawn, self._supply.spans, *ending)

    def _weights(self, steps: int) -> Floats:
        first = self._ledger.first_step + self._ledger.step + self.steps
        return self._blend.weights(first + np.arange(steps))

    def _quotas(self, weights: Floats, sizes: Ints) -> Ints:
        first = self._ledger.step + self.steps
        return self._blend.quotas(weights, first + np.arange(len(weights)), sizes)

    def _require(self, sources: Ints | slice | int, rows: Ints) -> None:
        """Raise unless these streams are known to hold so many more rows, or to have ended."""
        if ((rows > self._held[sources]) & ~self._ended[sources]).any():
            needed, streams = np.zeros_like(self._supply.held), self._streams[sources]
            needed[streams] = self._supply.held[streams] - self._held[sources] + rows
            raise Unknown(needed)

    def plan_steady(self, steps: int) -> bool:
        """Plan at once the steps that `plan_step` would fill with each rank's own rows."""
        weights = self._weights(steps + (self._blend.until == "first"))
        alive = weights.any(0)
        if self._blend.until == "all":
            alive = self._held.any(1) | ~self._ended.all(1)
        if not alive.any():
            return False
        wanted = self._quotas(weights[:steps] * alive, self._full)
        # With this much to spare, no source is near its end, nor is the epoch.
        spare = self._rules.batch_size if self._rules.drop_last else 1
        count = int((wanted.cumsum(0) + spare <= self._held)[:, alive].all((1, 2)).sum())
        if count:
            self._take_own(wanted[:count])
            self._makers += wanted[:count].sum(2).argmax(1).tolist()
        return count > 0

    def plan_step(self) -> None:
        weights = self._weights(1)
        if self._blend.until == "never":
            wanted = self._quotas(weights, self._full)
        elif self._has_run_out():
            return self._end()
        else:
            wanted = self._finite_quotas(weights)
        self._require(slice(None), wanted[0])
        # Where every rank has its own rows, there is nothing to decide.
        easy = (wanted[0] <= self._held).all(1)
        self._take_own(wanted * easy[:, None])
        for source in np.flatnonzero(~easy).tolist():
            self._take(source, wanted[0, source])
        self._makers.append(int(wanted[0].sum(1).argmax()))
        return self._end() if self._blend.until != "never" and self._has_run_out() else None

    def _take_own(self, quotas: Ints) -> None:
        """Steps in which each rank takes only its own rows: `[step, source, rank]`."""
        cells = np.repeat(np.arange(quotas.size), quotas.reshape(-1))
        steps, cells = np.divmod(cells, self._streams.size)
        streams = self._streams.reshape(-1)[cells]
        self._rows.append((self.steps + steps, streams, self._supply.holders[streams]))
        self._held -= quotas.sum(0)

    def _take(self, source: int, wanted: Ints) -> None:
        """Give each rank its `wanted` rows in this step. A cycling source starts new passes."""
        while True:
            given = self._allot(source, wanted, int(wanted.sum()))
            self._require(source, given)
            own = np.minimum(given, wanted)
            donors = np.repeat(self._ranks, given - own)
            receivers = np.repeat(self._ranks, wanted - own)[: len(donors)]
            owners = np.repeat(self._ranks, own)
            streams = self._streams[source, np.concatenate([owners, donors])]
            ranks = np.concatenate([owners, receivers])
            self._rows.append((np.full(len(ranks), self.steps), streams, ranks))
            self._held[source] -= given
            wanted = wanted - np.bincount(ranks, minlength=len(wanted))
            if not wanted.any():
                return
            self._next_lap(source)

    def _allot(self, source: int, own: Ints, total: int) -> Ints:
        """How many rows each rank gives towards `total`: first its `own` share, then evenly."""
        limits = np.where(self._ended[source], self._held[source], PLENTY)
        given = np.minimum(own, limits)
        return given + spread(total - int(given.sum()), limits - given)

    def _next_lap(self, source: int) -> None:
        key, supply = (source, self._laps[source]), self._supply
        refuse_empty(self._rules, self._ledger, supply, key)
        if (following := (source, key[1] + 1)) not in supply.spans:
            raise Unknown(np.zeros_like(supply.held), following)
        self._ends.append(PassEnd(sum(len(rows[0]) for rows in self._rows), key, True))
        span, self._laps[source] = supply.spans[following], following[1]
        self._streams[source] = span.start + self._ranks
        self._held[source], self._ended[source] = supply.held[span], supply.ended[span]

    def _left(self, sources: Ints, limit: int) -> Ints:
        """The rows that each source has over all ranks, counted up to `limit`; 0 for the others."""
        unsure = sources[(self._held[sources].sum(1) < limit) & ~self._ended[sources].all(1)]
        if len(unsure):
            self._require(unsure, np.array([self._allot(n, 0 * self._full, limit) for n in unsure]))
        left = np.zeros(len(self._held), np.int64)
        left[sources] = np.minimum(self._held[sources].sum(1), limit)
        return left

    def _has_run_out(self) -> bool:
        drawn = np.flatnonzero(self._weights(1)[0])
        left = self._left(drawn, 2 * self._step_rows)  # far enough to see the last two steps coming
        if self._rules.drop_last and left.sum() < self._step_rows:
            return True
        run_out = left[drawn] < self._least
        return bool(run_out.all() if self._blend.until == "all" else run_out.any())

    def _finite_quotas(self, weights: Floats) -> Ints:
        left = self._left(np.flatnonzero(weights[0]), 2 * self._step_rows)
        weights = weights * (left >= self._least)
        if self._blend.method == "parallel":
            return self._quotas(weights, self._sizes(int(left.min())))
        if self._blend.method == "per_stream":
            source = self._quotas(weights, self._full)[0, :, 0].argmax()
            return self._quotas(weights, self._sizes(int(left[source])))
        wanted = self._quotas(weights, self._sizes(int(left.sum())))
        while (excess := wanted[0].sum(1) - left).max() > 0:
            # The other sources make up for one that runs out within the step.
            source = excess.argmax()
            unmet = spread(int(excess[source]), wanted[0, source])
            wanted[0, source] -= unmet
            weights[0, source] = 0
            wanted += self._quotas(weights, unmet)
        return wanted

    def _sizes(self, left: int) -> Ints:
        """Each rank's rows in this step, when `left` rows remain."""
        ranks, rows = self._rules.ranks, min(left, self._step_rows)
        if 0 < left - rows < ranks and left >= 2 * ranks and not self._rules.drop_last:
            rows = left - ranks  # so that the last step has a row for every rank
        return spread(rows, self._full)

    def _end(self) -> None:
        """Close the sources that have no step left in them."""
        below = self._step_rows if self._rules.drop_last else 1
        for source, rows in enumerate(self._left(np.arange(len(self._held)), below).tolist()):
            if rows < below:
                self._ends.append(PassEnd(PLENTY, (source, self._laps[source]), False, rows))
            else:
                self._unfinished.append(source)
        self.is_over = True
