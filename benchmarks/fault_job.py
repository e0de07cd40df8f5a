"""The job that `benchmarks.faults` kills: it logs its tokens, and saves checkpoints."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import chunkdata as cd

SEQ_LEN, BATCH_SIZE, EOS, CHECKPOINT_EVERY = 256, 4, 0, 5


class Job(NamedTuple):
    data: Path
    folder: Path
    attempt: int
    step_seconds: float  # 0 for the last job, which is not killed and only hurries to the end
    batch_size: int = BATCH_SIZE
    accumulation: int = 1
    every: int = CHECKPOINT_EVERY
    most_steps: int | None = None


def train(job: Job) -> None:
    rank, checkpoint = dist.get_rank(), job.folder / "checkpoint.pt"
    loader = cd.load(
        job.data,
        cd.Pretrain(None, SEQ_LEN, eos_token_id=EOS),
        batch_size=job.batch_size,
        accumulation_steps=job.accumulation,
        cache_bytes="2MiB",  # small, so that kills meet many windows at all stages
        timeout=120,
    )
    # For each attempt, how many of its optimizer steps the model in the checkpoint has seen.
    trained: dict[int, int] = {}
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        loader.load_state_dict(saved["loader"])
        trained = saved["trained"]

    def save(steps: int) -> None:
        if rank == 0:
            state = {"loader": loader.state_dict(), "trained": trained | {job.attempt: steps}}
            torch.save(state, job.folder / "checkpoint.partial")
            os.replace(job.folder / "checkpoint.partial", checkpoint)

    (job.folder / f"{job.attempt}-{rank}.pid").write_text(str(os.getpid()))
    steps = 0
    with (job.folder / f"{job.attempt}-{rank}.log").open("wb", buffering=0) as log:
        for batch in loader:
            tokens = batch["input_ids"].masked_fill(batch["segment_ids"] == 0, -1)
            log.write(tokens.numpy().astype(np.int32).tobytes())
            steps += loader.ends_optimizer_step
            if job.step_seconds and loader.ends_optimizer_step:
                time.sleep(job.step_seconds)
                dist.all_reduce(torch.zeros(1))  # where DDP would average gradients
                if steps % job.every == 0:
                    save(steps)
                if steps == job.most_steps:
                    signal.pause()
    save(steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A forked rank has torchrun's own handler.
    dist.init_process_group("gloo")
    train(Job(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
