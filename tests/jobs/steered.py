"""Run under torchrun: ranks steer in step with an all-reduce, and then only one of them does."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import chunkdata as cd
from tests.support.steering import make_sources, mixture, rows_of

PHASES = [
    {"tokens": 16 * 30, "global_batch": 5, "weights": {"a": 1, "b": 1}},
    {"tokens": "1M", "global_batch": 3, "seq_len": 32, "weights": {"a": 1, "b": 1}},
]
SCRIPT = {
    2: lambda loader: loader.set_weights([1, 5]),
    4: lambda loader: loader.exclude([f"a0.jsonl:{line}" for line in range(1, 40)]),
    9: lambda loader: loader.set_weights([5, 1]),
}


def make(folder):
    return mixture(make_sources(folder, a=200, b=80), 2, phases=PHASES)


def main(folder):
    dist.init_process_group("gloo")
    rank, steps = dist.get_rank(), {}
    loader = make(folder / str(rank))()
    try:
        for batch in loader:
            step = loader.optimizer_step - loader.ends_optimizer_step
            steps.setdefault(step, []).extend(rows_of(batch))
            (folder / f"{rank}.json").write_text(json.dumps(steps))
            dist.all_reduce(torch.ones(1))
            if loader.ends_optimizer_step:
                SCRIPT.get(step + 1, id)(loader)
                if step == 11 and rank == 0:
                    loader.set_weights([1, 1])
    except cd.ChunkDataError as error:
        print(f"rank {rank}: {error}", flush=True)
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
