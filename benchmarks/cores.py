"""The speed on each number of cores, and the share of the work that holds the GIL."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, Oracle, drain, expect, timed_epoch
from benchmarks.inputs import reference_ids, repeated
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task, token_loader
from benchmarks.peers import peers_folder
from benchmarks.processes import Run, in_turn
from benchmarks.report import Findings, Target, median, number, table
from benchmarks.tokens import token_files

CORES = 1, 2, 4, 8, 16
SAMPLES_A_SECOND = 200


def loader_of(folder: Path) -> Callable[[], Iterable[Any]]:
    if any(folder.glob("*.bin")):
        return partial(token_loader, folder)
    return partial(cd.load, folder, text_task(), batch_size=BATCH_SIZE)


def on_cores(count: int, folder: Path, oracle: Oracle) -> Run:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    return timed_epoch(loader_of(folder), oracle)


def spied_on(folder: str) -> None:
    loader, start = loader_of(Path(folder)), time.process_time()
    drain(loader)
    print(json.dumps(time.process_time() - start))


def with_the_gil(folder: Path, oracle: Oracle) -> Run:
    """py-spy samples the thread that holds it. With --nonblocking it would lose samples."""
    script = f"from benchmarks.cores import spied_on; spied_on({str(folder)!r})"
    with tempfile.TemporaryDirectory() as scratch:
        stacks = Path(scratch, "stacks")
        spy = [peers_folder() / "bin" / "py-spy", "record", "--gil"]
        spy += ["--format", "raw", "--rate", str(SAMPLES_A_SECOND), "--output", stacks]
        output = subprocess.run([*spy, "--", sys.executable, "-c", script], capture_output=True)
        lines = stacks.read_text().splitlines()
    cpu = next(float(line) for line in output.stdout.splitlines() if line[:1].isdigit())
    threads = [line for line in lines if "_bootstrap_inner (" in line]
    expect("py-spy saw the loader's threads", bool(threads), True)
    ours = threads + [line for line in lines if "drain (" in line]
    held = sum(int(line.rpartition(" ")[2]) for line in ours) / SAMPLES_A_SECOND
    return {"share": 100 * held / cpu, "bound": oracle.tokens / held / 1e6}


def measure(options: Options) -> Findings:
    data, copies = options.data, 2 * options.copies
    files, tokens = token_files(options)
    inputs = {
        "Raw JSONL": (repeated(data, copies, files=16), Oracle(reference_ids(data), copies)),
        "Token files": (files[0].parent, tokens),
    }
    counts = [count for count in CORES if count <= len(os.sched_getaffinity(0))]
    rows, targets = [], []
    for kind, (folder, oracle) in inputs.items():
        calls = {f"{kind} on {count}": partial(on_cores, count, folder, oracle) for count in counts}
        runs, gil = in_turn(calls, options.fewer_repeats), with_the_gil(folder, oracle)
        rows.append([kind, *map(number, [*map(median, runs.values()), *gil.values()])])
        targets.append(Target(f"Work under the GIL: {kind}", gil["share"], "%", 25, 10, True))
    note = (
        "Million tokens a second. The time in which any thread holds the GIL is sampled by py-spy, "
        "and given as a share of all CPU time. No number of cores can beat the speed it implies."
    )
    head = ["From", *(f"{count} core{'s' * (count > 1)}" for count in counts)]
    return Findings(f"{note}\n\n{table([*head, 'GIL, %', 'Its bound'], rows)}", targets)


if __name__ == "__main__":
    run_alone(measure, __doc__)
