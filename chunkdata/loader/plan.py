"""The planner: it cuts the sequence into steps, and says which rank gets each row.

An optimizer step is the next rows of the sequence. Only then do ranks matter: each keeps what it
has read itself, up to a batch, and hands the rest over. With 2 ranks, and batches of 2:

    streams     a: a0 a1 a2    b: b0    c: c0 c1 c2 c3      rank 0 reads a and c, rank 1 reads b
    sequence    a0 b0 c0 a1 | c1 a2 c2 c3
    rank 0      a0 c0       | c1 a2
    rank 1      b0 a1       | c2 c3

A plan is a pure function of row counts. A step stands only once every stream has shown that it
holds its part; until then the answer is what must be known. So timing never changes a step.
"""

import numpy as np

from chunkdata.arrays import Ints, offsets_of
from chunkdata.loader.ledger import Ledger, Plan
from chunkdata.loader.rules import Rules
from chunkdata.loader.sequence import HOLE, Shortfall, Supply, draw, rows_left


def plan_steps(rules: Rules, ledger: Ledger, supply: Supply, most: int) -> Plan | Shortfall:
    """Whole optimizer steps: one, or as many as have up to `most` batches."""
    blend, unit, beyond = rules.blend, rules.global_batch, rules.rows_beyond
    width = blend.width
    first = unit - ledger.into_rows
    wanted = first + max(0, most // rules.accumulation_steps - 1) * unit + beyond
    drawn = draw(rules, ledger, supply, wanted * width, (first + beyond) * width)
    rows, dropped, unfinished = len(drawn.streams) // width, 0, list[int]()
    is_last = drawn.is_all and rows < wanted
    # The step that ends a stage may reach beyond all later phases.
    has_more = ledger.tokens_drawn + rows * blend.seq_len < blend.planned_tokens
    ends_stage = is_last and has_more and rows == rows_left(rules, ledger)
    ends_epoch = is_last and not ends_stage
    if not is_last:
        if rows < first + beyond:
            assert drawn.shortfall is not None
            return drawn.shortfall
        rows -= beyond + (rows - beyond - first) % unit
    elif rules.drop_last:
        rows = max(0, rows - (rows - first) % unit)
        dropped = len(drawn.streams) - rows * width
    streams = drawn.streams[: rows * width]
    if ends_epoch and width > 1:
        paired = drawn.streams[: len(drawn.streams) // width * width]  # also what is dropped
        if isinstance(found := _unfinished(ledger, supply, paired), Shortfall):
            return found
        unfinished = found

    stops = np.minimum(np.arange(first, rows + unit, unit), rows) if rows else np.zeros(0, np.int64)
    if ends_epoch and len(stops) > 1 and not rules.drop_last:
        stops[-2] = min(stops[-2], rows - beyond)
    edges, ends = np.append(0, stops), [e for e in drawn.ends if ends_epoch or e.row < len(streams)]
    places = counts = np.diff(edges)
    if HOLE in streams:
        reached = offsets_of(streams != HOLE)
        ends = [end._replace(row=int(reached[min(end.row, rows)])) for end in ends]
        counts, streams = np.diff(reached[edges]), streams[streams != HOLE]
    ends_short = ends_epoch and rows > 0 and places[-1] < (unit if len(places) > 1 else first)
    groups, sizes = _batches(rules, ledger, counts, bool(ends_short))

    row_steps = np.arange(len(sizes)).repeat(sizes)
    ranks = _receivers(rules, row_steps, supply.holders[streams[::width]], sizes)
    makers = blend.makers[drawn.sources[edges[groups] * width]]
    closes = np.diff(groups, append=-1) != 0
    reached = np.cumsum(sizes + (places - counts)[groups] * closes)
    by_row = row_steps.repeat(width), streams, ranks.repeat(width)
    by_step = makers, groups, reached
    return Plan(*by_row, *by_step, supply.spans, ends, ends_epoch, dropped, unfinished, ends_stage)


def _batches(rules: Rules, ledger: Ledger, counts: Ints, ends_short: bool) -> tuple[Ints, Ints]:
    """For optimizer steps of so many rows: the one that each batch is of, and its rows."""
    width, usual = rules.accumulation_steps, rules.batch_sizes(rules.global_batch, False)
    table = np.full((len(counts), width), -1)
    table[:, : len(usual)] = usual
    for group in np.flatnonzero(counts != rules.global_batch).tolist():
        is_last, done = ends_short and group == len(counts) - 1, 0 if group else ledger.into_group
        sizes = rules.batch_sizes(int(counts[group]), is_last, done)
        table[group] = sizes + [-1] * (width - len(sizes))
    return np.nonzero(table >= 0)[0], table[table >= 0]


def _receivers(rules: Rules, row_steps: Ints, holders: Ints, sizes: Ints) -> Ints:
    """Each row's rank: its holder while that has room, and else the first that lacks rows."""
    ranks = rules.ranks
    if ranks == 1:
        return holders
    each, extra = np.divmod(sizes, ranks)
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


def _unfinished(ledger: Ledger, supply: Supply, streams: Ints) -> list[int] | Shortfall:
    """The sources that have rows left after these."""
    taken = np.bincount(streams, minlength=len(supply.held))
    spans = [supply.spans[key] for key in enumerate(ledger.laps)]
    left = [number for number, span in enumerate(spans) if (supply.held > taken)[span].any()]
    if any(not supply.ended[span].all() for n, span in enumerate(spans) if n not in left):
        return Shortfall(taken + 1)
    return left
