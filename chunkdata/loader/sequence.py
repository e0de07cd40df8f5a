"""Planning for `streams`: one sequence of rows, whatever the ranks and the batch size.

The schedule names each row's source, and a source takes one row from each live stream in turn. A
step is the next rows of that sequence. Only then do ranks matter: each keeps what it has read
itself, up to a batch, and hands the rest over. With 3 streams on 2 ranks, and batches of 2:

    streams     a: a0 a1 a2    b: b0    c: c0 c1 c2 c3      rank 0 reads a and c, rank 1 reads b
    sequence    a0 b0 c0 a1 | c1 a2 c2 c3
    rank 0      a0 c0       | c1 a2
    rank 1      b0 a1       | c2 c3

Like `plan.py`, this is pure, and raises Unknown where the counts do not reach.
"""

from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.loader.ledger import Key, Ledger, PassEnd, Plan
from chunkdata.loader.plan import Rules, Supply, Unknown, refuse_empty

# A place that stays empty: in the rest of a "per_stream" step whose source has run out.
_HOLE = -1


class _Drawn(NamedTuple):
    streams: Ints  # of each place
    sources: Ints
    ends: list[PassEnd]  # by place
    is_all: bool  # the epoch has no more
    unknown: Unknown | None  # why it stops short


def plan_sequence(rules: Rules, ledger: Ledger, supply: Supply, most: int) -> Plan:
    """Up to `most` steps, and on to the end of an optimizer step. Raises Unknown for none."""
    blend, group = rules.blend, rules.accumulation_steps
    # A row of "parallel" has a place for each source.
    width = len(blend.sources) if blend.method == "parallel" else 1
    step, unit = rules.ranks * rules.batch_size * width, rules.unit
    first = group - ledger.into_group
    steps = first + max(0, most - first) // group * group
    # Far enough beyond a step to know whether it is the last.
    beyond = unit * step if rules.drop_last else width
    drawn = _draw(rules, ledger, supply, steps * step + beyond, first * step + beyond)
    places, dropped, unfinished = len(drawn.streams), 0, []
    ends_epoch = drawn.is_all and places < steps * step + beyond
    if ends_epoch:
        begun = ledger.into_group % unit * step
        places -= (begun + places) % (unit * step) if rules.drop_last else places % width
        dropped = (len(drawn.streams) - places) * rules.drop_last
        steps = -(-places // step)
        if width > 1:
            unfinished = _unfinished(ledger, supply, drawn.streams[:places])
    else:
        if places < first * step + beyond:
            assert drawn.unknown is not None
            raise drawn.unknown
        steps = first + ((places - beyond) // step - first) // group * group
        places = steps * step

    stops = np.minimum(step * np.arange(1, steps + 1), places)
    # The last step gets a row for every rank, if the step before has them and is of its group.
    last, least = places - (steps - 1) * step, rules.ranks * width
    if steps > 1 and (ledger.into_group + steps - 1) % group and 2 * least - step <= last < least:
        stops[-2] = places - least
    sizes = np.diff(stops, prepend=0)
    row_steps, streams = np.repeat(np.arange(steps), sizes), drawn.streams[:places]
    ends = [end for end in drawn.ends if ends_epoch or end.row < places]
    if blend.method == "per_stream":
        real = streams != _HOLE
        ends = [end._replace(row=int(real[: end.row].sum())) for end in ends]
        row_steps, streams = row_steps[real], streams[real]
    ranks = _receivers(rules, row_steps[::width], supply.holders[streams[::width]], steps)
    makers = drawn.sources[stops - sizes] * (blend.method == "per_stream")
    rows = row_steps, streams, np.repeat(ranks, width)
    return Plan(*rows, makers, stops // width, supply.spans, ends, ends_epoch, dropped, unfinished)


def _draw(rules: Rules, ledger: Ledger, supply: Supply, count: int, least: int) -> _Drawn:
    """The streams of the next `count` places, as far as they are known to hold those rows.

    If that is less than `least`, `unknown` asks for those.
    """
    blend, laps = rules.blend, list(ledger.laps)
    unit = rules.unit * rules.ranks * rules.batch_size
    begun = ledger.into_group % rules.unit * rules.ranks * rules.batch_size
    alive = np.array([not each.is_over for each in ledger.current()])
    streams, sources = np.full(count, _HOLE), np.zeros(count, np.int64)
    taken, ends, done = np.zeros_like(supply.held), list[PassEnd](), 0
    while True:
        scheduled = schedule(rules, ledger, alive, done, count)
        sources[done : done + len(scheduled)] = scheduled
        stop = known = done + len(scheduled)
        for source, places in _places_by_source(scheduled, done):
            turns, sure = _in_turn(ledger, supply, taken, (source, laps[source]), len(places))
            streams[places[: len(turns)]] = turns
            stop = min([stop, *places[len(turns) :][:1].tolist()])
            known = min([known, *places[sure : len(turns)][:1].tolist()])
        if known < stop:
            asked = streams[done : min(stop, max(least, known + 1))]
            unknown = Unknown(taken + np.bincount(asked, minlength=len(taken)))
            return _Drawn(streams[:known], sources, ends, False, unknown)
        taken += np.bincount(streams[done:stop], minlength=len(taken))
        if stop == done + len(scheduled):
            return _Drawn(streams[:stop], sources, ends, stop < count, None)

        # The source of this place has run out.
        done, source = stop, int(sources[stop])
        key = source, laps[source]
        refuse_empty(rules, ledger, supply, key)
        into_unit = (begun + done) % unit if blend.method == "per_stream" else 0
        if laps[source] + 1 < blend.most_passes[source]:
            laps[source] += 1
            if (source, laps[source]) not in supply.spans:
                unknown = Unknown(taken, (source, laps[source]))
                return _Drawn(streams[:done], sources, ends, False, unknown)
            ends.append(PassEnd(done, key, True))
        elif blend.until == "first":
            ends.append(PassEnd(done, key, False))
            return _Drawn(streams[:done], sources, ends, True, None)
        elif into_unit and not rules.drop_last:
            stop = min(count, done + unit - into_unit)
            streams[done:stop], done = _HOLE, stop
        else:
            alive[source], done = False, done - into_unit
            ends = [end._replace(row=min(end.row, done)) for end in ends]
            ends.append(PassEnd(done, key, False, into_unit))


def schedule(rules: Rules, ledger: Ledger, alive: np.ndarray, start: int, stop: int) -> Ints:
    """The sources of these places after the ledger's. It is short where the epoch ends."""
    blend, step = rules.blend, rules.ranks * rules.batch_size
    if blend.method == "parallel":
        return np.arange(start, stop) % len(alive)
    unit, begun = rules.unit * step, ledger.into_group % rules.unit * step
    if blend.phase_ends:
        left = -((ledger.tokens_drawn - blend.phase_ends[-1]) // blend.seq_len)
        group = rules.accumulation_steps * step  # The optimizer step that gets there is finished.
        stop = min(stop, max(0, left) + -(ledger.into_group * step + max(0, left)) % group)
    places = np.arange(start, stop)
    if not len(places) or (len(alive) == 1 and alive[0]):
        return 0 * places
    units = (begun + places) // unit
    if blend.method == "per_stream":
        places = units * unit - begun
    weights, which = blend.table, 0 * places
    if blend.phase_ends:
        tokens = ledger.tokens_drawn + places * blend.seq_len
        which = np.searchsorted(blend.phase_ends[:-1], tokens, "right")
    elif blend.schedule:
        numbers = rules.step_number(ledger) + np.arange(units[0], units[-1] + 1)
        weights, which = blend.weights(numbers), units - units[0]
    weights = weights * alive
    if (starved := ~weights.any(1)).any():
        weights[starved] = 1
        end = min([len(which), *np.flatnonzero(starved[which])[:1].tolist()])
        places, which = places[:end], which[:end]
    numbers = ledger.drawn + places
    return blend.draw(numbers // unit if blend.method == "per_stream" else numbers, weights, which)


def _places_by_source(sources: Ints, first: int) -> list[tuple[int, Ints]]:
    counts = np.bincount(sources)
    if np.count_nonzero(counts) == 1:
        return [(len(counts) - 1, first + np.arange(len(sources)))]
    places, stops = first + np.argsort(sources, kind="stable"), np.cumsum(counts).tolist()
    return [(n, places[stops[n] - counts[n] : stops[n]]) for n in np.flatnonzero(counts).tolist()]


def _in_turn(ledger: Ledger, supply: Supply, taken: Ints, key: Key, count: int) -> tuple[Ints, int]:
    """The streams of a pass's next `count` rows, or of all it has, and how many of them are sure.

    A stream's row number n is due at the time (n + 1) * period, and ties go by the stream's number.
    """
    span, own = supply.spans[key], ledger.passes[key]
    held, ended = supply.held[span] - taken[span], supply.ended[span]
    limits = np.where(ended, held, count)
    count, lanes = min(count, int(limits.sum())), len(held)
    if lanes == 1 or not count:
        return np.full(count, span.start), int(held[0])
    periods = np.repeat([part.period for part in own.parts], [part.lanes for part in own.parts])
    due = (own.given + taken[span] + 1) * periods
    start, reach = int(due[limits > 0].min()), int(count / (1 / periods[limits > 0]).sum()) + 1
    while (rows := np.clip((start + reach - due) // periods + 1, 0, limits)).sum() < count:
        reach *= 2
    # A tick is a time with the stream's number in its low bits, so that sorting ticks is enough.
    bits = lanes.bit_length()
    firsts, strides = ((due - start) << bits) + np.arange(lanes), periods << bits
    ticks = np.repeat(firsts - (np.cumsum(rows) - rows) * strides, rows)
    ticks += np.repeat(strides, rows) * np.arange(len(ticks))
    ticks.sort()
    unsure = (firsts + held * strides)[~ended]
    sure = int(np.searchsorted(ticks[:count], unsure.min())) if len(unsure) else count
    return span.start + (ticks[:count] & (1 << bits) - 1), sure


def _receivers(rules: Rules, row_steps: Ints, holders: Ints, steps: int) -> Ints:
    """Each row's rank: its holder while that has room, and else the first that lacks rows."""
    ranks = rules.ranks
    if ranks == 1:
        return holders
    each, extra = np.divmod(np.bincount(row_steps, minlength=steps), ranks)
    room = (each[:, None] + (np.arange(ranks) < extra[:, None])).reshape(-1)
    cells = row_steps * ranks + holders
    held = np.bincount(cells, minlength=len(room))
    if (held <= room).all():
        return holders
    crowded = np.flatnonzero((held > room)[cells])
    crowded = crowded[np.argsort(cells[crowded], kind="stable")]
    place = np.arange(len(crowded)) - np.searchsorted(cells[crowded], cells[crowded])
    receivers = holders.copy()
    lacking = np.repeat(np.arange(len(room)), np.maximum(room - held, 0))
    receivers[crowded[place >= room[cells[crowded]]]] = lacking % ranks
    return receivers


def _unfinished(ledger: Ledger, supply: Supply, streams: Ints) -> list[int]:
    """The sources that have rows left after these."""
    taken = np.bincount(streams, minlength=len(supply.held))
    spans = [supply.spans[key] for key in enumerate(ledger.laps)]
    left = [number for number, span in enumerate(spans) if (supply.held > taken)[span].any()]
    if any(not supply.ended[span].all() for n, span in enumerate(spans) if n not in left):
        raise Unknown(taken + 1)
    return left
