"""The rows that all ranks hold, and the moves that put them into steps.

Every rank runs this on the same offers, so all reach the same moves without further talk.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.common.digests import digest
from chunkdata.errors import ChunkDataError, describe_failure
from chunkdata.loading.ledger import Event, Ledger, Offered, PassEnded, SourceLedger, Taken
from chunkdata.loading.lockstep import Lockstep
from chunkdata.loading.prefetch import Lane
from chunkdata.mixing.blend import Blend, empty_source
from chunkdata.mixing.schedule import spread
from chunkdata.sampler import has_own_order
from chunkdata.shuffling.blocks import Mark
from chunkdata.shuffling.recipe import Recipe, Route
from chunkdata.tasks.rows import Rows

_PLENTY = 1 << 40
_LOOK_AHEAD_BYTES = 16 << 20
_MOST_STEPS_AHEAD = 64


class Part(NamedTuple):
    """Rows of one source for this rank's batches. A donor's rows are filled in when they come."""

    source: int
    steps: Ints  # of each row
    rows: list[Rows]


@dataclass
class Moves:
    """One round of steps."""

    events: list[Event] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    outgoing: defaultdict[int, list[Rows]] = field(default_factory=lambda: defaultdict(list))
    incoming: defaultdict[int, list[Part]] = field(default_factory=lambda: defaultdict(list))


class Supply:
    def __init__(
        self,
        blend: Blend,
        recipes: Sequence[Recipe],
        ledger: Ledger,
        lockstep: Lockstep,
        open_lane: Callable[[Route, int], Lane],
        batch_size: int,
    ) -> None:
        self._blend, self._recipes, self._lockstep = blend, recipes, lockstep
        self._open_lane, self._batch_size, self._epoch = open_lane, batch_size, ledger.epoch
        self._names, self.rank = list(blend.sources), lockstep.rank
        shape = len(self._names), lockstep.ranks
        # `[source, rank]`: rows that are offered and not yet taken, and whether that is all.
        self.held = np.zeros(shape, np.int64)
        self._ended = np.zeros(shape, bool)
        self._failures: dict[tuple[int, int], str] = {}
        self._row_bytes = 1
        self._lanes: dict[int, Lane] = {}
        self._passes = [
            self._begin(source, ledger.sources[name]) for source, name in enumerate(self._names)
        ]
        self.ledger = replace(ledger, sources=dict(zip(self._names, self._passes, strict=True)))
        # Whether the current pass is known to have rows.
        self._has_rows = [any(map(any, each.places)) or bool(each.history) for each in self._passes]
        self.moves = Moves()
        self.rows_taken = self.rows_handed_over = 0

    def _begin(self, source: int, ledger: SourceLedger) -> SourceLedger:
        dataset, recipe = self._blend.sources[self._names[source]], self._recipes[source]
        rank, ranks = self.rank, self._lockstep.ranks
        ledger = ledger.on_ranks(ranks, recipe.geometry(self._blend.cache_shares()[source]))
        assert ledger.geometry is not None
        route = dataset.route(
            recipe,
            ledger.geometry,
            self._epoch,
            ledger.lap,
            history=ledger.history,
            ranks=ranks,
            lanes=ranks,
            lane=rank,
            place=ledger.places[rank],
        )
        order = digest(route.deals[0].order) if has_own_order(dataset.chunk_sampler) else ""
        if (ledger.history or any(map(any, ledger.places))) and order != ledger.order:
            raise ChunkDataError(
                f"The sampler's order has the hash {ledger.order or 'of the stock sampler'} in the "
                f"state but {order or 'of the stock sampler'} here. Use the same sampler class, "
                "and let its order follow only its seed, epoch, rank and num_replicas."
            )
        self._lanes[source] = self._open_lane(route, source)
        self._ended[source] = False
        return replace(ledger, order=order)

    @property
    def steps_ahead(self) -> int:
        """How many steps a round may plan, so that no rank looks further than a cap in bytes."""
        suppliers = max(1, int(((self.held > 0) | ~self._ended).any(0).sum()))
        step_bytes = self._row_bytes * self._batch_size * self._lockstep.ranks // suppliers
        return min(max(_LOOK_AHEAD_BYTES // step_bytes, 1), _MOST_STEPS_AHEAD)

    def alive(self) -> Ints:
        """The sources that may have rows left."""
        return np.flatnonzero(self.held.any(1) | ~self._ended.all(1))

    def refresh(self, needed: Ints | None = None, shares: list[float] | None = None) -> None:
        """One exchange. Ranks wait until they hold `needed` rows, and add what else is ready."""
        rank, offers = self.rank, []
        ahead = self.steps_ahead * self._batch_size
        for source, lane in self._lanes.items():
            if self._ended[source, rank] or (source, rank) in self._failures:
                continue
            marks = lane.offer(
                0 if needed is None else int(needed[source, rank]),
                int(ahead * shares[source]) + 2 if shares else 0,
            )
            failure = lane.failure and describe_failure(lane.failure)
            if marks or failure or lane.ended:
                offers.append((source, marks, lane.ended and not failure, failure))
        news: dict[int, list[tuple[Mark, ...]]] = {}
        for rank, reply in enumerate(self._lockstep.exchange(offers)):
            for source, marks, ended, failure in reply:
                news.setdefault(source, [()] * self._lockstep.ranks)[rank] = tuple(marks)
                rows = sum(mark.left for mark in marks)
                self.held[source, rank] += rows
                self._has_rows[source] |= rows > 0
                self._ended[source, rank] = ended
                self._row_bytes = max([self._row_bytes, *(mark.row_bytes for mark in marks)])
                if failure:
                    self._failures[source, rank] = failure
        self.moves.events += [Offered(self._names[source], new) for source, new in news.items()]

    def left(self, sources: Ints, limit: int) -> Ints:
        """The rows that each of these sources has over all ranks, counted up to `limit`."""
        nothing = np.zeros(self._lockstep.ranks, np.int64)
        unsure = (self.held[sources].sum(1) < limit) & ~self._ended[sources].all(1)
        for source in sources[unsure].tolist():
            self._allot(source, nothing, limit)
        left: Ints = np.minimum(self.held[sources].sum(1), limit)
        if self._blend.is_mixture:
            for source in sources[left == 0].tolist():
                self._refuse_empty(source)
        return left

    def _refuse_empty(self, source: int) -> None:
        if not self._has_rows[source]:
            raise self._lockstep.agreed(empty_source(self._names[source]))

    def _allot(self, source: int, own: Ints, total: int) -> Ints:
        """How many rows each rank gives towards `total`: first its `own` share, then evenly.

        The result follows from the true counts, not from how much of them is known, because it
        stands only once every rank has shown that it holds its part.
        """
        while True:
            limits = np.where(self._ended[source], self.held[source], _PLENTY)
            given = np.minimum(own, limits)
            given += spread(total - int(given.sum()), limits - given)
            short = np.flatnonzero(given > self.held[source]).tolist()
            if not short:
                return given
            for rank in short:
                if (source, rank) in self._failures:
                    raise self._lockstep.agreed(self._failure(source, rank))
            needed = np.zeros_like(self.held)
            needed[source] = given
            self.refresh(needed)

    def _failure(self, source: int, rank: int) -> Exception:
        mine = self._lanes[source].failure
        if mine is not None and rank == self.rank:
            return mine
        return ChunkDataError(f"Rank {rank} failed: {self._failures[source, rank]}")

    def take_own(self, step: int, quotas: Ints) -> None:
        """Several steps in which each rank takes only its own rows: `[step, source, rank]`."""
        steps = np.arange(step, step + len(quotas))
        for source in np.flatnonzero(quotas.any((0, 2))).tolist():
            self._record(source, step, quotas[:, source])
            mine = np.repeat(steps, quotas[:, source, self.rank])
            if len(mine):
                self.moves.parts.append(Part(source, mine, self._lanes[source].take(len(mine))))

    def take(self, step: int, source: int, wanted: Ints) -> None:
        """Give each rank its `wanted` rows in this step. A cycling source starts new passes."""
        while True:
            given = self._allot(source, wanted, int(wanted.sum()))
            own = np.minimum(given, wanted)
            quotas = np.zeros((1, *self.held.shape), np.int64)
            quotas[0, source] = own
            self.take_own(step, quotas)
            wanted = self._hand_over(step, source, given - own, wanted - own)
            if not wanted.any():
                return
            self._refuse_empty(source)
            following = self._begin(source, SourceLedger(lap=self._passes[source].lap + 1))
            self._passes[source], self._has_rows[source] = following, False
            self.moves.events.append(PassEnded(self._names[source], step, following))

    def _hand_over(self, step: int, source: int, surplus: Ints, lacking: Ints) -> Ints:
        """Returns what is still lacking."""
        if not surplus.any():
            return lacking
        self._record(source, step, surplus[None])
        self.rows_handed_over += int(surplus.sum())
        me, ranks = self.rank, np.arange(self._lockstep.ranks)
        donors = np.repeat(ranks, surplus)
        receivers = np.repeat(ranks, lacking)[: len(donors)]
        for rank, count in zip(
            *np.unique(receivers[donors == me], return_counts=True), strict=True
        ):
            rows = Rows.concatenate(self._lanes[source].take(int(count)))
            self.moves.outgoing[int(rank)].append(rows)
        for rank, count in zip(
            *np.unique(donors[receivers == me], return_counts=True), strict=True
        ):
            self.moves.parts.append(Part(source, np.full(count, step), []))
            self.moves.incoming[int(rank)].append(self.moves.parts[-1])
        return lacking - np.bincount(receivers, minlength=len(ranks))

    def _record(self, source: int, step: int, rows: Ints) -> None:
        self.held[source] -= rows.sum(0)
        self.rows_taken += int(rows.sum())
        self.moves.events.append(Taken(self._names[source], step, rows))

    def end_epoch(self, step: int, drop_below: int) -> list[str]:
        """Close the sources with fewer than `drop_below` rows left. Returns the others' names."""
        everything = np.arange(len(self._names))
        left = self.left(everything, drop_below).tolist()
        self.moves.events += [
            PassEnded(name, step, None, rows)
            for name, rows in zip(self._names, left, strict=True)
            if rows < drop_below
        ]
        return [name for name, rows in zip(self._names, left, strict=True) if rows >= drop_below]
