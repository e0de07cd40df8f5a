"""A loader's tie to the process group: which rank it is, and its line to the others."""

from collections.abc import Callable, Sequence
from contextlib import closing

import torch.distributed as dist

from chunkdata.common.launch import launched_ranks, process_group_started
from chunkdata.errors import ChunkDataError
from chunkdata.loading.lockstep import Lockstep
from chunkdata.loading.producer import Producer
from chunkdata.loading.threads import Patience
from chunkdata.loading.transport import Alone, GlooTransport, Transport
from chunkdata.sampler import DistributedChunkSampler


class Connection:
    def __init__(
        self,
        samplers: Sequence[DistributedChunkSampler],
        group: "dist.ProcessGroup | None",
        distributed: bool,
        timeout: float,
    ) -> None:
        if group is not None and not distributed:
            raise ValueError("distributed=False runs alone, so it takes no group.")
        self._samplers, self._group = samplers, group
        self._distributed, self._timeout = distributed, timeout
        self.transport: Transport | None = None
        self.producer: Producer | None = None

    def find_ranks(self) -> tuple[int, int]:
        """This rank, and the number of data-parallel ranks."""
        if self.transport is not None:
            return self.transport.rank, self.transport.ranks
        if not self._distributed:
            return 0, 1
        if self._group is not None:
            return dist.get_rank(self._group), dist.get_world_size(self._group)
        return launched_ranks()

    def start(self) -> tuple[Lockstep, Patience]:
        """Begin an iteration. Collective, the first time."""
        self.stop()
        if self.producer:
            # It may still be saying farewell over the same transport.
            self.producer.thread.join()
        rank, ranks = self.find_ranks()
        if self.transport is None and ranks > 1:
            if not process_group_started():
                raise ChunkDataError(
                    f"WORLD_SIZE is {ranks} but no process group has been started, so ranks could "
                    "not keep step. Call torch.distributed.init_process_group before iterating, or "
                    "pass distributed=False to read all data in this process."
                )
            self.transport = GlooTransport(self._group, self._timeout)
        for sampler in self._samplers:
            if sampler.follows_group:
                sampler.rank, sampler.num_replicas = rank, ranks
        patience = Patience(self._timeout)
        return Lockstep(self.transport or Alone(), patience), patience

    def sum_over_ranks(self, count: Callable[[Sequence[int]], list[int]]) -> list[int]:
        """Add up `count(ranks)`, each rank doing its own part if the process group has started."""
        rank, ranks = self.find_ranks()
        if ranks == 1 or not process_group_started():
            return count(range(ranks))
        # A line of its own, since an epoch may be under way on the loader's.
        with closing(GlooTransport(self._group, self._timeout)) as transport:
            lockstep = Lockstep(transport, Patience(self._timeout))
            try:
                parts = lockstep.exchange(count([rank]))
            except Exception as error:
                lockstep.leave(error)
                raise
        return [sum(column) for column in zip(*parts, strict=True)]

    def check_samplers(self) -> None:
        rank, ranks = self.find_ranks()
        for sampler in self._samplers:
            if (sampler.rank, sampler.num_replicas) != (rank, ranks):
                raise ChunkDataError(
                    f"The sampler has rank={sampler.rank} and num_replicas={sampler.num_replicas}, "
                    f"but the loader is rank {rank} of {ranks}: samples would repeat or be lost. "
                    "Give the sampler the same numbers and start the process group; pass group= if "
                    "not all processes are data-parallel, or distributed=False to run alone."
                )

    def stop(self) -> None:
        if self.producer:
            self.producer.close()

    def close(self) -> None:
        self.stop()
        if self.transport and not (self.producer and self.producer.thread.is_alive()):
            self.transport.close()
            self.transport = self.producer = None
