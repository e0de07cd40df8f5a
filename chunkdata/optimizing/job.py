"""A job from start to finish, on one rank or many: what `optimize` and `tokenize` share."""

import functools
import inspect
import itertools
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from chunkdata.common.digests import best_digest, digest
from chunkdata.common.launch import launched_ranks, process_group_started
from chunkdata.common.settings import differences
from chunkdata.common.terminal import printable
from chunkdata.errors import ChunkDataError
from chunkdata.optimizing.output import (
    CODE,
    Summary,
    claim,
    finish,
    include_kinds,
    remaining_inputs,
)
from chunkdata.optimizing.storing import CommonKind
from chunkdata.optimizing.writers import Plan, check_pickles, run_writers
from chunkdata.readers.memory import Indexable
from chunkdata.readers.optimized import MANIFEST

T = TypeVar("T")

_JOIN_TIME = timedelta(minutes=10)
# A rank may finish long before the others. A dead one is noticed at once, by its socket.
_FINISH_TIME = timedelta(days=7)
_groups = itertools.count()


def run_job(
    plan: Plan,
    inputs: Indexable,
    job: dict[str, Any],
    *,
    workers: int,
    processes: bool,
    overwrite: bool,
    progress: bool,
    distributed: bool,
) -> Summary:
    """`job` holds, as JSON values, all that decides the samples."""
    if multiprocessing.current_process().name.startswith("chunkdata-worker"):
        raise ChunkDataError(
            "A worker process, which imports the script, reached the call that started it. "
            "Put that call under `if __name__ == '__main__':`."
        )
    if processes:
        check_pickles(plan, inputs[0])
    job, folder = json.loads(json.dumps(job)), plan.folder
    with _connect(distributed) as peers:
        jobs = peers.gather(job)
        for rank, other in enumerate(jobs):
            if found := differences(jobs[0], other, ("on rank 0", f"on rank {rank}")):
                raise ChunkDataError(
                    f"The ranks have different jobs: {found}. Give each all inputs, in the same "
                    "order; they divide them by themselves."
                )
        earlier = peers.on_first_rank(lambda: claim(folder, job, overwrite))
        if not all(sees := peers.gather(folder.read(MANIFEST) is not None)):
            raise ChunkDataError(
                f"Rank {sees.index(False)} does not see what rank 0 wrote to the output folder. "
                "Choose a bucket or a network file system, so that all ranks share it."
            )
        remaining = remaining_inputs(folder, earlier, len(inputs))
        mine = np.array_split(remaining, peers.ranks)[peers.rank]
        kind, receipts = CommonKind(), []
        include_kinds(kind, earlier)
        done = (len(inputs) - len(remaining)) // peers.ranks
        name = printable(folder.path)
        bar = tqdm(
            desc=name if peers.ranks == 1 else f"{name}, rank 0 of {peers.ranks}",
            total=done + len(mine),
            initial=done,
            disable=not progress or peers.rank > 0,
            mininterval=0.5,
        )
        with bar, closing(run_writers(plan, inputs, mine, workers, processes)) as turns:
            for used, written in turns:
                include_kinds(kind, written)
                receipts += written
                bar.update(used)
        everyone = earlier + [receipt for each in peers.gather(receipts) for receipt in each]
        return peers.on_first_rank(lambda: finish(folder, job, everyone))


def describe_function(function: Callable[..., Any] | None) -> dict[str, Any]:
    """Its name, its bound arguments and its own source, as far as they can be told."""
    if function is None:
        return {"function": None}
    arguments: list[Any] = []
    while isinstance(function, functools.partial):
        arguments += [function.args, function.keywords]
        function = function.func
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    try:
        code = digest(inspect.getsource(named))
    except (OSError, TypeError):  # built in, or typed at a prompt
        code = None
    return {"function": named.__qualname__, "arguments": best_digest(arguments), CODE: code}


@dataclass
class _Peers:
    rank: int = 0
    ranks: int = 1
    group: Any = None

    def gather(self, message: T) -> list[T]:
        messages = [message] * self.ranks
        try:
            if self.ranks > 1:
                dist.all_gather_object(messages, message, self.group)
        except RuntimeError as error:
            raise ChunkDataError(
                f"Rank {self.rank} lost contact with another rank, so the output is unfinished. "
                "Look at the other ranks' logs, then run the job again; it continues where it "
                "stopped."
            ) from error
        return messages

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
        dist.destroy_process_group(self.group)
        self.group = None  # Its sockets close with the last reference, which a traceback may hold.


@contextmanager
def _connect(distributed: bool) -> Iterator[_Peers]:
    """The ranks that share the job, with or without a process group of the caller's."""
    rank, ranks = launched_ranks()
    if not distributed or ranks == 1:
        yield _Peers()
        return
    with ExitStack() as cleanup:
        try:
            if not process_group_started():
                _start_group(rank, ranks)
                cleanup.callback(dist.destroy_process_group)
            # A roll call first, which does not wait for days.
            dist.destroy_process_group(dist.new_group(backend="gloo", timeout=_JOIN_TIME))
            peers = _Peers(rank, ranks, dist.new_group(backend="gloo", timeout=_FINISH_TIME))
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
