"""One epoch's batches, made a round of steps at a time. Read `Rounds.__next__` first.

    offer rows -> plan steps -> hand rows over -> make batches -> add up counts
    (exchange)                  (if needed)                       (exchange)

Every rank plans from the same offers, so all reach the same plan without further talk. The last
exchange comes after all that can fail, so ranks deliver a round together or not at all.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.common.digests import digest
from chunkdata.errors import ChunkDataError, describe_failure
from chunkdata.loader.batches import Assembler, Delivery, Table
from chunkdata.loader.ledger import PASSES, TARGETS, Key, Ledger, Pass, Plan
from chunkdata.loader.plan import Rules, Supply, Unknown, plan_by_rank
from chunkdata.loader.ranks import Lockstep
from chunkdata.loader.sequence import plan_sequence
from chunkdata.loader.stats import notices
from chunkdata.sampler import has_own_order
from chunkdata.stream.feed import Feed
from chunkdata.stream.source import Part, Source
from chunkdata.stream.workers import Pool
from chunkdata.tasks.rows import Rows

_LOOK_AHEAD_BYTES = 16 << 20
_MOST_STEPS_AHEAD = 64
# A pass gets larger windows in mid-run once its source is due this much more memory.
_GROWTH = 1.5


class Round(NamedTuple):
    deliveries: list[Delivery]
    before: Ledger
    ledger_after: Callable[[int], Ledger]  # so many of its steps
    ends_epoch: bool
    notices: dict[str, str]  # by kind, so that each kind is said once
    slowest_rank: int


def first_parts(rules: Rules, sources: Sequence[Source]) -> list[Part]:
    """What each source's passes begin with: its number of streams, and their sizes."""
    parts = []
    for source, share in zip(sources, rules.blend.shares(), strict=True):
        lanes = None
        if rules.streams:
            # Nobody knows what weight a function will give a source later.
            share = max(share, 1 / len(sources)) if rules.blend.schedule else share
            lanes = max(1, round(rules.streams * share))
        parts.append(Part(lanes or rules.ranks, (source.geometry(share, lanes),)))
    return parts


class Rounds(Iterator[Round]):
    def __init__(
        self,
        rules: Rules,
        ledger: Ledger,
        sources: Sequence[Source],
        assembler: Assembler,
        pool: Pool,
        lockstep: Lockstep,
    ) -> None:
        self._rules, self._sources, self._assembler = rules, sources, assembler
        self._pool, self._lockstep, self._rank = pool, lockstep, lockstep.rank
        self._parts = first_parts(rules, sources)
        # Sources begin at different ranks, so that many small ones spread evenly.
        self._first_ranks = np.cumsum([0, *(part.lanes for part in self._parts)]).tolist()
        self._feeds: dict[Key, dict[int, Feed]] = {}  # this rank's, by stream
        self._held: dict[Key, Ints] = {}
        self._ended: dict[Key, np.ndarray] = {}
        self._failures: dict[tuple[Key, int], str] = {}
        self._most_steps, self._row_bytes = 1, 1
        self._taken = self._handed_over = 0
        self._busy = 0.0  # seconds in which this rank has kept the others waiting
        self.ledger = replace(ledger, passes=dict(ledger.passes), laps=self._laps(ledger))
        for key in enumerate(self.ledger.laps):
            self._open(key)
        self.ledger = replace(
            self.ledger, passes={key: self.ledger.passes[key] for key in self._held}
        )
        passes, blend = self.ledger.current(), rules.blend
        orders = zip(blend.sources, passes, strict=True)
        lockstep.agree({f"the sampler's order ({name})": each.order for name, each in orders})
        is_plain = not any(len(each.parts) > 1 or each.is_over for each in passes)
        by_rank = is_plain and not (rules.streams or blend.phase_ends or blend.max_passes)
        self._plan = plan_by_rank if by_rank else plan_sequence

    def __next__(self) -> Round:
        if self._most_steps > 1:
            self._offer({})
        while True:
            supply = self._supply()
            try:
                most = min(self._most_steps, self._steps_ahead(supply))
                plan = self._plan(self._rules, self.ledger, supply, most)
                break
            except Unknown as unknown:
                if unknown.opens:
                    self._open(unknown.opens)
                self._offer(self._needs(supply, unknown.rows))
        self._most_steps *= 4 if self._most_steps < _MOST_STEPS_AHEAD else 1  # The first is quick.
        before, tables = self.ledger, self._hand_over(plan, supply)
        start = time.monotonic()
        deliveries, mine = self._assembler.assemble(plan, tables, before, self._pool.go_on)
        self._busy += time.monotonic() - start
        counts, slowest = self._add_up(mine, len(deliveries))
        self._lockstep.over = plan.ends_epoch

        group = self._rules.accumulation_steps
        groups = (before.into_group + np.arange(len(deliveries))) // group
        targets = np.bincount(groups, counts[:, :, TARGETS].sum(1), 1).astype(np.int64)
        if before.into_group:
            targets[0] = before.group_targets
        self._assembler.finish(deliveries, targets[groups], before.into_group)
        after = partial(before.after, plan, counts, targets[groups], self._rules.blend.seq_len)
        self.ledger = after(len(deliveries))
        for key in self._feeds.keys() - self.ledger.passes.keys():
            del self._feeds[key], self._held[key], self._ended[key]
        moved = self._taken, self._handed_over
        found = notices(self._rules, self._rank, before, self.ledger, plan, deliveries, *moved)
        return Round(deliveries, before, after, plan.ends_epoch, found, slowest)

    def close(self) -> None:
        for feeds in list(self._feeds.values()):
            for feed in feeds.values():
                feed.close()

    def _laps(self, ledger: Ledger) -> tuple[int, ...]:
        """A source that had run out goes on if it now may have more passes."""
        blend = self._rules.blend
        return tuple(
            lap
            + (
                each.is_over
                and blend.until == "never"
                and lap + 1 < blend.max_passes.get(name, np.inf)
            )
            for name, lap, each in zip(blend.sources, ledger.laps, ledger.current(), strict=True)
        )

    def _fitted(self, own: Pass, wanted: Part) -> Pass:
        """With the streams that it needs here. If it had others, its rest is dealt afresh."""
        if not own.parts:
            return own.with_parts([(wanted, wanted.unopened())])
        part, geometry = own.parts[0], wanted.geometries[0]
        old = part.geometries[-1]
        has, due = (
            each.geometries[-1].cache * (each.lanes if old.small else 1) for each in (part, wanted)
        )
        if old.small != geometry.small or due > _GROWTH * has:
            return own.dealt_again(wanted.lanes, geometry)
        return (
            own if old.small or part.lanes == wanted.lanes else own.dealt_again(wanted.lanes, old)
        )

    def _open(self, key: Key) -> None:
        """Give this rank its streams of a pass."""
        (number, lap), ranks = key, self._rules.ranks
        own = self._fitted(self.ledger.passes.get(key, Pass()), self._parts[number])
        sharers = -(-self._first_ranks[-1] // ranks)
        depth = -(-2 * self._pool.slots // sharers)
        feeds, first, order = {}, 0, ""
        for index, (part, routes) in enumerate(own.by_part()):
            streams = self._sources[number].streams(part, self.ledger.epoch, lap, index)
            if not index and has_own_order(
                list(self._rules.blend.sources.values())[number].chunk_sampler
            ):
                order = digest(streams.deals[0].order)
            streams = self._pool.serving(number, streams, -(-part.lanes // ranks))
            for stream, route in enumerate(routes, first):
                if (self._first_ranks[number] + stream) % ranks == self._rank and not own.is_over:
                    feeds[stream] = Feed(
                        streams, route, own.given[stream], self._pool, number, depth
                    )
            first += part.lanes
        if own.has_begun and order != own.order:
            raise ChunkDataError(
                f"The sampler's order has the hash {own.order or 'of the stock sampler'} in the "
                f"state but {order or 'of the stock sampler'} here. Use the same sampler class, "
                "and let its order follow only its seed, epoch, rank and num_replicas."
            )
        self._feeds[key], self._held[key] = feeds, np.zeros(first, np.int64)
        self._ended[key] = np.full(first, own.is_over)
        own = replace(own, order=order, offered=((),) * first)
        self.ledger = replace(self.ledger, passes=self.ledger.passes | {key: own})

    def _supply(self) -> Supply:
        spans, first = {}, 0
        for key, held in self._held.items():
            spans[key], first = slice(first, first + len(held)), first + len(held)
        shifts = [self._first_ranks[key[0]] - span.start for key, span in spans.items()]
        holders = np.repeat(shifts, list(map(len, self._held.values()))) + np.arange(first)
        held, ended = (np.concatenate(list(each.values())) for each in (self._held, self._ended))
        return Supply(spans, held, ended, holders % self._rules.ranks)

    def _steps_ahead(self, supply: Supply) -> int:
        """How many steps a round may plan, so that no rank looks further than a cap in bytes."""
        suppliers = max(1, len(np.unique(supply.holders[(supply.held > 0) | ~supply.ended])))
        step_bytes = self._row_bytes * self._rules.batch_size * self._rules.ranks // suppliers
        return min(max(_LOOK_AHEAD_BYTES // step_bytes, 1), _MOST_STEPS_AHEAD)

    def _needs(self, supply: Supply, rows: Ints) -> dict[tuple[Key, int], int]:
        """What this rank must wait for. Raises on all ranks if a stream has failed short of it."""
        short = (rows > supply.held) & ~supply.ended
        for (key, stream), failure in self._failures.items():
            if key in supply.spans and short[supply.spans[key]][stream]:
                self._lockstep.over = True
                mine = self._feeds[key].get(stream)
                raise (mine and mine.failure) or ChunkDataError(failure)
        return {
            (key, stream): int(rows[span][stream])
            for key, span in supply.spans.items()
            for stream in self._feeds[key]
            if short[span.start + stream]
        }

    def _offer(self, needed: dict[tuple[Key, int], int]) -> None:
        """One exchange. Streams wait until they hold `needed` rows, and add what else is ready."""
        for (key, stream), rows in needed.items():
            self._feeds[key][stream].ask(rows)  # ahead of the others
        rules, offers, start = self._rules, [], time.monotonic()
        ahead = self._steps_ahead(self._supply()) * rules.ranks * rules.batch_size
        shares, feeds = rules.blend.shares_at(self.ledger.tokens_drawn, self._schedule_step()), []
        for key, own in self._feeds.items():
            live = max(1, int((~self._ended[key]).sum()))
            welcome = int(ahead * shares[key[0]] / live) + 2 if shares[key[0]] else 0
            for stream, feed in own.items():
                if not (feed.ended or feed.failure) and (welcome or (key, stream) in needed):
                    feed.ask(welcome)
                    feeds.append((needed.get((key, stream), 0), welcome, key, stream, feed))
        # Those that are waited for go first, so that the others have more ready.
        for rows, welcome, key, stream, feed in sorted(feeds, key=lambda each: not each[0]):
            marks = feed.offer(rows, welcome)
            failure = feed.failure and f"Rank {self._rank} failed: {describe_failure(feed.failure)}"
            if marks or failure or feed.ended:
                offers.append((key, stream, marks, feed.ended, failure))
        self._busy += time.monotonic() - start
        self._pool.go_on()  # Not after the exchange: the hand-over must not miss a rank.
        offered: dict[Key, list[Any]] = {}
        for reply in self._lockstep.exchange(offers):
            for key, stream, marks, ended, failure in reply:
                if key not in offered:
                    offered[key] = list(self.ledger.passes[key].offered)
                offered[key][stream] += tuple(marks)
                self._held[key][stream] += sum(mark.left for mark in marks)
                self._ended[key][stream] = ended
                self._row_bytes = max([self._row_bytes, *(mark.row_bytes for mark in marks)])
                if failure:
                    self._failures[key, stream] = failure
        passes = self.ledger.passes
        news = {key: replace(passes[key], offered=tuple(each)) for key, each in offered.items()}
        self.ledger = replace(self.ledger, passes=passes | news)

    def _schedule_step(self) -> int:
        at = self.ledger
        return at.first_group + at.group if self._rules.streams else at.first_step + at.step

    def _hand_over(self, plan: Plan, supply: Supply) -> list[Table]:
        """Take this rank's streams' rows, and swap those that are for others."""
        holders, rank = supply.holders[plan.streams], self._rank
        taken = np.bincount(plan.streams, minlength=len(supply.held))
        mine = np.flatnonzero(holders == rank)
        mine = mine[np.argsort(plan.streams[mine], kind="stable")]
        # Rows of different sources are of one kind only where they share batches.
        pooled = self._rules.blend.method == "stratified"
        kinds: defaultdict[int, tuple[list[Ints], list[Rows]]] = defaultdict(lambda: ([], []))
        for key, span in plan.spans.items():
            counts = taken[span].tolist()
            if any(counts):
                self._held[key] -= taken[span]
                rows = [
                    each for n, feed in self._feeds[key].items() for each in feed.take(counts[n])
                ]
                if rows:
                    places, parts = kinds[0 if pooled else key[0]]
                    count = sum(map(len, rows))
                    places.append(mine[:count])
                    parts += rows
                    mine = mine[count:]
        parcels: defaultdict[int, list[Table]] = defaultdict(list)
        for kind, (places, parts) in kinds.items():
            table = Table(kind, np.concatenate(places), Rows.concatenate(parts))
            receivers = plan.ranks[table.places]
            for receiver in set(receivers.tolist()):
                parcels[receiver].append(table.only(np.flatnonzero(receivers == receiver)))
        moved = holders != plan.ranks
        self._taken, self._handed_over = (
            self._taken + len(moved),
            self._handed_over + int(moved.sum()),
        )
        senders = np.unique(holders[moved & (plan.ranks == rank)]).tolist()
        own = parcels.pop(rank, [])
        return own + [
            each for tables in self._lockstep.hand_over(parcels, senders) for each in tables
        ]

    def _add_up(self, mine: Ints, steps: int) -> tuple[Ints, int]:
        """All ranks' counts `[step, source, count]`, and the rank that was waited for longest."""
        cells = np.flatnonzero(mine.any(1))
        message = np.column_stack([cells, mine[cells]]).astype(np.int32).tobytes()
        data, busy = zip(*self._lockstep.exchange((message, self._busy)), strict=True)
        table = np.frombuffer(b"".join(data), np.int32).reshape(-1, 1 + PASSES)
        columns = [np.bincount(table[:, 0], column, len(mine)) for column in table.T[1:]]
        counts = np.stack(columns, 1).astype(np.int64).reshape(steps, len(self._sources), PASSES)
        return counts, int(np.argmax(busy))
