"""One epoch's batches, made a round of steps at a time in a background thread.

    offer rows -> plan steps -> hand rows over -> make batches -> add up counts -> queue
    (exchange)                  (if needed)                       (exchange)

The last exchange comes after all that can fail, so ranks deliver a round together or not at all.
"""

import pickle
import threading
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch

from chunkdata.errors import ChunkDataError
from chunkdata.loading.assembly import STEP_TOTAL, TARGET_TOTAL, Assembler, Delivery
from chunkdata.loading.ledger import Journal
from chunkdata.loading.lockstep import Lockstep
from chunkdata.loading.notices import notices
from chunkdata.loading.planner import Planner
from chunkdata.loading.processes import dumps
from chunkdata.loading.supply import Moves, Supply
from chunkdata.loading.threads import Cancelled, Patience
from chunkdata.loading.workers import Workers
from chunkdata.tasks.batch import Batch

# How long closing waits for a reader, or for other ranks to close too.
_GRACE_SECONDS = 10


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


class Producer:
    """Runs the rounds in a thread, at most `depth` of them ahead of the one being handed out."""

    def __init__(
        self,
        rounds: Iterator[Round],
        depth: int,
        lockstep: Lockstep,
        patience: Patience,
        workers: Workers,
        cuda_device: int | None,
    ) -> None:
        self._lockstep, self._patience, self._workers = lockstep, patience, workers
        self._ready: SimpleQueue[Round | BaseException] = SimpleQueue()
        self._room = threading.Semaphore(depth)
        self.closed = False
        self.thread = threading.Thread(
            None, self._produce, "chunkdata-rounds", (rounds, depth, cuda_device), daemon=True
        )
        self.thread.start()

    def _produce(self, rounds: Iterator[Round], depth: int, cuda_device: int | None) -> None:
        # Freeing a round takes a millisecond, which is better spent here than in the trainer.
        recent: deque[Round] = deque(maxlen=depth + 1)
        try:
            if cuda_device is not None:
                # Or pinning memory would create a context on GPU 0 for every rank.
                torch.cuda.set_device(cuda_device)
            while not self._lockstep.over:
                self._room.acquire()
                self._patience.check()
                recent.append(next(rounds))
                self._ready.put(recent[-1])
        except BaseException as error:  # the consumer raises it
            self._lockstep.leave(None if isinstance(error, Cancelled) else error)
            self._ready.put(error)

    def next_round(self) -> Round:
        result = self._ready.get()
        if isinstance(result, BaseException):
            raise result
        self._room.release()
        return result

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._patience.cancel()
        self._room.release()
        if self.thread is not threading.current_thread():
            self.thread.join(_GRACE_SECONDS)
        self._workers.close(_GRACE_SECONDS)
        self._ready = SimpleQueue()
