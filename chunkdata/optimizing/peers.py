"""The ranks that share a job."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from chunkdata.errors import ChunkDataError
from chunkdata.loader.ranks import GlooTransport, Transport
from chunkdata.processes import launched_ranks, process_group_started

T = TypeVar("T")

_JOIN_TIME = timedelta(minutes=10)
# A rank may finish long before the others. A dead one is noticed at once, by its socket.
_FINISH_TIME = timedelta(days=7)
_groups = itertools.count()


@dataclass
class Peers:
    rank: int = 0
    ranks: int = 1
    transport: Transport = field(default_factory=Transport)

    def gather(self, message: T) -> list[T]:
        try:
            return self.transport.gather(message)
        except RuntimeError as error:
            raise ChunkDataError(
                f"Rank {self.rank} lost contact with another rank, so the output is unfinished. "
                "Look at the other ranks' logs, then run the job again; it continues where it "
                "stopped."
            ) from error

    def on_first_rank(self, action: Callable[[], T]) -> T:
        """Rank 0's result, or its error, on every rank."""
        try:
            results = [action()] if self.rank == 0 else []
        except ChunkDataError as error:
            self.gather(([], str(error)))
            raise
        results, failure = self.gather((results, ""))[0]
        if failure:
            raise ChunkDataError(failure)
        return results[0]

    def close(self) -> None:
        self.transport.close()


@contextmanager
def connect(distributed: bool) -> Iterator[Peers]:
    """With or without a process group of the caller's."""
    rank, ranks = launched_ranks()
    if not distributed or ranks == 1:
        yield Peers()
        return
    with ExitStack() as cleanup:
        try:
            if not process_group_started():
                _start_group(rank, ranks)
                cleanup.callback(dist.destroy_process_group)
            # A roll call first, which does not wait for days. It stays open, since a rank that
            # is still joining would fail if another left, and that one would then wait for it.
            roll_call = dist.new_group(backend="gloo", timeout=_JOIN_TIME)
            cleanup.callback(dist.destroy_process_group, roll_call)
            peers = Peers(rank, ranks, GlooTransport(None, _FINISH_TIME.total_seconds()))
        except (RuntimeError, ValueError) as error:
            raise ChunkDataError(
                f"Rank {rank} of {ranks} could not reach the other ranks. All must make this call; "
                f"to write on one alone, pass distributed=False. ({error})"
            ) from error
        yield cleanup.enter_context(closing(peers))


def _start_group(rank: int, ranks: int) -> None:
    untyped: Any = dist
    store, _, _ = next(untyped.rendezvous("env://", rank, ranks, timeout=_JOIN_TIME))
    # torchrun's store outlives a group, whose stale keys would mislead the next one.
    prefix = f"chunkdata/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_groups)}"
    store = untyped.PrefixStore(prefix, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_JOIN_TIME)
