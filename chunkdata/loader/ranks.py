"""How ranks talk. This file performs every collective.

They go over a gloo group of the loader's own, so that the trainer's collectives never wait. All
exchanges are the same all-gather, so any of them can carry an error or a farewell in place of its
message. That is how one rank's failure reaches the others, and how `break` leaves none unmatched.
A rank with nothing to do says so now and then, and thereby hears of one that has been steered.
"""

import contextlib
import math
import pickle
import time
import weakref
from collections.abc import Collection, Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from chunkdata.errors import ChunkDataError, describe_failure, differences
from chunkdata.hashing import digest
from chunkdata.processes import process_group_started
from chunkdata.workers import dumps

_FRAME_BYTES = 2048
_RELEASE_SECONDS = 5
# In place of a problem: this rank waits for its trainer; or it has left off making rounds.
_IDLE, _HALTING = 1, 2
_SAME_SETTINGS = (
    "Give all ranks the same files, seed and settings, and load the same state on all of them."
)


class Interrupted(Exception):
    """Another rank has been steered, and makes no more of these rounds."""


class Disagreement(ChunkDataError):
    """Not all ranks were steered at the same step."""


class Transport:
    """That of a rank that is alone."""

    rank, ranks, timeout = 0, 1, math.inf

    def gather(self, message: Any) -> list[Any]:
        """Every rank's message, in rank order."""
        return [message]

    def swap(self, outgoing: Mapping[int, bytes], senders: Collection[int]) -> dict[int, bytes]:
        """Send to some ranks and receive from others. Ranks with neither need not call it."""
        return {}

    def close(self) -> None:
        pass


class GlooTransport(Transport):
    """Creating one is collective over all processes, also those outside `group`."""

    def __init__(self, group: "dist.ProcessGroup | None", timeout: float) -> None:
        self.timeout = timeout
        limit = timedelta(seconds=timeout)
        self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.rank, self.ranks = self._members.index(dist.get_rank()), len(self._members)
        self._parent = dist.group.WORLD
        self._latest: Any = None  # gather, as its work and its buffer
        self._earlier = weakref.WeakValueDictionary[int, Any]()  # buffers that gloo has not freed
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
        frames = np.empty((self.ranks + 1, size), np.uint8)
        frames[-1] = np.frombuffer(data[:size].ljust(size, b"\0"), np.uint8)
        *everyone, mine = map(torch.from_numpy, frames)
        with self._watching():
            work: Any = dist.all_gather(everyone, mine, self._group, async_op=True)
            earlier, self._latest = self._latest, (work, frames)
            work.wait()
        if earlier:
            self._earlier[id(earlier[1])] = earlier[1]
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
        # A thread of gloo's needs the GIL to free a gather's tensors, and torch 2.6 holds it while
        # it joins those threads. So the latest outlive the group, and the others must go first.
        deadline = time.monotonic() + _RELEASE_SECONDS
        while self._earlier and time.monotonic() < deadline:
            time.sleep(0.001)
        if process_group_started() and dist.group.WORLD is self._parent:
            dist.destroy_process_group(self._group)
        self._group = self._parent = self._latest = None

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise ChunkDataError(
                f"Rank {self.rank} lost contact with another rank's loader, which died or did not "
                f"answer within {self.timeout:g} s. Look at the other ranks' logs. Every rank "
                "must iterate the loader; to run on one rank alone, pass distributed=False. "
                f"({error})"
            ) from error


class Lockstep:
    """One iteration's exchanges."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self.rank, self.ranks = transport, transport.rank, transport.ranks
        # True once no rank will exchange again, so that nobody waits for a last word.
        self.over = False
        # Infinite while it waits for other ranks, which has a timeout of its own.
        self.last_contact = 0.0

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self.over, self.last_contact = True, math.inf
        yield
        self.over, self.last_contact = False, time.monotonic()

    def _gather(self, sign: int | None, message: Any) -> tuple[list[Any], list[Any]]:
        """Each rank's sign, and its message."""
        with self._waiting():
            signs, replies = zip(*self._transport.gather((sign, message)), strict=True)
            for rank, problem in enumerate(signs):
                if isinstance(problem, str):
                    raise ChunkDataError(f"Rank {rank} {problem}")
        if sign != _HALTING and _HALTING in signs:
            raise Interrupted
        return list(signs), list(replies)

    def exchange(self, message: Any) -> list[Any]:
        deadline = time.monotonic() + self._transport.timeout
        while _IDLE in (answer := self._gather(None, message))[0]:
            if time.monotonic() > deadline:
                raise ChunkDataError(
                    f"Rank {answer[0].index(_IDLE)} has taken no batch for "
                    f"{self._transport.timeout:g} s. Every rank must iterate the loader. If it is "
                    "only slow, raise the loader's timeout."
                )
        return answer[1]

    def say_idle(self) -> None:
        self._gather(_IDLE, None)

    def has_halted(self, is_steered: bool, step: int) -> bool:
        """Whether all ranks have been steered. Raises if one has gone past the others' `step`."""
        signs, replies = self._gather(_HALTING, (is_steered, step))
        if set(signs) != {_HALTING}:
            return False
        steered = {rank: own for rank, (has, own) in enumerate(replies) if has}
        for rank, (_, own) in enumerate(replies):
            if own > min(steered.values(), default=own):
                self.over = True
                raise Disagreement(
                    f"Rank {min(steered, key=steered.__getitem__)} has called set_weights or "
                    f"exclude, and rank {rank} went on without that call. Make it on all ranks, at "
                    "the same step."
                )
        self.over = len(steered) == self.ranks
        return self.over

    def hand_over(self, outgoing: Mapping[int, Any], senders: Collection[int]) -> list[Any]:
        """Send each rank its rows, and return those that the `senders` have for this one."""
        failure = None
        try:
            parcels = {rank: dumps(rows) for rank, rows in outgoing.items()}
        except Exception as error:  # The receivers are waiting, and must get something.
            failure = ChunkDataError(
                f"Samples must pickle, so that ranks can hand them over to each other: {error}"
            )
            parcels = dict.fromkeys(outgoing, dumps(None))
        with self._waiting():
            arrived = self._transport.swap(parcels, senders) if parcels or senders else {}
        received = {rank: pickle.loads(parcel) for rank, parcel in arrived.items()}
        for rank in (rank for rank, rows in received.items() if rows is None):
            failure = failure or ChunkDataError(f"Rank {rank} failed: its samples do not pickle.")
        if failure:
            raise failure
        return list(received.values())

    def agree(self, settings: dict[str, Any], remedy: str = _SAME_SETTINGS) -> None:
        """Raise on every rank unless all have the same settings."""
        if len(set(self.exchange(digest(settings)))) == 1:
            return
        first, *others = self.exchange(settings)
        rank, other = next((n, other) for n, other in enumerate(others, 1) if other != first)
        self.over = True
        raise ChunkDataError(
            "The ranks' loaders differ, so samples would repeat or be lost: "
            f"{differences(first, other, ('on rank 0', f'on rank {rank}'))}. {remedy}"
        )

    def leave(self, error: BaseException | None) -> None:
        """Answer the others' next exchange with the reason why this rank stops."""
        if self.over:
            return
        self.over = True
        problem = "left its loop early. All ranks must take the same steps, or break together."
        if error is not None:
            problem = f"failed: {describe_failure(error)}"
        with contextlib.suppress(ChunkDataError):  # If they are gone, there is nobody to tell.
            self._transport.gather((problem, None))
