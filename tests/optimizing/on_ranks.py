"""Run by torchrun on 2 ranks. Each writes what it saw to RANK.json."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import chunkdata as cd
from tests.optimizing.functions import Flaky, int_then_float, same, write


def error_of(*arguments):
    try:
        write(*arguments)
    except cd.ChunkDataError as error:
        return str(error)
    return ""


def main(root, rank):
    fn = Flaky()
    report = {
        "samples": write(fn, range(40), root / "continued").samples,
        "called": fn.called,
        "again": error_of(Flaky(), range(40), root / "continued"),
        "different": error_of(same, range(5 + rank), root / "different"),
        "types": error_of(int_then_float, range(8), root / "types"),
        "unshared": error_of(same, range(8), root / f"unshared{rank}"),
        "failing": error_of(Flaky({6}), range(8), root / "failing"),
    }
    dist.init_process_group("gloo")
    write(same, [0], root / "in_group")
    if rank == 1:
        write(same, [0], root / "alone", distributed=False)
    dist.barrier()
    dist.destroy_process_group()
    (root / f"{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
