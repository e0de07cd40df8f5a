"""This rank's streams, and what all ranks know of each other's: how many rows they hold."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError, describe_failure
from chunkdata.hashing import digest
from chunkdata.loader.ledger import Key, Ledger, Pass, Plan, sources_of
from chunkdata.loader.plan import Rules, Supply
from chunkdata.loader.ranks import Lockstep
from chunkdata.sampler import has_own_order
from chunkdata.stream.source import Source
from chunkdata.stream.workers import Feed, Pool
from chunkdata.tasks.protocol import Rows

_LOOK_AHEAD_BYTES = 16 << 20
_MOST_STEPS_AHEAD = 64
_MOST_STRETCH = 2  # 4 gains little, and costs 100 MB


class Holdings:
    """The streams of all open passes, numbered end to end as in `supply`."""

    def __init__(
        self, rules: Rules, sources: Sequence[Source], pool: Pool, lockstep: Lockstep
    ) -> None:
        self._rules, self._sources, self._pool, self._lockstep = rules, sources, pool, lockstep
        self._parts = rules.first_parts(sources)
        # Sources begin at different ranks, so that many small ones spread evenly.
        self._first_ranks = np.cumsum([0, *(part.lanes for part in self._parts)]).tolist()
        self._orders = [has_own_order(each.chunk_sampler) for each in rules.blend.sources.values()]
        nothing = np.zeros(0, np.int64)
        self.supply = Supply({}, nothing, np.zeros(0, bool), nothing)
        self._keys: list[Key] = []
        self._feeds: dict[int, Feed] = {}  # this rank's
        self._failures: dict[int, str] = {}
        self._row_bytes = self._stretch = 1
        self.busy = 0.0  # seconds in which this rank has kept the others waiting

    def open(self, ledger: Ledger, keys: Sequence[Key]) -> Ledger:
        """Give this rank its streams of these passes."""
        passes, spans, ranks = dict(ledger.passes), dict(self.supply.spans), self._rules.ranks
        ended, holders = self.supply.ended.tolist(), self.supply.holders.tolist()
        feeds = -(-self._first_ranks[-1] // ranks)
        for number, lap in keys:
            own = passes.get((number, lap), Pass()).fitted(self._parts[number])
            first, order = len(holders), ""
            for index, (part, routes) in enumerate(own.by_part()):
                streams = self._sources[number].streams(part, ledger.epoch, lap, index)
                if self._orders[number] and not index:
                    order = digest(streams.deals[0].order)
                streams = self._pool.serving(number, streams, -(-part.lanes // ranks))
                for route in routes:
                    stream = len(holders) - first
                    holders.append((self._first_ranks[number] + stream) % ranks)
                    if holders[-1] == self._lockstep.rank and not own.is_over:
                        feed = Feed(streams, route, own.given[stream], self._pool, number, feeds)
                        self._feeds[first + stream] = feed
            if own.has_begun and order != own.order:
                raise ChunkDataError(
                    f"The sampler's order has the hash {own.order or 'of the stock sampler'} in "
                    f"the state but {order or 'of the stock sampler'} here. Use the same sampler "
                    "class, and let its order follow only its seed, epoch, rank and num_replicas."
                )
            count = len(own.routes)
            passes[number, lap] = replace(own, order=order, offered=((),) * count)
            spans[number, lap] = slice(first, first + count)
            self._keys += [(number, lap)] * count
            ended += [own.is_over] * count
        held = np.pad(self.supply.held, (0, len(holders) - len(self.supply.held)))
        self.supply = Supply(spans, held, np.array(ended), np.array(holders))
        return replace(ledger, passes={key: passes[key] for key in spans})

    def keep_only(self, ledger: Ledger) -> None:
        """Forget the passes that the ledger is past."""
        if len(ledger.passes) == len(self.supply.spans):
            return
        kept = [number for number, key in enumerate(self._keys) if key in ledger.passes]
        new = {old: number for number, old in enumerate(kept)}
        self._keys = [self._keys[old] for old in kept]
        self._feeds = {new[old]: feed for old, feed in self._feeds.items() if old in new}
        self._failures = {new[old]: each for old, each in self._failures.items() if old in new}
        old_spans, held, ended, holders = self.supply
        spans = {
            key: slice(new[span.start], new[span.stop - 1] + 1)
            for key, span in old_spans.items()
            if key in ledger.passes
        }
        self.supply = Supply(spans, held[kept], ended[kept], holders[kept])

    @property
    def steps_ahead(self) -> int:
        """How many steps a round may plan, so that no rank looks further than a cap in bytes."""
        _, held, ended, holders = self.supply
        suppliers = max(1, int((np.bincount(holders[(held > 0) | ~ended]) > 0).sum()))
        step_bytes = self._row_bytes * self._rules.batch_size * self._rules.ranks // suppliers
        return min(max(_LOOK_AHEAD_BYTES // step_bytes, 1), _MOST_STEPS_AHEAD) * self._stretch

    @property
    def is_late(self) -> bool:
        return self._pool.is_late

    def pace(self, is_late: bool) -> None:
        """While any trainer waits, rounds grow: each costs a rank some work for every stream."""
        stretch = 2 * self._stretch if is_late else self._stretch // 2
        self._stretch = max(1, min(stretch, _MOST_STRETCH, len(self._keys) // self._rules.ranks))

    def offer(self, ledger: Ledger, needed: Ints | None = None) -> Ledger:
        """One exchange. Streams wait until they hold `needed` rows, and add what else is ready."""
        (spans, held, ended, _), rules, start = self.supply, self._rules, time.monotonic()
        needs = np.zeros_like(held) if needed is None else needed * (needed > held) * ~ended
        for stream in (stream for stream in self._failures if needs[stream]):
            self._lockstep.over = True  # Every rank finds this at the same point.
            mine = self._feeds.get(stream)
            raise (mine and mine.failure) or ChunkDataError(self._failures[stream])
        rows = self.steps_ahead * rules.ranks * rules.batch_size
        shares = np.array(rules.blend.shares_at(ledger.tokens_drawn, rules.step_number(ledger)))
        sources = sources_of(spans)
        live = np.maximum(np.bincount(sources, ~ended), 1)
        welcome = ((rows * shares / live + 2) * (shares > 0)).astype(np.int64)[sources]
        asked = [
            (int(needs[stream]), int(welcome[stream]), stream, feed)
            for stream, feed in self._feeds.items()
            if not (feed.ended or feed.failure) and (needs[stream] or welcome[stream])
        ]
        asked.sort(key=lambda each: not each[0])  # Those that are waited for go first.
        for need, more, _, feed in asked:
            feed.ask(max(need, more))
        offers = []
        for need, more, stream, feed in asked:
            if (marks := feed.offer(need, more)) or feed.ended or feed.failure:
                failure = feed.failure and describe_failure(feed.failure)
                offers.append((stream, marks, feed.ended, failure))
        self.busy += time.monotonic() - start
        self._pool.go_on()  # Not after the exchange: the hand-over must not miss a rank.

        offered = {}
        for rank, reply in enumerate(self._lockstep.exchange(offers)):
            for stream, marks, has_ended, failure in reply:
                if (key := self._keys[stream]) not in offered:
                    offered[key] = list(ledger.passes[key].offered)
                offered[key][stream - spans[key].start] += tuple(marks)
                held[stream] += sum(mark.left for mark in marks)
                ended[stream] = has_ended
                self._row_bytes = max([self._row_bytes, *(mark.row_bytes for mark in marks)])
                if failure:
                    self._failures[stream] = f"Rank {rank} failed: {failure}"
        news = {key: replace(ledger.passes[key], offered=tuple(offered[key])) for key in offered}
        return replace(ledger, passes=ledger.passes | news)

    def take(self, plan: Plan) -> dict[int, Rows]:
        """This rank's rows of a plan, by the source that makes their batches, in any order.

        It hands over what it has read for others. The column "place" numbers rows in the plan.
        """
        rank, holders = self._lockstep.rank, self.supply.holders[plan.streams]
        taken = np.bincount(plan.streams, minlength=len(self.supply.held))
        self.supply.held[:] -= taken
        mine = np.flatnonzero(holders == rank)
        mine = mine[np.argsort(plan.streams[mine], kind="stable")]
        is_apart = self._rules.blend.method != "stratified"
        makers = sources_of(plan.spans)[plan.streams[mine]] if is_apart else 0 * mine
        parts = defaultdict[int, list[Rows]](list)
        for stream, feed in self._feeds.items():
            if taken[stream]:
                parts[self._keys[stream][0] * is_apart] += feed.take(int(taken[stream]))
        parcels = defaultdict[int, list[tuple[int, Rows]]](list)
        for maker, own in parts.items():
            rows, places = Rows.concatenate(own), mine[makers == maker]
            rows = Rows(rows.columns | {"place": places}, rows.counts)
            receivers = plan.ranks[places]
            for receiver in set(receivers.tolist()):
                parcels[receiver].append((maker, rows.only(np.flatnonzero(receivers == receiver))))
        senders = sorted(set(holders[(holders != rank) & (plan.ranks == rank)].tolist()))
        parts.clear()
        for parcel in [parcels.pop(rank, []), *self._lockstep.hand_over(parcels, senders)]:
            for maker, rows in parcel:
                parts[maker].append(rows)
        return {maker: Rows.concatenate(parts[maker]) for maker in sorted(parts)}

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()
