"""Runs steering.py unchanged. It notes the rows that each rank trains, and may kill rank 1."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

import chunkdata as cd
from tests.examples.job import run_example


def run(folder, name, killed_at=None):
    start, update, loaders = cd.LossBySource.__init__, cd.LossBySource.update, {}

    def note_loader(losses, loader):
        loaders[losses] = loader
        start(losses, loader)

    def note(losses, batch, token_losses):
        if token_losses.requires_grad:
            loader, rank = loaders[losses], dist.get_rank()
            step = loader.optimizer_step - loader.ends_optimizer_step
            if (step, rank) == (killed_at, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            rows = batch["input_ids"][batch["source_ids"] >= 0].tolist()
            with (folder / f"{name}-{rank}.log").open("a") as log:
                print(json.dumps([step, rows]), file=log)
        update(losses, batch, token_losses)

    with patch.multiple(cd.LossBySource, __init__=note_loader, update=note):
        run_example("steering.py", folder)


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
