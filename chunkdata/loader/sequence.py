"""The epoch's one sequence of rows, which is the same whatever the ranks and the batch size.

The schedule names the source of each place, and that source's streams take turns:

    schedule    web  code web  web  code
    sequence    a0   x0   b0   a1   y0       web has the streams a and b, and code has x and y

The kind of mixture says how many places make a row (its width), and how many in succession go to
one source (its grain).
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints, offsets_of
from chunkdata.data.mixing import empty_source
from chunkdata.loader.ledger import Ledger, PassEnd, PassKey
from chunkdata.loader.rules import Rules
from chunkdata.loader.turns import Turns
from chunkdata.stream.position import EXTENT_SCALE, Mark

# A place that stays empty: in the rest of a grain whose source runs out.
HOLE = -1


class Supply(NamedTuple):
    """What is known of each stream of each pass that is open."""

    spans: dict[PassKey, slice]
    held: Ints  # rows that are offered and not yet taken
    ended: NDArray[np.bool_]  # whether that is all
    holders: Ints  # the rank that reads it


class Shortfall(NamedTuple):
    """What must be known first: whether the streams hold so many rows, or what a new pass holds."""

    rows: Ints
    opens: PassKey | None = None


class Drawn(NamedTuple):
    streams: Ints  # of each place
    sources: Ints
    ends: list[PassEnd]  # by place
    is_all: bool = False  # the epoch has no more
    shortfall: Shortfall | None = None  # why it stops short


def draw(rules: Rules, ledger: Ledger, supply: Supply, count: int, least: int) -> Drawn:
    """The streams of the next `count` places, as far as they are known to hold those rows.

    If that is less than `least`, the shortfall asks for those.
    """
    blend, laps, grain = rules.blend, list(ledger.laps), rules.grain
    alive = np.array([not each.is_over for each in ledger.current()])
    streams, sources = np.full(count, HOLE), np.zeros(count, np.int64)
    taken, ends, done = np.zeros_like(supply.held), list[PassEnd](), 0
    while True:
        scheduled = schedule(rules, ledger, alive, done, count)
        sources[done : done + len(scheduled)] = scheduled
        stop = known = done + len(scheduled)
        asked_ahead, cut_short, at_limit = [], set(), set()
        for source, places in _places_by_source(scheduled, done):
            key = source, laps[source]
            span, ahead = supply.spans[key], _rows_kept_back(rules, key)
            turns, sure = _turns(rules, ledger, supply, key).after(taken[span], len(places) + ahead)
            allowed = _within_limit(rules, ledger, key, taken[span], turns[:sure])
            if allowed is not None:
                turns, sure = turns[:allowed], allowed
                at_limit.add(source)
            turns = turns + span.start
            if ahead and sure < len(turns):
                sure = max(0, sure - ahead)
                asked_ahead.append(turns[: sure + 1 + ahead])
            elif ahead and _ends_thinly(rules, ledger, places, len(turns)):
                turns = turns[: len(turns) - ahead]
                cut_short.add(source)
            turns = turns[: len(places)]
            streams[places[: len(turns)]] = turns
            stop = min([stop, *places[len(turns) :][:1].tolist()])
            known = min([known, *places[sure : len(turns)][:1].tolist()])
        if known < stop:
            asked = streams[done : min(stop, max(least, known + 1))]
            counts = [np.bincount(each, minlength=len(taken)) for each in (asked, *asked_ahead)]
            shortfall = Shortfall(taken + np.max(counts, 0))
            return Drawn(streams[:known], sources, ends, False, shortfall)
        taken += np.bincount(streams[done:stop], minlength=len(taken))
        if stop == done + len(scheduled):
            return Drawn(streams[:stop], sources, ends, stop < count)

        # The source of this place has run out, at least for this step.
        done, source = stop, int(sources[stop])
        key = source, laps[source]
        _refuse_empty(rules, ledger, supply, key)
        into_grain = (ledger.into_rows + done) % grain
        if laps[source] + 1 < blend.most_passes[source]:
            laps[source] += 1
            if (source, laps[source]) not in supply.spans:
                shortfall = Shortfall(taken, (source, laps[source]))
                return Drawn(streams[:done], sources, ends, False, shortfall)
            ends.append(PassEnd(done, key, True))
        elif blend.ends_with_first and source not in cut_short:
            ends.append(PassEnd(done, key, False))
            return Drawn(streams[:done], sources, ends, True)
        elif into_grain and not rules.drop_last:
            stop = min(count, done + grain - into_grain)
            streams[done:stop], done = HOLE, stop
        else:
            dropped = min(done, into_grain)
            alive[source], done = False, done - dropped
            ends = [end._replace(row=min(end.row, done)) for end in ends]
            limit = float(blend.most_passes[source] if source in at_limit else 0)
            ends.append(PassEnd(done, key, False, dropped, limit))


def _within_limit(
    rules: Rules, ledger: Ledger, key: PassKey, taken: Ints, turns: Ints
) -> int | None:
    """How many of these turns complete the part of a pass that `max_passes` allows, if they do."""
    source, lap = key
    if not 0 < (part := rules.blend.most_passes[source] - lap) < 1:
        return None
    own, size = ledger.passes[key], rules.blend.datasets[source].source().reader.size
    done, gains = own.done, np.zeros(len(turns), np.int64)
    for stream, marks in enumerate(own.offered):
        reached, places = _extents(marks), np.flatnonzero(turns == stream)
        done += reached[taken[stream]]
        gains[places] = np.diff(reached[taken[stream] :][: len(places) + 1])
    allowed = int((done + offsets_of(gains)).searchsorted(part * size * EXTENT_SCALE))
    return allowed if allowed <= len(turns) else None


def _extents(marks: Sequence[Mark]) -> Ints:
    """What a stream's next 0, 1, 2 and more rows add to its pass's progress."""
    parts, before = [np.zeros(1, np.int64)], 0
    for mark in marks:
        parts += [before + mark.extents()] if mark.left else []
        before += mark.extent_of(mark.left)
    return np.concatenate(parts)


def _rows_kept_back(rules: Rules, key: PassKey) -> int:
    """A source that has steps to itself has a last one, which takes rows from its step before."""
    (source, lap), least = key, min(rules.grain, rules.least_last)
    return least if least > 1 and lap + 1 >= rules.blend.most_passes[source] else 0


def _ends_thinly(rules: Rules, ledger: Ledger, places: Ints, rows: int) -> bool:
    """Whether a source with these places and so many rows would have too small a last step."""
    last = (ledger.into_rows + int(places[0]) + rows) % rules.global_batch
    return 0 < last < rules.least_last <= rows < len(places) + rules.least_last


def _turns(rules: Rules, ledger: Ledger, supply: Supply, key: PassKey) -> Turns:
    span, by_hands = supply.spans[key], not rules.blend.datasets[key[0]].shuffle_cache
    return Turns(ledger.passes[key], supply.held[span], supply.ended[span], by_hands)


def _refuse_empty(rules: Rules, ledger: Ledger, supply: Supply, key: PassKey) -> None:
    had_rows = ledger.passes[key].has_begun or supply.held[supply.spans[key]].any()
    if rules.blend.is_mixture and not had_rows:
        raise empty_source(list(rules.blend.sources)[key[0]])


def forecast(rules: Rules, ledger: Ledger, supply: Supply, rows: int, hands: int = 0) -> Ints:
    """About what each stream gives of the next rows. It steers the reading, and never a plan."""
    blend, expected = rules.blend, np.zeros_like(supply.held)
    shares = np.array(blend.shares_at(ledger.tokens_drawn, ledger.optimizer_step))
    shares *= [not each.is_over for each in ledger.current()]
    shares, grain = shares * blend.width / (shares.sum() or 1), rules.grain
    for key, span in supply.spans.items():
        if (share := shares[key[0]]) and not supply.ended[span].all():
            count = (int(rows * share) // grain + 2) * grain
            expected[span] = _turns(rules, ledger, supply, key).forecast(count, hands)
    return expected


def rows_left(rules: Rules, ledger: Ledger) -> int:
    """In a stage of phases. The optimizer step that reaches its end is finished."""
    if not rules.blend.phase_ends:
        return sys.maxsize
    left = max(0, -((ledger.tokens_drawn - rules.end) // rules.blend.seq_len))
    return left + -(ledger.into_rows + left) % rules.global_batch


def schedule(rules: Rules, ledger: Ledger, alive: NDArray[np.bool_], start: int, stop: int) -> Ints:
    """The sources of these places after the ledger's. It is short where the epoch ends."""
    blend, unit, begun = rules.blend, rules.global_batch, ledger.into_rows
    places = np.arange(start, min(stop, rows_left(rules, ledger)))
    if not len(places) or (len(alive) == 1 and alive[0]):
        return 0 * places
    places = (begun + places) // rules.grain * rules.grain - begun  # the first of each one's grain
    weights, which = blend.weights, 0 * places
    if blend.phase_ends:
        tokens = ledger.tokens_drawn + places * blend.seq_len
        which = np.searchsorted(blend.phase_ends[: rules.last_phase], tokens, "right")
    elif blend.schedule:
        units = (begun + places) // unit
        numbers = ledger.optimizer_step + np.arange(units[0], units[-1] + 1)
        weights, which = np.array([*map(blend.schedule, numbers.tolist())]), units - units[0]
    weights = weights * alive
    if (starved := weights.sum(1) == 0).any():
        weights[starved] = 1
        end = min([len(which), *np.flatnonzero(starved[which])[:1].tolist()])
        places, which = places[:end], which[:end]
    return blend.draw((ledger.drawn * blend.width + places) // rules.grain, weights, which)


def _places_by_source(sources: Ints, first: int) -> list[tuple[int, Ints]]:
    counts = np.bincount(sources)
    if np.count_nonzero(counts) == 1:
        return [(len(counts) - 1, first + np.arange(len(sources)))]
    places, stops = first + np.argsort(sources, kind="stable"), np.cumsum(counts).tolist()
    return [(n, places[stops[n] - counts[n] : stops[n]]) for n in np.flatnonzero(counts).tolist()]
