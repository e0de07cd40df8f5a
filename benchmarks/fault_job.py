"""The job that `benchmarks.faults` kills: it logs its tokens, and saves checkpoints."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import chunkdata as cd

SEQ_LEN, BATCH_SIZE, EOS, CHECKPOINT_EVERY = 256, 4, 0, 5


def main(data: Path, folder: Path, attempt: int, step_seconds: float) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A forked rank has torchrun's own handler.
    dist.init_process_group("gloo")
    rank, checkpoint = dist.get_rank(), folder / "checkpoint.pt"
    task = cd.Pretrain(None, SEQ_LEN, eos_token_id=EOS)
    # A small cache, so that kills meet many windows at all stages.
    loader = cd.load(data, task, batch_size=BATCH_SIZE, cache_bytes="2MiB", timeout=120)
    # For each attempt, how many of its steps the model in the checkpoint has seen.
    trained: dict[int, int] = {}
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        loader.load_state_dict(saved["loader"])
        trained = saved["trained"]

    def save(steps: int) -> None:
        if rank == 0:
            state = {"loader": loader.state_dict(), "trained": trained | {attempt: steps}}
            torch.save(state, folder / "checkpoint.partial")
            os.replace(folder / "checkpoint.partial", checkpoint)

    (folder / f"{attempt}-{rank}.pid").write_text(str(os.getpid()))
    steps = 0
    with (folder / f"{attempt}-{rank}.log").open("wb", buffering=0) as log:
        for steps, batch in enumerate(loader, 1):
            tokens = batch["input_ids"].masked_fill(batch["segment_ids"] == 0, -1)
            log.write(tokens.numpy().astype(np.int32).tobytes())
            if step_seconds:  # The last job, which is not killed, only hurries to the end.
                time.sleep(step_seconds)
                dist.all_reduce(torch.zeros(1))  # where DDP would average gradients
                if steps % CHECKPOINT_EVERY == 0:
                    save(steps)
    save(steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
