"""This rank's streams, and what all ranks know of each other's: how many rows they hold."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.data.sampler import has_own_order
from chunkdata.errors import ChunkDataError, describe_failure
from chunkdata.giving_way import small_calls
from chunkdata.hashing import digest
from chunkdata.loader.ledger import Ledger, PassKey, Plan
from chunkdata.loader.passes import Pass, at_lengths, divided, needs_dividing
from chunkdata.loader.ranks import Lockstep
from chunkdata.loader.rules import Rules
from chunkdata.loader.sequence import Supply, forecast
from chunkdata.stream.feed import Demand, Feed
from chunkdata.stream.geometry import Profile
from chunkdata.stream.pool import Pool
from chunkdata.stream.source import Part, Source
from chunkdata.tasks.rows import Rows

# Of the rows that one rank gets in a round. It reads twice as far ahead.
ROUND_BYTES = 16 << 20
# How long a round waits for rows that would make it longer. Each costs some work for every stream.
_PATIENCE_SECONDS = 0.05


class _Open(NamedTuple):
    """This rank's feeds of a pass, by its streams, and what they were made for."""

    terms: tuple[Any, ...]
    feeds: dict[int, Feed]


class Holdings:
    """The streams of all open passes, numbered end to end as in `supply`."""

    def __init__(
        self,
        rules: Rules,
        sources: Sequence[Source],
        profiles: dict[int, Profile],
        pool: Pool,
        lockstep: Lockstep,
        shows_samples: bool = False,
    ) -> None:
        """`profiles` has those of the sources that this rank has probed, in any epoch.

        The user's code may change samples that it is shown, so those cannot be delivered again.
        """
        self._may_rewind = [not shows_samples or bool(each.builder.task) for each in sources]
        self._open: dict[PassKey, _Open] = {}  # also of passes that only the trainer is still in
        self._rules, self._sources, self._pool, self._lockstep = rules, sources, pool, lockstep
        self._sizings, self._probed = rules.sizings(sources), profiles
        self._profiles: dict[int, Profile] = {}  # as all ranks have them
        nothing = np.zeros(0, np.int64)
        self.supply = Supply({}, nothing, np.zeros(0, bool), nothing)
        self._keys: list[PassKey] = []
        self._feeds: dict[int, Feed] = {}  # this rank's
        self._failures: dict[int, str] = {}
        self.row_bytes = 0  # of the heaviest block so far
        self.busy = 0.0  # seconds in which this rank has kept the others waiting

    def open(self, ledger: Ledger, keys: Sequence[PassKey]) -> Ledger:
        """Give this rank its streams of these passes."""
        passes = {key: self._at_lengths(ledger.passes.get(key, Pass()), key[0]) for key in keys}
        passes, spans = ledger.passes | passes | self._divided(passes), dict(self.supply.spans)
        ended, holders = self.supply.ended.tolist(), self.supply.holders.tolist()
        counts = [len(passes[key].routes) for key in enumerate(ledger.laps)]
        for key in keys:
            own, first = passes[key], len(holders)
            # Sources begin at different ranks, so that many small ones spread evenly.
            count, first_rank = len(own.routes), sum(counts[: key[0]])
            holders += [(first_rank + stream) % self._rules.ranks for stream in range(count)]
            self._feed(own, ledger.epoch, key, first, holders[first:])
            order = self.order_hash(own, ledger.epoch, key)
            passes[key] = replace(own, order=order, offered=((),) * count)
            spans[key] = slice(first, first + count)
            self._keys += [key] * count
            ended += [own.is_over] * count
        held = np.pad(self.supply.held, (0, len(holders) - len(self.supply.held)))
        self.supply = Supply(spans, held, np.array(ended), np.array(holders))
        return replace(ledger, passes={key: passes[key] for key in spans})

    def _at_lengths(self, own: Pass, source: int) -> Pass:
        task = self._sources[source].builder.task
        return at_lengths(own, task.lengths if task else None)

    def _divided(self, passes: dict[PassKey, Pass]) -> dict[PassKey, Pass]:
        """Those of the passes that need it. The ranks share the probing."""
        due = [key for key, own in passes.items() if needs_dividing(own, self._sizings[key[0]])]
        if lacking := [number for number, _ in due if number not in self._profiles]:
            mine = lacking[self._lockstep.rank :: self._lockstep.ranks]
            for number in (number for number in mine if number not in self._probed):
                self._probed[number] = self._pool.profile(number, self._sizings[number])
            for reply in self._lockstep.exchange({number: self._probed[number] for number in mine}):
                self._profiles |= reply
        return {
            (number, lap): divided(
                passes[number, lap], self._sizings[number], self._profiles[number]
            )
            for number, lap in due
        }

    def order_hash(self, own: Pass, epoch: int, key: PassKey) -> str:
        """Of a sampler subclass's order. Raises if the pass has begun in another."""
        (number, lap), order = key, ""
        if has_own_order(self._rules.blend.datasets[number].chunk_sampler):
            part = own.parts[0] if own.parts else Part(1)
            order = digest(self._sources[number].order_of(part, epoch, lap, own.order_ranks))
        if own.has_begun and order != own.order:
            raise ChunkDataError(
                f"The sampler's order has the hash {own.order or 'of the stock sampler'} in "
                f"the state but {order or 'of the stock sampler'} here. Use the same sampler "
                "class, and let its order follow only its seed, epoch, rank and num_replicas."
            )
        return order

    def _feed(self, own: Pass, epoch: int, key: PassKey, first: int, holders: list[int]) -> None:
        """Start or rewind this rank's feeds of a pass, whose streams are numbered from `first`."""
        number, source = key[0], self._sources[key[0]]
        mine = [n for n, rank in enumerate(holders) if rank == self._lockstep.rank]
        terms = own.parts, own.geometry, own.budget, own.is_over, mine, source.excluded
        if (old := self._open.get(key)) and old.terms == terms and self._may_rewind[number]:
            for stream, feed in old.feeds.items():
                feed.rewind(own.given[stream])
        else:
            self._close([key] if old else [])
            has_rows = mine and not own.is_over
            feeds = self._new_feeds(own, epoch, key, mine) if has_rows else {}
            self._open[key] = _Open(terms, feeds)
        self._feeds |= {first + stream: feed for stream, feed in self._open[key].feeds.items()}

    def _new_feeds(
        self, own: Pass, epoch: int, key: PassKey, streams: list[int]
    ) -> dict[int, Feed]:
        number, lap = key
        every, feeds = own.by_stream(self._sources[number], epoch, lap), {}
        for stream in streams:
            reading, route = every[stream]
            reading = self._pool.serving(number, reading, 1 if reading.by_hands else len(streams))
            feeds[stream] = Feed(reading, route, own.given[stream], self._pool, number)
        return feeds

    def inherit(self, earlier: "Holdings") -> None:
        """Take over all that was read and built ahead, before the run was steered."""
        self._open, earlier._open = earlier._open, {}
        has_failed = [
            key for key, own in self._open.items() if any(f.failure for f in own.feeds.values())
        ]
        self._close(has_failed)

    def confirm(self, ledger: Ledger) -> None:
        """The trainer has come this far."""
        self._close([key for key in self._open if key[1] < ledger.laps[key[0]]])
        for key, own in ledger.passes.items():
            for stream, feed in self._open[key].feeds.items() if key in self._open else ():
                feed.forget(own.given[stream])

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

    def offer(self, ledger: Ledger, steps: int, needed: Ints | None = None) -> Ledger:
        """One exchange. Streams wait until they hold `needed` rows, and a little for `steps`."""
        (spans, held, ended, _), start = self.supply, time.monotonic()
        needs = np.zeros_like(held) if needed is None else needed * (needed > held) * ~ended
        for stream in (stream for stream in self._failures if needs[stream]):
            self._lockstep.over = True  # Every rank finds this at the same point.
            mine = self._feeds.get(stream)
            raise (mine and mine.failure) or ChunkDataError(self._failures[stream])
        asked = self._demands(ledger, steps, needs)
        for _, feed, demand in asked:
            feed.ask(demand)
        offers, deadline = [], start + _PATIENCE_SECONDS
        for stream, feed, demand in asked:
            if (marks := feed.offer(demand, deadline)) or feed.ended or feed.failure:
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
                self.row_bytes = max([self.row_bytes, 1, *(mark.row_bytes for mark in marks)])
                if failure:
                    self._failures[stream] = f"Rank {rank} failed: {failure}"
        news = {key: replace(ledger.passes[key], offered=tuple(offered[key])) for key in offered}
        return replace(ledger, passes=ledger.passes | news)

    def _demands(self, ledger: Ledger, steps: int, needs: Ints) -> list[tuple[int, Feed, Demand]]:
        """On this rank's streams, the most urgent first. Unweighed rows are not read ahead."""
        rules, feeds = self._rules, self._feeds
        ended = self.supply.ended.tolist()
        mine = np.array([n for n in feeds if not (ended[n] or n in self._failures)], np.int64)
        soon = later = needs[mine]
        if self.row_bytes and len(mine):
            rows = max(steps * rules.step_rows, rules.global_batch) + rules.rows_beyond
            soon = forecast(rules, ledger, self.supply, rows)[mine]
            later = forecast(rules, ledger, self.supply, 2 * rows, rules.ranks + 1)[mine]
            # A rank may read for many others.
            soon, later = (
                np.ceil(each * min(1, room / self.row_bytes / max(1, each.sum()))).astype(np.int64)
                for each, room in ((soon, ROUND_BYTES), (later, 2 * ROUND_BYTES))
            )
        table = np.column_stack([mine, needs[mine], soon, np.maximum(soon, later)])
        urgency = np.where(needs[mine] > 0, 0, np.where(soon > self.supply.held[mine], 1, 2))
        return [
            (stream, feeds[stream], Demand(need, wanted, ahead, max(1, self.row_bytes)))
            for stream, need, wanted, ahead in table[urgency.argsort(kind="stable")].tolist()
            if need or ahead
        ]

    def take(self, plan: Plan) -> dict[int, Rows]:
        """This rank's rows of a plan, by the source that makes their batches, in any order.

        It hands over what it has read for others. The column "place" numbers rows in the plan.
        """
        rank, holders = self._lockstep.rank, self.supply.holders[plan.streams]
        taken = np.bincount(plan.streams, minlength=len(self.supply.held))
        self.supply.held[:] -= taken
        mine = np.flatnonzero(holders == rank)
        mine = mine[np.argsort(plan.streams[mine], kind="stable")]
        maker_of = self._rules.blend.makers
        makers = maker_of[plan.sources_of(mine)]
        parts = defaultdict[int, list[Rows]](list)
        for stream, feed in self._feeds.items():
            if taken[stream]:
                parts[int(maker_of[self._keys[stream][0]])] += feed.take(int(taken[stream]))
        parcels = defaultdict[int, list[tuple[int, Rows]]](list)
        for maker, own in parts.items():
            with small_calls:
                rows, places = Rows.concatenate(own), mine[makers == maker]
            rows = replace(rows, columns=rows.columns | {"place": places})
            receivers = plan.ranks[places]
            for receiver in set(receivers.tolist()):
                parcels[receiver].append((maker, rows.only(np.flatnonzero(receivers == receiver))))
        senders = sorted(set(holders[(holders != rank) & (plan.ranks == rank)].tolist()))
        parts.clear()
        for parcel in [parcels.pop(rank, []), *self._lockstep.hand_over(parcels, senders)]:
            for maker, rows in parcel:
                parts[maker].append(rows)
        return {maker: Rows.concatenate(parts[maker]) for maker in sorted(parts)}

    def _close(self, keys: Sequence[PassKey]) -> None:
        for key in keys:
            for feed in self._open.pop(key).feeds.values():
                feed.close()

    def close(self) -> None:
        self._close([*self._open])
