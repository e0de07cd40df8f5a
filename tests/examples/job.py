"""Runs unchanged examples one after another under one torchrun, to pay for the imports once.

It notes the tokens that each rank gives its model, and kills rank 1 during the first attempt.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

import chunkdata as cd
from tests.support.data import real_tokens
from tests.support.torchrun import ROOT

KILLED_AT_BATCH = 11
HEADING = "=== "  # with its name, before the output of each example after the first


def run_example(name, *arguments):
    script = str(ROOT / "examples" / name)
    with (
        patch.object(sys, "argv", [script, *map(str, arguments)]),
        patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]),
    ):
        runpy.run_path(script, run_name="__main__")


def noting_tokens(folder):
    attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
    for_model, batches = cd.Batch.for_model, []

    def note(batch, model):
        batches.append(real_tokens(batch))
        with (folder / f"attempt-{attempt}-rank-{rank}.jsonl").open("a") as log:
            print(json.dumps(batches[-1]), file=log)
        if (attempt, rank, len(batches)) == ("0", "1", KILLED_AT_BATCH):
            os.kill(os.getpid(), signal.SIGKILL)
        return for_model(batch, model)

    return patch.object(cd.Batch, "for_model", note)


def sharing_one_group():
    """The first example starts the process group, and it stays for the others."""
    start, destroy = dist.init_process_group, dist.destroy_process_group
    return patch.multiple(
        dist,
        init_process_group=lambda *args, **kwargs: dist.is_initialized() or start(*args, **kwargs),
        destroy_process_group=lambda group=None: group and destroy(group),
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    first, *others = json.loads(sys.argv[2])
    with sharing_one_group():
        with noting_tokens(folder):
            run_example(*first)
        for command in others:
            dist.barrier()  # Rank 0 may still be writing what the next one reads.
            if dist.get_rank() == 0:
                print(f"{HEADING}{command[0]}", flush=True)
            run_example(*command)
    dist.destroy_process_group()
