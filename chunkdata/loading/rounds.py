"""One epoch's batches, made a round of steps at a time.

    offer rows -> plan steps -> hand rows over -> make batches -> add up counts -> queue
    (exchange)                  (if needed)                       (exchange)

The last exchange comes after all that can fail, so ranks deliver a round together or not at all.
"""

import pickle
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from chunkdata.errors import ChunkDataError
from chunkdata.loading.assembly import STEP_TOTAL, TARGET_TOTAL, Assembler, Delivery
from chunkdata.loading.ledger import Journal
from chunkdata.loading.lockstep import Lockstep
from chunkdata.loading.notices import notices
from chunkdata.loading.planner import Planner
from chunkdata.loading.supply import Moves, Supply
from chunkdata.processes import dumps
from chunkdata.tasks.batch import Batch


class Round(NamedTuple):
    deliveries: list[Delivery]
    journal: Journal
    notices: dict[str, str]  # by kind, so that each kind is said once


def make_rounds(
    supply: Supply, planner: Planner, assembler: Assembler, lockstep: Lockstep
) -> Iterator[Round]:
    ledger, most_steps = supply.ledger, 1
    group = ledger.shape[2]
    while not planner.ended:
        supply.moves = moves = Moves()
        planner.plan_round(most_steps, group, ledger.into_group)
        most_steps = min(4 * most_steps, 1024)  # The first batch should not wait for many more.
        _hand_over(moves, lockstep)
        deliveries, mine = assembler.assemble(
            moves.parts, planner.step_sources, ledger.epoch, ledger.step
        )
        totals = np.array(lockstep.exchange(mine.ravel().tolist()), np.int64).sum(0).reshape(-1, 5)
        totals[:, STEP_TOTAL] = 1

        groups = (ledger.into_group + np.arange(len(totals))) // group
        sums = np.bincount(groups, totals[:, TARGET_TOTAL], 1).astype(np.int64)
        if ledger.into_group:
            sums[0] = ledger.group_targets
        shares = (np.maximum(sums[groups], 1) / lockstep.ranks).astype(np.float32)
        for step, delivery in enumerate(deliveries):
            last = step == len(deliveries) - 1
            delivery.ends_group = last or (ledger.into_group + step + 1) % group == 0
            if isinstance(delivery.batch, Batch):
                delivery.batch["num_items_in_batch"] = torch.from_numpy(shares[step, ...])

        journal = Journal(ledger, moves.events, totals, sums[groups].tolist(), planner.ended)
        lockstep.over = planner.ended
        before, ledger = ledger, journal.ledger(len(totals))
        yield Round(deliveries, journal, notices(before, ledger, supply, planner, deliveries))
        del deliveries


def _hand_over(moves: Moves, lockstep: Lockstep) -> None:
    if not moves.outgoing and not moves.incoming:
        return
    failure = None
    try:
        parcels = {rank: dumps(rows) for rank, rows in moves.outgoing.items()}
    except Exception as error:  # The receivers are waiting, and must get something.
        failure = ChunkDataError(
            f"Samples must pickle, so that ranks can hand them over at the end of an epoch: {error}"
        )
        parcels = dict.fromkeys(moves.outgoing, dumps(None))
    for rank, parcel in lockstep.transport.swap(parcels, sorted(moves.incoming)).items():
        if (received := pickle.loads(parcel)) is None:
            raise ChunkDataError(f"Rank {rank} failed: its samples do not pickle.")
        for part, rows in zip(moves.incoming[rank], received, strict=True):
            part.rows.append(rows)
    if failure:
        raise failure
