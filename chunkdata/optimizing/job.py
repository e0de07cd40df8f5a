"""A job from start to finish, on one rank or many: what `optimize` and `tokenize` share.

Rank 0 claims the folder, every rank writes its share of the inputs that have no receipt yet, and
rank 0 puts all receipts into the manifest.
"""

import itertools
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from chunkdata.errors import ChunkDataError, differences
from chunkdata.loader.ranks import GlooTransport, Transport
from chunkdata.optimizing.output import Summary, claim, finish, include_kinds, remaining_inputs
from chunkdata.optimizing.scheduling import check_pickles, run_writers
from chunkdata.optimizing.storing import CommonKind
from chunkdata.optimizing.writer import Assignment
from chunkdata.processes import launched_ranks, process_group_started
from chunkdata.readers.folders.manifest import MANIFEST
from chunkdata.readers.memory import Indexable
from chunkdata.reporting import printable

T = TypeVar("T")

_JOIN_TIME = timedelta(minutes=10)
# A rank may finish long before the others. A dead one is noticed at once, by its socket.
_FINISH_TIME = timedelta(days=7)
_groups = itertools.count()
_BAR_NAME = 24  # The bar is cut to the terminal's width, so a longer one would hide the progress.


@dataclass
class _Peers:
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
def _connect(distributed: bool) -> Iterator[_Peers]:
    """With or without a process group of the caller's."""
    rank, ranks = launched_ranks()
    if not distributed or ranks == 1:
        yield _Peers()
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
            peers = _Peers(rank, ranks, GlooTransport(None, _FINISH_TIME.total_seconds()))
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


def run_job(
    assignment: Assignment,
    inputs: Indexable,
    job: dict[str, Any],
    *,
    workers: int,
    processes: bool,
    overwrite: bool,
    accept_changed_code: bool,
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
        check_pickles(assignment, inputs[0])
    job, folder = json.loads(json.dumps(job)), assignment.folder
    with _connect(distributed) as peers:
        jobs = peers.gather(job)
        for rank, other in enumerate(jobs):
            if found := differences(jobs[0], other, ("on rank 0", f"on rank {rank}")):
                raise ChunkDataError(
                    f"The ranks have different jobs: {found}. Give each all inputs, in the same "
                    "order; they divide them by themselves."
                )
        earlier = peers.on_first_rank(lambda: claim(folder, job, overwrite, accept_changed_code))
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
        bar = _progress_bar(folder.path, peers, done, done + len(mine), progress)
        with bar, closing(run_writers(assignment, inputs, mine, workers, processes)) as turns:
            for used, written in turns:
                include_kinds(kind, written)
                receipts += written
                bar.update(used)
        everyone = earlier + [receipt for each in peers.gather(receipts) for receipt in each]
        return peers.on_first_rank(lambda: finish(folder, job, everyone))


def _progress_bar(path: str, peers: _Peers, done: int, total: int, is_wanted: bool) -> Any:
    name = printable(path)
    name = name if len(name) <= _BAR_NAME else f"...{name[3 - _BAR_NAME :]}"
    return tqdm(
        desc=name if peers.ranks == 1 else f"{name}, rank 0 of {peers.ranks}",
        total=total,
        initial=done,
        disable=not is_wanted or peers.rank > 0,
        mininterval=0.5,
    )
