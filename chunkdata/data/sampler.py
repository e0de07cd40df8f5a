"""The sampler: which chunks each rank reads in each epoch."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch.utils.data import Sampler, get_worker_info

from chunkdata.arguments import check_int
from chunkdata.errors import ChunkDataError
from chunkdata.processes import launched_ranks
from chunkdata.randomness import derive
from chunkdata.shared_int import SharedInt
from chunkdata.stream.order import NO_CHUNK, Deal, Order, SeededOrder


class DistributedChunkSampler(Sampler[int]):
    """Deals each chunk to exactly one rank in each epoch. It never pads, so shares may differ.

    Args:
        num_replicas: The number of data-parallel processes. None takes it, and the rank, from
            torch.distributed or from the loader's `group`.
        rank: 0 if not given, but under torchrun it must be given here or to `set_rank`.
    """

    _choice = 0, 0

    def __init__(
        self,
        num_replicas: int | None,
        rank: int | None = None,
        num_chunks: int = 0,
        shuffle: bool = False,
        *,
        seed: int = 0,
    ) -> None:
        self.follows_group = num_replicas is None
        if num_replicas is None:
            rank, num_replicas = launched_ranks()
        self.num_replicas = check_int("num_replicas", num_replicas)
        self.num_chunks = check_int("num_chunks", num_chunks, 0)
        self.shuffle = bool(shuffle)
        self.seed = check_int("seed", seed, -(2**63))
        self._epoch = SharedInt()
        self._rank: int | None = None
        if rank is not None:
            DistributedChunkSampler.set_rank(self, rank)

    @property
    def rank(self) -> int:
        return self._rank or 0

    @rank.setter
    def rank(self, rank: int) -> None:
        self._rank = rank

    @property
    def epoch(self) -> int:
        return self._epoch.get()

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch.set(check_int("epoch", epoch, 0))
        self._choice = self._choice[0] + 1, epoch

    def set_epoch(self, epoch: int) -> None:
        """With `shuffle`, each epoch has an order of its own."""
        self.epoch = epoch

    def set_rank(self, rank: int) -> None:
        """Choose whose share of the chunks this sampler gives."""
        if check_int("rank", rank, 0) >= self.num_replicas:
            raise ValueError(f"rank must be below num_replicas={self.num_replicas}, not {rank}.")
        self.rank = int(rank)

    def __len__(self) -> int:
        return len(range(self.rank, self.num_chunks, self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        refuse_missing_rank(self)
        deal = Deal(_seeded_order(self, self.epoch), self.num_replicas)
        return iter(deal.chunks(self.rank, 0, deal.share(self.rank)))


def _seeded_order(sampler: DistributedChunkSampler, epoch: int) -> SeededOrder:
    key = derive(sampler.seed, epoch, "chunks") if sampler.shuffle else None
    return SeededOrder(sampler.num_chunks, key)


def choose_epoch(sampler: DistributedChunkSampler, epoch: int) -> None:
    """A subclass's `set_epoch` must hear of it, but need not set it."""
    sampler.epoch = epoch
    sampler.set_epoch(epoch)


def follow_epoch(sampler: DistributedChunkSampler, epoch: int) -> None:
    """The same, but it does not count as the user's choice."""
    choice = sampler._choice
    choose_epoch(sampler, epoch)
    sampler._choice = choice


def epoch_choices(sampler: DistributedChunkSampler) -> tuple[int, int]:
    """How often the user has chosen an epoch, and the last one."""
    return sampler._choice


def detached(sampler: DistributedChunkSampler, epoch: int) -> DistributedChunkSampler:
    """A copy with an epoch of its own. A plain copy shares it."""
    twin = copy.copy(sampler)
    twin._epoch = SharedInt(epoch)
    return twin


def refuse_missing_rank(sampler: DistributedChunkSampler) -> None:
    if sampler._rank is None and sampler.num_replicas > 1 and launched_ranks()[1] > 1:
        raise ChunkDataError(
            f"The sampler has num_replicas={sampler.num_replicas} but no rank, so every rank would "
            "read the chunks of rank 0. Pass rank=, call set_rank, or pass num_replicas=None to "
            "follow torch.distributed."
        )


def has_own_order(sampler: DistributedChunkSampler) -> bool:
    return type(sampler).__iter__ is not DistributedChunkSampler.__iter__


def chunk_order(sampler: DistributedChunkSampler, epoch: int, ranks: int, chunks: int) -> Order:
    """The order whose place `i * ranks + rank` holds that rank's chunk number i."""
    if type(sampler) is DistributedChunkSampler:
        return replace(_seeded_order(sampler, epoch), size=chunks)
    twin = detached(sampler, epoch)
    twin.num_replicas, twin.num_chunks = ranks, chunks
    # The sampler's own epoch has been through its set_epoch already, but not in a worker's copy.
    if epoch != sampler.epoch or get_worker_info():
        twin.set_epoch(epoch)
    if not has_own_order(sampler):
        return _seeded_order(twin, twin.epoch)
    shares = []
    for rank in range(ranks):
        twin.set_rank(rank)
        shares.append(list(iter(twin)))
    order = np.full((max(map(len, shares)), ranks), NO_CHUNK, np.int64)
    for rank, share in enumerate(shares):
        order[: len(share), rank] = share
    dealt = np.sort(order[order != NO_CHUNK])
    if list(iter(twin)) != shares[-1]:
        raise ChunkDataError(
            f"{type(sampler).__name__} gives another order each time, so ranks and workers could "
            "not agree. Seed its shuffle with self.seed and self.epoch."
        )
    if not np.array_equal(dealt, np.arange(chunks)):
        raise ChunkDataError(
            f"{type(sampler).__name__} deals {len(dealt)} chunks to {ranks} ranks, "
            f"{len(np.unique(dealt))} of them distinct, and not each of its {chunks} "
            "once, so samples would repeat or be lost. Make __iter__ follow only self.rank, "
            "self.num_replicas and self.epoch."
        )
    return order.reshape(-1)
