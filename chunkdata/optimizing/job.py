"""A job from start to finish, on one rank or many: what `optimize` and `tokenize` share."""

import functools
import inspect
import json
import multiprocessing
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from chunkdata.common.digests import best_digest, digest
from chunkdata.common.settings import differences
from chunkdata.errors import ChunkDataError
from chunkdata.optimizing.crew import check_pickles, run_writers
from chunkdata.optimizing.output import (
    CODE,
    Summary,
    claim,
    finish,
    include_kinds,
    remaining_inputs,
)
from chunkdata.optimizing.peers import connect, gather, on_first_rank
from chunkdata.optimizing.storing import CommonKind
from chunkdata.optimizing.writer import Plan
from chunkdata.readers.memory import Indexable
from chunkdata.readers.optimized import MANIFEST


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
    with connect(distributed) as peers:
        jobs = gather(peers, job)
        for rank, other in enumerate(jobs):
            if found := differences(jobs[0], other, ("on rank 0", f"on rank {rank}")):
                raise ChunkDataError(
                    f"The ranks have different jobs: {found}. Give each all inputs, in the same "
                    "order; they divide them by themselves."
                )
        earlier = on_first_rank(peers, lambda: claim(folder, job, overwrite))
        if not all(sees := gather(peers, folder.read(MANIFEST) is not None)):
            raise ChunkDataError(
                f"Rank {sees.index(False)} does not see what rank 0 wrote to the output folder. "
                "Choose a bucket or a network file system, so that all ranks share it."
            )
        remaining = remaining_inputs(folder, earlier, len(inputs))
        mine = np.array_split(remaining, peers.ranks)[peers.rank]
        kind, receipts = CommonKind(), []
        include_kinds(kind, earlier)
        done = (len(inputs) - len(remaining)) // peers.ranks
        bar = tqdm(
            desc=folder.path if peers.ranks == 1 else f"{folder.path}, rank 0 of {peers.ranks}",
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
        everyone = earlier + [receipt for each in gather(peers, receipts) for receipt in each]
        return on_first_rank(peers, lambda: finish(folder, job, everyone))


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
