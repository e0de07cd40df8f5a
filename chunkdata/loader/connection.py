"""What a loader keeps from epoch to epoch: its line to the other ranks, and its workers."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import torch.distributed as dist

from chunkdata.errors import ChunkDataError
from chunkdata.loader.ranks import GlooTransport, Lockstep, Transport
from chunkdata.loader.run import Run
from chunkdata.processes import launched_ranks, process_group_started
from chunkdata.stream.pool import start_processes
from chunkdata.workers import WorkerProcess, end_processes


class Connection:
    def __init__(
        self, group: "dist.ProcessGroup | None", distributed: bool, timeout: float
    ) -> None:
        if group is not None and not distributed:
            raise ValueError("distributed=False runs alone, so it takes no group.")
        self.group, self._distributed, self._timeout = group, distributed, timeout
        self.transport: Transport | None = None
        self.processes: list[WorkerProcess] = []
        self.run: Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy makes its own."""
        if self.group is not None:
            raise ChunkDataError(
                "A loader with group= cannot be copied or pickled, since its process group cannot. "
                "Make one in each process, and pass its state_dict() on."
            )
        return Connection, (None, self._distributed, self._timeout)

    def find_ranks(self) -> tuple[int, int]:
        """This rank, and the number of data-parallel ranks."""
        if self.transport is not None:
            return self.transport.rank, self.transport.ranks
        if not self._distributed:
            return 0, 1
        if self.group is not None:
            return dist.get_rank(self.group), dist.get_world_size(self.group)
        return launched_ranks()

    def start(self) -> Lockstep:
        """Begin an iteration. Collective, the first time."""
        self.stop()
        if self.run and self.transport and self.run.thread.is_alive():
            self.run.thread.join()  # It may still be saying farewell.
        ranks = self.find_ranks()[1]
        if self.transport is None and ranks > 1:
            if not process_group_started():
                raise ChunkDataError(
                    f"WORLD_SIZE is {ranks} but no process group has been started, so ranks could "
                    "not keep step. Call torch.distributed.init_process_group before iterating, or "
                    "pass distributed=False to read all data in this process."
                )
            self.transport = GlooTransport(self.group, self._timeout)
        return self.lockstep()

    def lockstep(self) -> Lockstep:
        return Lockstep(self.transport or Transport())

    def workers(self, count: int, start_method: str) -> list[WorkerProcess]:
        if len(self.processes) != count:
            end_processes(self.processes)
            self.processes += start_processes(count, start_method)
        return self.processes

    def sum_over_ranks(self, count: Callable[[int, int], Sequence[int]]) -> list[int]:
        """Add up `count(rank, ranks)`, in which all ranks share once their group has started."""
        rank, ranks = self.find_ranks()
        if ranks == 1 or not process_group_started():
            return list(count(0, 1))
        # A line of its own, since an epoch may be under way on the loader's.
        with closing(GlooTransport(self.group, self._timeout)) as transport:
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
