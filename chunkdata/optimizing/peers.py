"""The ranks that share a job, with or without a process group of the caller's."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from chunkdata.common.launch import launched_ranks, process_group_started
from chunkdata.errors import ChunkDataError
from chunkdata.loading.transport import Alone, GlooTransport, Transport

T = TypeVar("T")

_JOIN_SECONDS = 600
# A rank may finish long before the others. A dead one is noticed at once, by its socket.
_FINISH_SECONDS = 7 * 24 * 3600
_groups = itertools.count()


@contextmanager
def connect(distributed: bool) -> Iterator[Transport]:
    rank, ranks = launched_ranks()
    if not distributed or ranks == 1:
        yield Alone()
        return
    with ExitStack() as cleanup:
        try:
            if not process_group_started():
                _start_group(rank, ranks)
                cleanup.callback(dist.destroy_process_group)
            GlooTransport(None, _JOIN_SECONDS).close()  # a roll call that does not wait for days
            transport = GlooTransport(None, _FINISH_SECONDS)
        except (RuntimeError, ValueError) as error:
            raise ChunkDataError(
                f"Rank {rank} of {ranks} could not reach the other ranks. All must make this call; "
                f"to write on one alone, pass distributed=False. ({error.__cause__ or error})"
            ) from error
        cleanup.callback(transport.close)
        yield transport


def _start_group(rank: int, ranks: int) -> None:
    timeout = timedelta(seconds=_JOIN_SECONDS)
    untyped: Any = dist
    store, _, _ = next(untyped.rendezvous("env://", rank, ranks, timeout=timeout))
    # torchrun's store outlives a group, whose stale keys would mislead the next one.
    prefix = f"chunkdata/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_groups)}"
    store = untyped.PrefixStore(prefix, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)


def gather(peers: Transport, message: T) -> list[T]:
    try:
        return peers.gather(message)
    except ChunkDataError as error:
        raise ChunkDataError(
            f"Rank {peers.rank} lost contact with another rank, so the output is unfinished. Look "
            "at the other ranks' logs, then run the job again; it continues where it stopped."
        ) from error


def on_first_rank(peers: Transport, action: Callable[[], T]) -> T:
    """Rank 0's result, or its error, on every rank."""
    outcome: tuple[list[T], str] = [], ""
    if peers.rank == 0:
        try:
            outcome = [action()], ""
        except ChunkDataError as error:
            gather(peers, ([], str(error)))
            raise
    results, failure = gather(peers, outcome)[0]
    if failure:
        raise ChunkDataError(failure)
    return results[0]
