"""Killing a rank again and again, and restarting on other rank counts.

Under the real torchrun, no token may repeat or be lost. In forked processes, with ten times the
kills, every optimizer step must also be that of a run that was never stopped.
"""

import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import zstandard

from benchmarks import fault_job
from benchmarks.cache import cached
from benchmarks.checks import expect
from benchmarks.corpus import write_jsonl
from benchmarks.fault_job import Job
from benchmarks.options import Options, run_alone
from benchmarks.processes import fresh, together
from benchmarks.report import Findings, table

KILLS, TOKENS, DOCUMENTS = 20, 8_000_000, 12_000
STEP_SECONDS = 0.002
STEP_TOKENS = fault_job.BATCH_SIZE * fault_job.SEQ_LEN

FORKED_KILLS, GLOBAL_BATCH = 200, 12
# Ranks, batch size and accumulation steps.
LAYOUTS = (1, 12, 1), (1, 2, 6), (2, 3, 2), (2, 6, 1), (3, 4, 1), (3, 2, 2), (4, 1, 3), (4, 3, 1)
# A job that has come so far waits for its kill, so that the epoch outlasts all of them.
MOST_STEPS = 12


class Kill(NamedTuple):
    """So many seconds after a rank has logged so many steps, whatever the machine's speed."""

    rank: int
    steps: int
    seconds: float
    step_tokens: int = STEP_TOKENS  # of that rank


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
    log, deadline = folder / f"{number}-{kill.rank}.log", time.monotonic() + 300
    while not (log.exists() and log.stat().st_size >= 4 * kill.step_tokens * kill.steps):
        expect("The job came as far as its kill", time.monotonic() < deadline, True)
        time.sleep(0.002)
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


def _forked_rank(job: Job, rank: int, ranks: int) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    with (job.folder / f"{job.attempt}-{rank}.txt").open("w") as output:
        os.dup2(output.fileno(), 2)
    store = (job.folder / f"{job.attempt}.store").as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    fault_job.train(job)


def forked_job(job: Job, ranks: int, kill: Kill | None) -> None:
    """Ranks forked from this process, which starts them in a fraction of torchrun's time."""
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_forked_rank, args=(job, n, ranks)) for n in range(ranks)]
    try:
        for process in processes:
            process.start()
        if kill:
            strike(job.folder, job.attempt, kill)
            time.sleep(kill.seconds)  # The others live on for a moment, as under a launcher.
        for rank in [kill.rank] if kill else range(ranks):
            processes[rank].join()
            output = (job.folder / f"{job.attempt}-{rank}.txt").read_text()[-200:]
            wanted = -signal.SIGKILL if kill else 0
            expect(f"The exit code after {output!r}", processes[rank].exitcode, wanted)
    finally:
        for process in processes:
            process.kill()
            process.join()


def forked_steps(data: Path, kills: int) -> tuple[list[list[bytes]], int]:
    """The rows of each step that the final model has seen, and the attempts that it stems from."""
    chance = random.Random(kills)
    layouts = [*(chance.choice(LAYOUTS) for _ in range(kills)), LAYOUTS[-1 if kills else 0]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for number, (ranks, batch_size, accumulation) in enumerate(layouts):
            if number % 20 == 0:
                print(f"  job {number + 1}/{len(layouts)}", file=sys.stderr, flush=True)
            job, kill = Job(data, folder, number, 0, batch_size, accumulation), None
            if number < kills:
                every = chance.randint(1, 3)
                job = job._replace(step_seconds=STEP_SECONDS, every=every, most_steps=MOST_STEPS)
                steps = max(0, chance.randint(-2, MOST_STEPS - 2))
                share = GLOBAL_BATCH // ranks * fault_job.SEQ_LEN
                kill = Kill(chance.randrange(ranks), steps, chance.uniform(0, 0.02), share)
            forked_job(job, ranks, kill)
        trained = torch.load(folder / "checkpoint.pt")["trained"]
        found = [
            logged_steps(folder, number, layouts[number][0], steps)
            for number, steps in trained.items()
        ]
    return [step for steps in found for step in steps], len(trained)


def logged_steps(folder: Path, attempt: int, ranks: int, count: int) -> list[list[bytes]]:
    share, width = GLOBAL_BATCH // ranks, fault_job.SEQ_LEN
    steps: list[list[bytes]] = [[] for _ in range(count)]
    for rank in range(ranks):
        log = np.fromfile(folder / f"{attempt}-{rank}.log", np.int32, count * share * width)
        for number, row in enumerate(log.reshape(-1, width)):
            if row[0] >= 0:  # not filler
                steps[number // share].append(row.tobytes())
    return [sorted(rows) for rows in steps]


def repeated_and_lost(counts: np.ndarray) -> tuple[int, int]:
    wanted = np.ones(len(counts), np.int64)
    wanted[fault_job.EOS] = DOCUMENTS
    return int(np.maximum(counts - wanted, 0).sum()), int(np.maximum(wanted - counts, 0).sum())


def forked(data: Path, tokens: int, kills: int) -> Findings:
    unbroken, _ = fresh(partial(forked_steps, data, 0))
    steps, advanced = fresh(partial(forked_steps, data, kills))
    ids = np.frombuffer(b"".join(row for rows in steps for row in rows), np.int32)
    repeated, lost = repeated_and_lost(np.bincount(ids[ids >= 0], minlength=tokens + 1))
    differing = sum(ours != theirs for ours, theirs in zip_longest(steps, unbroken))
    expect("Differing steps, and tokens repeated and lost", (differing, repeated, lost), (0, 0, 0))
    expect("Many killed jobs had saved a checkpoint", advanced - 1 > kills // 10, True)
    note = (
        f"The same with {GLOBAL_BATCH} rows an optimizer step, in forked "
        "processes on gloo. Each job draws its ranks (1 to 4), batch size and accumulation steps "
        "anew. Every step is compared with that of one rank that was never stopped."
    )
    found = {
        "Kills": kills,
        "Killed jobs that had saved": advanced - 1,
        "Optimizer steps": len(steps),
        "Steps that differ": differing,
        "Tokens repeated": repeated,
        "Lost": lost,
    }
    markdown = table(list(found), [[f"{value:,}" for value in found.values()]])
    return Findings(f"{note}\n\n{markdown}", runs=found)


def under_torchrun(data: Path, tokens: int, kills: int) -> Findings:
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
    repeated, lost = repeated_and_lost(counts)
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


def measure(options: Options) -> Findings:
    tokens, share = (TOKENS // 8, 10) if options.quick else (TOKENS, 1)
    data = cached(f"unique-tokens-{tokens}", partial(_write, tokens))
    parts = {
        "torchrun": under_torchrun(data, tokens, KILLS // share),
        "forked": forked(data, tokens, FORKED_KILLS // share),
    }
    markdown = "\n\n".join(part.markdown for part in parts.values())
    return Findings(markdown, runs={name: part.runs for name, part in parts.items()})


if __name__ == "__main__":
    run_alone(measure, __doc__)
