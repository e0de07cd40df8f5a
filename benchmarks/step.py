"""What the loader costs a training step that holds the GIL for 50 ms."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import chunkdata as cd
from benchmarks.chat import COUNTS
from benchmarks.checks import BATCH_SIZE, SEQ_LEN, Oracle, check_batches, copy_of
from benchmarks.conversations import ChatData, chat_data
from benchmarks.inputs import reference_ids, repeated
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task
from benchmarks.processes import Run, in_turn
from benchmarks.report import Findings, Target, median, runs_table

STEP_SECONDS = 0.05
# By then every one of 64 streams has given a row.
FIRST_STEPS = 8


def python_work(rounds: int) -> int:
    total = 0
    for number in range(rounds):
        total += len({"step": number, "loss": [number, total]})
    return total


def calibrate() -> int:
    """The rounds of work that fill a step. A step that watched the clock would hide delays."""
    times = []
    for _ in range(20):
        start = time.thread_time()
        python_work(50_000)
        times.append(time.thread_time() - start)
    return int(50_000 * STEP_SECONDS / np.median(times))


def text_loader(folder: Path, **options: Any) -> cd.ChunkLoader:
    return cd.load(folder, text_task(), batch_size=BATCH_SIZE, **options)


def chat_loader(data: ChatData, **options: Any) -> cd.ChunkLoader:
    task = cd.SFT(str(data.tokenizer), SEQ_LEN)
    return cd.load(data.path, task, batch_size=BATCH_SIZE, **options)


def train(live: bool, make_loader: Any, oracle: Oracle | None, steps: int) -> Run:
    rounds, loader = calibrate(), make_loader()
    gc.collect()  # The imports leave a full collection due, with any loader.
    batches: Iterator[Any] = iter(loader)
    if not live:
        batches = iter(list(itertools.islice(batches, steps + 1)))
        loader.close()
    batch, waits, clocks = next(batches), [], [(time.perf_counter(), time.thread_time())]
    for _ in range(steps):
        python_work(rounds)
        asked = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - asked)
        clocks.append((time.perf_counter(), time.thread_time()))
    seconds, cpu = np.diff(clocks, axis=0).T
    loader.close()
    if oracle:  # `benchmarks.chat` checks conversations
        check_batches([copy_of(batch)], oracle)
    return {
        "step": 1000 * float(cpu.mean()),
        "stalled": 100 * float(seconds.sum() / cpu.sum() - 1),
        "start": 1000 * float((seconds - cpu)[:FIRST_STEPS].sum()),
        "p99": 1000 * float(np.percentile(waits[FIRST_STEPS:], 99)),
    }


def measure(options: Options) -> Findings:
    steps = 20 if options.quick else 400
    folder, oracle = repeated(options.data, options.copies), Oracle(reference_ids(options.data))
    chats = chat_data(options.data, "chat", COUNTS["chat"] // (20 if options.quick else 1))

    def pretraining(live: bool = True, **settings: Any) -> Callable[[], Run]:
        return partial(train, live, partial(text_loader, folder, **settings), oracle, steps)

    def sft(**settings: Any) -> Callable[[], Run]:
        return partial(train, True, partial(chat_loader, chats, **settings), None, steps)

    calls = {
        "made beforehand": pretraining(live=False),
        "pretraining from raw JSONL": pretraining(),
        "SFT": sft(),
        "SFT, 1 worker": sft(num_workers=1),
    }
    runs = in_turn(calls, options.fewer_repeats)
    ready, *live = runs
    targets = []
    for name in live:
        stall = median(runs[name], "stalled") - median(runs[ready], "stalled")
        wait = median(runs[name], "p99")
        targets += [
            Target(f"Stall of a Python-heavy step: {name}", stall, "%", 3, 1, True),
            Target(f"99th percentile of the wait for a batch: {name}", wait, " ms", 1, 0.2, True),
        ]
    note = (
        f"The {steps} steps after the first batch, so the loader's first look-ahead is counted. "
        "A step is a fixed amount of pure Python. The slow-down is the time stalled: the loop's "
        "wall time beyond its own CPU time. That leaves out any cost of shared CPU caches, which "
        "the machine's drift between runs hides. "
        f"The first {FIRST_STEPS} steps wait for each stream's first block, which "
        "then lasts for hundreds of steps."
    )
    columns = {
        "stalled": "Time stalled, %",
        "start": f"Of it in the first {FIRST_STEPS} steps, ms",
        "p99": "Wait after those, p99, ms",
    }
    table = runs_table("Batches", runs, step="Step, ms", **columns)
    return Findings(f"{note}\n\n{table}", targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
