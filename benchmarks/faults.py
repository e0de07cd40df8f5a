"""Killing a rank of a real torchrun job again and again, and restarting on other rank counts."""

import os
import random
import signal
import socket
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import zstandard

from benchmarks import fault_job
from benchmarks.cache import cached
from benchmarks.checks import expect
from benchmarks.corpus import write_jsonl
from benchmarks.options import Options, run_alone
from benchmarks.processes import together
from benchmarks.report import Findings, table

KILLS, TOKENS, DOCUMENTS = 20, 8_000_000, 12_000
STEP_SECONDS = 0.002
STEP_TOKENS = fault_job.BATCH_SIZE * fault_job.SEQ_LEN


class Kill(NamedTuple):
    """So many seconds after a rank has logged so many steps, whatever the machine's speed."""

    rank: int
    steps: int
    seconds: float


def _write(tokens: int, folder: Path) -> None:
    """Documents that together hold each id from 1 to `tokens` once, in uneven files."""
    cuts = np.sort(np.random.default_rng(0).choice(tokens - 1, DOCUMENTS - 1, replace=False)) + 1
    rows = [{"input_ids": ids.tolist()} for ids in np.split(np.arange(1, tokens + 1), cuts)]
    for name, part in {"a": rows[:7000], "b": rows[7000:7010], "c": rows[7010:]}.items():
        write_jsonl(folder / f"{name}.jsonl", part)
    (folder / "c.jsonl.zst").write_bytes(zstandard.compress((folder / "c.jsonl").read_bytes()))
    (folder / "c.jsonl").unlink()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def torchrun(data: Path, folder: Path, number: int, ranks: int, doomed: bool) -> None:
    """Calls torchrun's own entry point and lets it fork, so that nobody imports torch again."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with (folder / "output.txt").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    arguments = [
        *("--start-method=fork", "--run-path", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={_free_port()}"),
        *(fault_job.__file__, data, folder, number, STEP_SECONDS if doomed else 0),
    ]
    try:
        run.main(list(map(str, arguments)))
    except ChildFailedError:
        if not (folder / f"{number}.killed").exists():
            raise
    else:
        expect("The job ran to its end", True, not doomed)


def strike(folder: Path, number: int, kill: Kill) -> None:
    log = folder / f"{number}-{kill.rank}.log"
    while not (log.exists() and log.stat().st_size >= 4 * STEP_TOKENS * kill.steps):
        time.sleep(0.005)
    time.sleep(kill.seconds)
    (folder / f"{number}.killed").touch()
    os.kill(int(log.with_suffix(".pid").read_text()), signal.SIGKILL)


def trained_tokens(folder: Path, highest: int) -> tuple[np.ndarray, int]:
    """How often the final model has seen each id, and the number of attempts that it stems from."""
    trained = torch.load(folder / "checkpoint.pt")["trained"]
    logs = [
        np.fromfile(log, np.int32, steps * STEP_TOKENS)
        for number, steps in trained.items()
        for log in folder.glob(f"{number}-*.log")
    ]
    tokens = np.concatenate(logs)
    return np.bincount(tokens[tokens >= 0], minlength=highest + 1), len(trained)


def measure(options: Options) -> Findings:
    tokens, kills = (TOKENS // 8, 2) if options.quick else (TOKENS, KILLS)
    data = cached(f"unique-tokens-{tokens}", partial(_write, tokens))
    chance = random.Random(0)
    sizes = [chance.randint(1, 4) for _ in range(kills + 1)]
    with tempfile.TemporaryDirectory() as scratch:
        for number, ranks in enumerate(sizes):
            print(f"  job {number + 1}/{len(sizes)}, {ranks} ranks", file=sys.stderr, flush=True)
            steps = max(0, chance.randint(-20, 120))  # some die while they start or resume
            kill = Kill(chance.randrange(ranks), steps, chance.uniform(0, 0.02))
            job = partial(torchrun, data, Path(scratch), number, ranks, number < kills)
            together(
                [job, partial(strike, Path(scratch), number, kill)] if number < kills else [job]
            )
        counts, advanced = trained_tokens(Path(scratch), tokens)
    wanted = np.ones(len(counts), np.int64)
    wanted[fault_job.EOS] = DOCUMENTS
    repeated, lost = (int(np.maximum(sign * (counts - wanted), 0).sum()) for sign in (1, -1))
    expect("Tokens repeated and lost", (repeated, lost), (0, 0))
    expect("Some killed job had saved a checkpoint", advanced > 1, True)
    note = (
        f"One epoch under torchrun with a checkpoint every {fault_job.CHECKPOINT_EVERY} steps, on "
        "plain and compressed files in which no id repeats. A random rank gets SIGKILL at a random "
        "moment, and the next job starts from the last checkpoint. "
        f"Ranks: {', '.join(map(str, sizes))}."
    )
    found = {
        "Kills": kills,
        "Killed jobs that had saved": advanced - 1,
        "Tokens": int(counts.sum()),
        "Repeated": repeated,
        "Lost": lost,
    }
    markdown = table(list(found), [[f"{value:,}" for value in found.values()]])
    return Findings(f"{note}\n\n{markdown}", runs=found)


if __name__ == "__main__":
    run_alone(measure, __doc__)
