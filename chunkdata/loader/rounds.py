"""Batches, made a round of steps at a time.

    offer rows -> plan steps -> hand rows over -> prepare batches -> add up counts
    (exchange)                  (if needed)                          (exchange)

Every rank plans from the same offers, so all reach the same plan without further talk. The last
exchange comes after all that can fail, so ranks deliver a round together or not at all.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chunkdata.arrays import Floats, Ints
from chunkdata.loader.batches import Assembler, Batches
from chunkdata.loader.holdings import ROUND_BYTES, Holdings
from chunkdata.loader.ledger import STEP_TOTALS, Course, Ledger, Plan, Total
from chunkdata.loader.notices import EMPTY_BATCH, EMPTY_BATCH_NOTICE, notices
from chunkdata.loader.plan import plan_steps
from chunkdata.loader.ranks import Lockstep
from chunkdata.loader.rules import Rules
from chunkdata.loader.sequence import Shortfall
from chunkdata.tasks.protocol import TENSOR_BYTES_PER_POSITION

# A round costs some work for every stream, so a quick trainer gets more steps in each.
_ROUND_SECONDS = 0.25
_FEWEST_STEPS, _MOST_STEPS = 32, 1024
# Of a custom reader's samples, which cannot be weighed exactly and should stay near its cache.
_MOST_UNWEIGHED_STEPS = 64
# A collate_fn may make a round's pixels. And headers far ahead would hold up the next pixels.
_ROUND_PIXEL_BYTES = 256 << 20


class Round(NamedTuple):
    batches: Batches
    before: Ledger
    course: Course
    notices: dict[str, str]  # by kind, so that each kind is said once
    slowest_rank: int

    @property
    def is_last(self) -> bool:
        return self.course.plan.ends_epoch or self.course.plan.ends_stage


def make_rounds(
    rules: Rules, ledger: Ledger, holdings: Holdings, assembler: Assembler, lockstep: Lockstep
) -> Iterator[Round]:
    blend = rules.blend
    ledger = holdings.open(ledger, list(enumerate(ledger.laps)))
    tensor_bytes = blend.seq_len * TENSOR_BYTES_PER_POSITION if assembler.shows_samples else 1
    is_weighed = not any(each.source().reader.is_custom for each in blend.datasets)
    limit = _MOST_STEPS if is_weighed else _MOST_UNWEIGHED_STEPS
    for processor in filter(None, blend.processors):
        step_bytes = processor.pixel_bytes(blend.seq_len * rules.batch_size)
        limit = min(limit, _ROUND_PIXEL_BYTES // max(1, step_bytes))
    has_weights = any(each.task and each.task.carried.weighs for each in blend.datasets)
    most, moved, last = 1, np.zeros(2, np.int64), time.monotonic()
    while True:
        ledger, plan = _plan(rules, ledger, holdings, most)
        moved += len(plan.ranks), (holdings.supply.holders[plan.streams] != plan.ranks).sum()
        tables = holdings.take(plan)
        start = time.monotonic()
        batches, mine = assembler.assemble(plan, tables, ledger)
        weights = batches.weigh(mine[:, :, Total.TARGETS].sum(1)) if has_weights else None
        now = time.monotonic()
        holdings.busy += now - start
        counts, weights, slowest, seconds = _add_up(
            mine, weights, holdings.busy, now - last, lockstep
        )
        lockstep.over, last = plan.ends_epoch or plan.ends_stage, now

        # The first batches should not wait for many more.
        timely = max(_FEWEST_STEPS, int(len(batches) * _ROUND_SECONDS / max(seconds, 1e-6)))
        light = ROUND_BYTES // (max(holdings.row_bytes, tensor_bytes) * rules.batch_size)
        most = max(1, min(4 * most, timely, light, limit))

        each = counts[:, :, Total.TARGETS].sum(1) if weights is None else weights
        targets = np.bincount(plan.groups, each, 1).astype(each.dtype)
        if ledger.into_group:
            targets[0] = ledger.group_targets
        course = Course(plan, counts, targets[plan.groups], blend.seq_len)
        batches.set_targets(course.targets, rules.ranks)
        before, ledger = ledger, ledger.after(course, len(batches))
        holdings.keep_only(ledger)
        found = notices(rules, before, ledger, plan, *moved.tolist())
        found = {} if lockstep.rank else found  # They are the same on every rank.
        if batches.has_empty_list:
            found[EMPTY_BATCH] = EMPTY_BATCH_NOTICE
        yield Round(batches, before, course, found, slowest)
        del batches, tables


def _plan(rules: Rules, ledger: Ledger, holdings: Holdings, most: int) -> tuple[Ledger, Plan]:
    """Exchange offers until there is a plan. The ledger notes them."""
    if holdings.row_bytes:
        ledger = holdings.offer(ledger, most)
    while isinstance(plan := plan_steps(rules, ledger, holdings.supply, most), Shortfall):
        if plan.opens:
            ledger = holdings.open(ledger, [plan.opens])
        ledger = holdings.offer(ledger, most, None if plan.opens else plan.rows)
    return ledger, plan


def _add_up(
    mine: Ints, weights: Floats | None, busy: float, seconds: float, lockstep: Lockstep
) -> tuple[Ints, Floats | None, int, float]:
    """All ranks' counts and weights, the rank that was waited for longest, and the round's time."""
    if lockstep.ranks == 1:
        return mine, weights, 0, seconds
    flat = mine.reshape(-1, STEP_TOTALS)
    cells = np.flatnonzero(flat.any(1))
    message = np.column_stack([cells, flat[cells]]).astype(np.int32).tobytes()
    replies = lockstep.exchange((message, weights, busy, seconds))
    data, sums, times, durations = zip(*replies, strict=True)
    table = np.frombuffer(b"".join(data), np.int32).reshape(-1, 1 + STEP_TOTALS)
    columns = [np.bincount(table[:, 0], column, len(flat)) for column in table.T[1:]]
    counts = np.stack(columns, 1).astype(np.int64).reshape(mine.shape)
    return (
        counts,
        None if weights is None else np.sum(sums, 0),
        int(np.argmax(times)),
        max(durations),
    )
