"""How ranks talk: over a gloo group of their own, so that the trainer's collectives never wait."""

import contextlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from chunkdata.common.launch import process_group_started
from chunkdata.errors import ChunkDataError

_FRAME_BYTES = 1024


class Transport(ABC):
    rank: int
    ranks: int

    @abstractmethod
    def gather(self, message: Any) -> list[Any]:
        """Every rank's message, in rank order."""

    @abstractmethod
    def swap(self, outgoing: Mapping[int, bytes], senders: Collection[int]) -> dict[int, bytes]:
        """Send to some ranks and receive from others. Ranks with neither need not call it."""

    def close(self) -> None:  # noqa: B027 - most transports hold nothing
        pass


class Alone(Transport):
    rank, ranks = 0, 1

    def gather(self, message: Any) -> list[Any]:
        return [message]

    def swap(self, outgoing: Mapping[int, bytes], senders: Collection[int]) -> dict[int, bytes]:
        return {}


class GlooTransport(Transport):
    """Creating one is collective over all processes, also those outside `group`."""

    def __init__(self, group: "dist.ProcessGroup | None", timeout: float) -> None:
        self._timeout = timeout
        limit = timedelta(seconds=timeout)
        self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.rank, self.ranks = self._members.index(dist.get_rank()), len(self._members)
        self._parent = dist.group.WORLD
        with self._watching():
            self._group: Any = dist.new_group(backend="gloo", timeout=limit)
            if self.ranks < dist.get_world_size():
                # new_group(my_ranks) on each rank can silently join the wrong peers.
                everyone, lists = self._group, [[0]] * dist.get_world_size()
                dist.all_gather_object(lists, sorted(self._members), everyone)
                groups = [list(ranks) for ranks in sorted(set(map(tuple, lists)))]
                divide: Any = dist.new_subgroups_by_enumeration
                self._group, _ = divide(groups, limit, backend="gloo")
                dist.destroy_process_group(everyone)
        self._sorted_places = [sorted(self._members).index(member) for member in self._members]

    def gather(self, message: Any) -> list[Any]:
        """One collective if all messages fit in a frame; `all_gather_object` always takes two."""
        data = pickle.dumps(message)
        frames = self._gather_bytes(len(data).to_bytes(8, "little") + data, _FRAME_BYTES)
        longest = max(int.from_bytes(frame[:8], "little") for frame in frames)
        if 8 + longest > _FRAME_BYTES:
            return list(map(pickle.loads, self._gather_bytes(data, longest)))
        return [pickle.loads(frame[8:]) for frame in frames]

    def _gather_bytes(self, data: bytes, size: int) -> list[bytes]:
        """Each rank's data, cut or padded to `size`. Unpickling stops before the padding."""
        mine = torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
        frames = np.empty((self.ranks, size), np.uint8)
        with self._watching():
            dist.all_gather(list(map(torch.from_numpy, frames)), mine, self._group)
        return [frames[place].tobytes() for place in self._sorted_places]

    def swap(self, outgoing: Mapping[int, bytes], senders: Collection[int]) -> dict[int, bytes]:
        with self._watching():
            sends = [
                dist.isend(tensor, self._members[rank], self._group)
                for rank, data in outgoing.items()
                for tensor in (
                    torch.tensor([len(data)]),
                    torch.frombuffer(bytearray(data), dtype=torch.uint8),
                )
            ]
            received = {}
            for rank in senders:
                size = torch.zeros(1, dtype=torch.int64)
                dist.recv(size, self._members[rank], self._group)
                buffer = torch.empty(int(size), dtype=torch.uint8)
                dist.recv(buffer, self._members[rank], self._group)
                received[rank] = buffer.numpy().tobytes()
            for send in filter(None, sends):
                send.wait()
        return received

    def close(self) -> None:
        if process_group_started() and dist.group.WORLD is self._parent:
            dist.destroy_process_group(self._group)
        self._group = self._parent = None

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise ChunkDataError(
                f"Rank {self.rank} lost contact with another rank's loader, which died or did not "
                f"answer within {self._timeout:g} s. Look at the other ranks' logs. Every rank "
                "must iterate the loader; to run on one rank alone, pass distributed=False. "
                f"({error})"
            ) from error
