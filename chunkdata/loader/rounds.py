"""One epoch's batches, made a round of steps at a time by a thread that runs ahead of the trainer.

    offer rows -> plan steps -> hand rows over -> make batches -> add up counts
    (exchange)                  (if needed)                       (exchange)

Every rank plans from the same offers, so all reach the same plan without further talk. The last
exchange comes after all that can fail, so ranks deliver a round together or not at all.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError
from chunkdata.loader.batches import Assembler, Delivery
from chunkdata.loader.holdings import Holdings
from chunkdata.loader.ledger import PASSES, TARGETS, Ledger, Plan
from chunkdata.loader.plan import Rules, Unknown, plan_by_rank
from chunkdata.loader.ranks import GlooTransport, Lockstep, Transport
from chunkdata.loader.sequence import plan_sequence
from chunkdata.loader.stats import notices
from chunkdata.processes import WorkerProcess, launched_ranks, process_group_started
from chunkdata.stream.workers import THREAD_PREFIX, Cancelled, Pool, forget_locals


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
        counts, slowest = _add_up(mine, holdings, lockstep)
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


def _add_up(mine: Ints, holdings: Holdings, lockstep: Lockstep) -> tuple[Ints, int]:
    """All ranks' counts `[step, source, count]`, and the rank that was waited for longest."""
    flat = mine.reshape(-1, PASSES)
    cells = np.flatnonzero(flat.any(1))
    message = np.column_stack([cells, flat[cells]]).astype(np.int32).tobytes()
    replies = lockstep.exchange((message, holdings.busy, holdings.is_late))
    data, times, late = zip(*replies, strict=True)
    holdings.pace(any(late))
    table = np.frombuffer(b"".join(data), np.int32).reshape(-1, 1 + PASSES)
    columns = [np.bincount(table[:, 0], column, len(flat)) for column in table.T[1:]]
    return np.stack(columns, 1).astype(np.int64).reshape(mine.shape), int(np.argmax(times))


# An iteration: the thread that makes rounds ahead of the trainer, and what outlives it.

# How long stopping waits for the user's code, and for other ranks to stop too.
_GRACE_SECONDS = 1
_FAREWELL_SECONDS = 10


class Run:
    """Makes rounds in a thread, at most `depth` of them ahead of the one being handed out."""

    def __init__(
        self,
        rounds: Iterator[Round],
        holdings: Holdings,
        pool: Pool,
        lockstep: Lockstep,
        processes: list[WorkerProcess],
        depth: int,
        timeout: float,
        cuda_device: int | None,
    ) -> None:
        self._holdings, self._pool, self._lockstep = holdings, pool, lockstep
        self._processes, self._timeout = processes, timeout
        self._ready: SimpleQueue[Round | BaseException] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()  # A finalizer may use it, unlike a semaphore.
        for _ in range(depth):
            self._room.put(None)
        self.round: Round | None = None
        self.handed_out = 0  # of that round
        self.is_stopped = False
        self._reason: Exception | None = None
        name, arguments = f"{THREAD_PREFIX}rounds", (rounds, cuda_device)
        self.thread = threading.Thread(None, self._produce, name, arguments, daemon=True)
        self.thread.start()

    def _produce(self, rounds: Iterator[Round], cuda_device: int | None) -> None:
        # Freeing a round takes a millisecond, which is better spent here than in the trainer.
        recent: deque[Round] = deque()
        try:
            if cuda_device is not None:
                # Or pinning memory would create a context on GPU 0 for every rank.
                torch.cuda.set_device(cuda_device)
            while not (recent and recent[-1].ends_epoch):
                self._room.get()
                self._pool.go_on()
                while len(recent) > self._ready.qsize() + 1:  # The trainer is past these.
                    recent.popleft()
                recent.append(next(rounds))
                self._ready.put(recent[-1])
        except BaseException as error:  # the consumer raises it
            self._lockstep.leave(self._reason if isinstance(error, Cancelled) else error)
            forget_locals(error)
            self._ready.put(error)
        finally:
            recent.clear()
            self._holdings.close()
            del rounds

    def upcoming(self) -> Delivery | None:
        """The next delivery, or None at the end of the epoch. Waits for it."""
        while not self.round or self.handed_out == len(self.round.deliveries):
            if self.round and self.round.ends_epoch:
                return None
            self.round, self.handed_out = self._next_round(), 0
        return self.round.deliveries[self.handed_out]

    def _next_round(self) -> Round:
        began = time.monotonic()
        if self.round:
            self._pool.pace(self._ready.empty())
        while True:
            since = max(began, self._pool.last_progress, self._lockstep.last_contact)
            patience = self._timeout + min(0, since - time.monotonic())
            try:
                result = self._ready.get(timeout=min(max(patience, 0), threading.TIMEOUT_MAX))
                break
            except Empty:
                if patience <= 0:
                    self._reason = ChunkDataError(
                        f"No data came for {self._timeout:g} s: a reader, transform, collate_fn or "
                        "worker is stuck. If it is only slow, raise the loader's timeout."
                    )
                    raise ChunkDataError(*self._reason.args) from None
        if isinstance(result, BaseException):
            raise result
        self._room.put(None)
        return result

    def stop(self, keep_processes: bool = False) -> None:
        """End all threads and free all memory. The processes end too, unless kept and idle."""
        if threading.current_thread().name.startswith(THREAD_PREFIX):
            # The garbage collector runs anywhere, also where this would wait for its own locks.
            threading.Thread(target=self.stop, daemon=True).start()
            return
        if self.is_stopped:
            return
        self.is_stopped = True
        self._pool.stop()
        self._room.put(None)
        if not keep_processes:
            end_processes(self._processes)
        deadline = time.monotonic() + _GRACE_SECONDS
        self.thread.join(_GRACE_SECONDS if self._lockstep.ranks == 1 else _FAREWELL_SECONDS)
        self.round, self._ready = None, SimpleQueue()
        if not self._pool.join(deadline):
            end_processes(self._processes)


def end_processes(processes: list[WorkerProcess]) -> None:
    while processes:
        processes.pop().close()


class Connection:
    """What a loader keeps from epoch to epoch: its line to the other ranks, and its workers."""

    def __init__(
        self, group: "dist.ProcessGroup | None", distributed: bool, timeout: float
    ) -> None:
        if group is not None and not distributed:
            raise ValueError("distributed=False runs alone, so it takes no group.")
        self._group, self._distributed, self._timeout = group, distributed, timeout
        self.transport: Transport | None = None
        self.processes: list[WorkerProcess] = []
        self.run: Run | None = None

    def find_ranks(self) -> tuple[int, int]:
        """This rank, and the number of data-parallel ranks."""
        if self.transport is not None:
            return self.transport.rank, self.transport.ranks
        if not self._distributed:
            return 0, 1
        if self._group is not None:
            return dist.get_rank(self._group), dist.get_world_size(self._group)
        return launched_ranks()

    def start(self) -> Lockstep:
        """Begin an iteration. Collective, the first time."""
        self.stop()
        if self.run and self.transport:
            self.run.thread.join()  # It may still be saying farewell.
        ranks = self.find_ranks()[1]
        if self.transport is None and ranks > 1:
            if not process_group_started():
                raise ChunkDataError(
                    f"WORLD_SIZE is {ranks} but no process group has been started, so ranks could "
                    "not keep step. Call torch.distributed.init_process_group before iterating, or "
                    "pass distributed=False to read all data in this process."
                )
            self.transport = GlooTransport(self._group, self._timeout)
        return Lockstep(self.transport or Transport())

    def sum_over_ranks(self, count: Callable[[int, int], Sequence[int]]) -> list[int]:
        """Add up `count(rank, ranks)`, in which all ranks share once their group has started."""
        rank, ranks = self.find_ranks()
        if ranks == 1 or not process_group_started():
            return list(count(0, 1))
        # A line of its own, since an epoch may be under way on the loader's.
        with closing(GlooTransport(self._group, self._timeout)) as transport:
            lockstep = Lockstep(transport)
            try:
                parts = lockstep.exchange(count(rank, ranks))
            except Exception as error:
                lockstep.leave(error)
                raise
        return [sum(column) for column in zip(*parts, strict=True)]

    def stop(self) -> None:
        if self.run:
            self.run.stop()

    def close(self) -> None:
        self.stop()
        end_processes(self.processes)
        if self.transport and not (self.run and self.run.thread.is_alive()):
            self.transport.close()
            self.transport = self.run = None
