"""What a change in flight costs the trainer."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE
from benchmarks.inputs import repeated, size_name
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task
from benchmarks.processes import Run, in_turn, spawned
from benchmarks.report import Findings, Target, median

SOURCES, CALLS, STEPS_BETWEEN, STEP_SECONDS = 50, 20, 10, 0.03
MANY_CHANGES, MANY_NAMES = 1000, 1_000_000


def _mixture(folder: Path) -> cd.ChunkLoader:
    task = text_task()
    sources = {path.name: cd.open_dataset(path, task) for path in sorted(folder.iterdir())}
    run = cd.CombinedDataset(sources, [1] * SOURCES, cycle=True)
    return cd.ChunkLoader(run, BATCH_SIZE, track_origins=True)


def _train(batches: Iterator[Any], steps: int) -> float:
    """The seconds spent waiting for batches."""
    waited = 0.0
    for _ in range(steps):
        start = time.perf_counter()
        next(batches)
        waited += time.perf_counter() - start
        time.sleep(STEP_SECONDS)
    return waited


def costs(folder: Path) -> Run:
    """Of a call, with the waits of the steps after it."""
    rng, found = np.random.default_rng(0), {}
    with _mixture(folder) as loader:
        batches = iter(loader)
        _train(batches, 100)
        calls: dict[str, Callable[[], object]] = {
            "nothing": lambda: None,
            "set_weights": lambda: loader.set_weights(rng.dirichlet(np.ones(SOURCES)).tolist()),
            "exclude": lambda: loader.exclude(loader.origins[0][:1]),
        }
        for name, call in calls.items():
            seconds = []
            for _ in range(CALLS):
                start = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - start + _train(batches, STEPS_BETWEEN))
            found |= {name: statistics.median(seconds), f"{name} at most": max(seconds)}
    return found


def sizes(folder: Path) -> Run:
    rng = np.random.default_rng(0)
    with _mixture(folder) as loader:
        batches = iter(loader)
        _train(batches, 20)
        before = len(json.dumps(loader.state_dict()))
        for _ in range(MANY_CHANGES):
            loader.set_weights(rng.dirichlet(np.ones(SOURCES)).tolist())
            next(batches)
        return {"before": before / 1000, "after": len(json.dumps(loader.state_dict())) / 1000}


def many_names() -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        data, names = Path(scratch, "a.jsonl"), Path(scratch, "names.txt")
        data.write_text("".join(f'{{"text": "Document {n}."}}\n' for n in range(4 * MANY_NAMES)))
        lines = np.random.default_rng(0).permutation(4 * MANY_NAMES)[:MANY_NAMES] + 1
        names.write_text("".join(f"a.jsonl:{line}\n" for line in lines.tolist()))
        with cd.load(data, text_task(), batch_size=BATCH_SIZE) as loader:
            start = time.perf_counter()
            loader.exclude(names)
            seconds = time.perf_counter() - start
            return {"seconds": seconds, "state": len(json.dumps(loader.state_dict())) / 1000}


def measure(options: Options) -> Findings:
    data, copies = options.data, 6 * options.copies
    folder = repeated(data, copies, files=SOURCES)
    calls = {"costs": partial(costs, folder), "sizes": partial(sizes, folder), "names": many_names}
    repeats = dict.fromkeys(calls, 1) | {"costs": options.fewer_repeats}
    runs = in_turn(calls, repeats, spawned)
    cost, size, names = (partial(median, runs[name]) for name in calls)
    rows = [
        f"| {label} | {cost(name):.3f} | {cost(f'{name} at most'):.3f} |"
        for name, label in [
            ("nothing", "None"),
            ("set_weights", "`set_weights`, with random weights"),
            ("exclude", "`exclude`, of one document"),
        ]
    ]
    text = [
        f"{size_name(data, copies)} of JSONL as {SOURCES} sources, on one rank whose steps take "
        f"{1000 * STEP_SECONDS:.0f} ms. Each call is made {CALLS} times, and its cost includes "
        f"all waiting in the next {STEPS_BETWEEN} steps.\n",
        "| Call | Median, s | Most, s |\n|---|---|---|",
        *rows,
        f"\n{MANY_CHANGES:,} changes of all {SOURCES} weights take the state from "
        f"{size('before'):.0f} to {size('after'):.0f} kB. A file of {MANY_NAMES:,} names is read "
        f"in {names('seconds'):.1f} s, and gives a state of {names('state'):,.0f} kB.",
    ]
    targets = [
        Target(f"`{name}` with {SOURCES} sources", cost(name), " s", 0.2, None, True)
        for name in ("set_weights", "exclude")
    ]
    return Findings("\n".join(text), targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
