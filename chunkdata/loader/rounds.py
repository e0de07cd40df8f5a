"""One epoch's batches, made a round of steps at a time.

    offer rows -> plan steps -> hand rows over -> make batches -> add up counts
    (exchange)                  (if needed)                       (exchange)

Every rank plans from the same offers, so all reach the same plan without further talk. The last
exchange comes after all that can fail, so ranks deliver a round together or not at all.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.loader.batches import Assembler, Delivery
from chunkdata.loader.holdings import Holdings
from chunkdata.loader.ledger import PASSES, TARGETS, Ledger, Plan
from chunkdata.loader.plan import Rules, Unknown, plan_by_rank
from chunkdata.loader.ranks import Lockstep
from chunkdata.loader.sequence import plan_sequence
from chunkdata.loader.stats import notices


class Round(NamedTuple):
    deliveries: list[Delivery]
    before: Ledger
    ledger_after: Callable[[int], Ledger]  # so many of its steps
    ends_epoch: bool
    notices: dict[str, str]  # by kind, so that each kind is said once
    slowest_rank: int


def make_rounds(
    rules: Rules, ledger: Ledger, holdings: Holdings, assembler: Assembler, lockstep: Lockstep
) -> Iterator[Round]:
    most, moved = 1, np.zeros(2, np.int64)
    while not ledger.finished:
        ledger, plan = _plan(rules, ledger, holdings, most)
        most = min(4 * most, 1024)  # The first batch should not wait for many more.
        moved += len(plan.ranks), (holdings.supply.holders[plan.streams] != plan.ranks).sum()
        tables = holdings.take(plan)
        start = time.monotonic()
        deliveries, mine = assembler.assemble(plan, tables, ledger)
        holdings.busy += time.monotonic() - start
        counts, slowest = _add_up(mine, holdings.busy, lockstep)
        lockstep.over = plan.ends_epoch

        groups = (ledger.into_group + np.arange(len(deliveries))) // rules.accumulation_steps
        targets = np.bincount(groups, counts[:, :, TARGETS].sum(1), 1).astype(np.int64)
        if ledger.into_group:
            targets[0] = ledger.group_targets
        assembler.finish(deliveries, targets[groups], ledger.into_group)
        after = partial(ledger.after, plan, counts, targets[groups], rules.blend.seq_len)
        before, ledger = ledger, after(len(deliveries))
        holdings.keep_only(ledger)
        found = notices(rules, lockstep.rank, before, ledger, plan, deliveries, *moved.tolist())
        yield Round(deliveries, before, after, plan.ends_epoch, found, slowest)
        del deliveries, tables


def _plan(rules: Rules, ledger: Ledger, holdings: Holdings, most: int) -> tuple[Ledger, Plan]:
    """Exchange offers until there is a plan. The ledger notes them."""
    is_plain = not any(len(each.parts) > 1 or each.is_over for each in ledger.current())
    by_rank = is_plain and not (rules.streams or rules.blend.phase_ends or rules.blend.max_passes)
    planner = plan_by_rank if by_rank else plan_sequence
    if most > 1:
        ledger = holdings.offer(ledger)
    while True:
        try:
            return ledger, planner(rules, ledger, holdings.supply, min(most, holdings.steps_ahead))
        except Unknown as unknown:
            if unknown.opens:
                ledger = holdings.open(ledger, [unknown.opens])
            ledger = holdings.offer(ledger, None if unknown.opens else unknown.rows)


def _add_up(mine: Ints, busy: float, lockstep: Lockstep) -> tuple[Ints, int]:
    """All ranks' counts `[step, source, count]`, and the rank that was waited for longest."""
    flat = mine.reshape(-1, PASSES)
    cells = np.flatnonzero(flat.any(1))
    message = np.column_stack([cells, flat[cells]]).astype(np.int32).tobytes()
    data, times = zip(*lockstep.exchange((message, busy)), strict=True)
    table = np.frombuffer(b"".join(data), np.int32).reshape(-1, 1 + PASSES)
    columns = [np.bincount(table[:, 0], column, len(flat)) for column in table.T[1:]]
    return np.stack(columns, 1).astype(np.int64).reshape(mine.shape), int(np.argmax(times))
