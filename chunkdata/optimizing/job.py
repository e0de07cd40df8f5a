"""A job from start to finish, on one rank or many: what `optimize` and `tokenize` share.

Rank 0 claims the folder, every rank writes its share of the inputs that have no receipt yet, and
rank 0 puts all receipts into the manifest.
"""

import json
import multiprocessing
from contextlib import closing
from typing import Any

import numpy as np
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from chunkdata.errors import ChunkDataError, differences
from chunkdata.optimizing.kinds import CommonKind
from chunkdata.optimizing.output import Summary, claim, finish, include_kinds, remaining_inputs
from chunkdata.optimizing.peers import Peers, connect
from chunkdata.optimizing.scheduling import check_pickles, run_writers
from chunkdata.optimizing.writer import Assignment
from chunkdata.readers.folders.manifest import MANIFEST
from chunkdata.readers.memory import Indexable
from chunkdata.reporting import printable

_BAR_NAME = 24  # The bar is cut to the terminal's width, so a longer one would hide the progress.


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
    with connect(distributed) as peers:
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


def _progress_bar(path: str, peers: Peers, done: int, total: int, is_wanted: bool) -> Any:
    name = printable(path)
    name = name if len(name) <= _BAR_NAME else f"...{name[3 - _BAR_NAME :]}"
    return tqdm(
        desc=name if peers.ranks == 1 else f"{name}, rank 0 of {peers.ranks}",
        total=total,
        initial=done,
        disable=not is_wanted or peers.rank > 0,
        mininterval=0.5,
    )
