"""The time to the first batch: from a cold start, and after a resume at 90%."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, SEQ_LEN, Arrays, Oracle, check_batches, copy_of, expect
from benchmarks.inputs import reference_ids, repeated, size_name
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task
from benchmarks.processes import Run, fresh, in_turn
from benchmarks.report import Findings, Target, median, runs_table

RESUME_AT = 0.9
# A state, and the batch that followed it in the run that saved it.
Checkpoint = tuple[dict[str, Any], Arrays]


def run_to_checkpoint(folder: Path, oracle: Oracle) -> Checkpoint:
    with cd.load(folder, text_task(), batch_size=BATCH_SIZE) as loader:
        batches = iter(loader)
        for _ in range(int(RESUME_AT * oracle.tokens / BATCH_SIZE / SEQ_LEN)):
            next(batches)
        return loader.state_dict(), copy_of(next(batches))


def first_batch(folder: Path, oracle: Oracle, checkpoint: Checkpoint | None = None) -> Run:
    task = text_task()
    start = time.perf_counter()
    with cd.load(folder, task, batch_size=BATCH_SIZE) as loader:
        if checkpoint:
            loader.load_state_dict(checkpoint[0])
        batches = iter(loader)
        batch = copy_of(next(batches))
        seconds = time.perf_counter() - start
    check_batches([batch], oracle)
    for name, wanted in checkpoint[1].items() if checkpoint else ():
        expect(f"The resumed {name} are the same", np.array_equal(batch[name], wanted), True)
    return {"seconds": seconds}


def decompress(folder: Path, size: int) -> Run:
    start = time.perf_counter()
    with zstandard.open(next(folder.iterdir()), "rb") as stream:
        reached = stream.seek(size)
    expect("The position in the stream", reached, size)
    return {"seconds": time.perf_counter() - start}


def measure(options: Options) -> Findings:
    data, copies, ids = options.data, 3 * options.copies, reference_ids(options.data)
    large = f"{size_name(data, 10 * options.copies)} JSONL, cold start"
    calls = {large: partial(first_batch, repeated(data, 10 * options.copies), Oracle(ids))}
    plain, packed = (f"{size_name(data, copies)} {kind}" for kind in ("JSONL", "in one .zst"))
    folders = {plain: repeated(data, copies), packed: repeated(data, copies, suffix=".jsonl.zst")}
    for name, folder in folders.items():
        checkpoint = fresh(partial(run_to_checkpoint, folder, Oracle(ids, copies)))
        calls[f"{name}, cold start"] = partial(first_batch, folder, Oracle(ids))
        calls[f"{name}, resumed"] = partial(first_batch, folder, Oracle(ids), checkpoint)
    position = int(RESUME_AT * copies * data.stat().st_size)
    calls[f"{packed}, only decompressing that far"] = partial(decompress, folders[packed], position)
    runs = in_turn(calls, dict.fromkeys(calls, options.fewer_repeats) | {large: options.repeats})

    first, cold, resumed, cold_zst, resumed_zst, decoding = (
        median(each, "seconds") for each in runs.values()
    )
    targets = [
        Target(
            f"First batch from {size_name(data, 10 * options.copies)}", first, " s", 0.5, 0.1, True
        ),
        Target(
            "First batch after a resume, against a cold start", resumed / cold, "x", 2, None, True
        ),
        Target(
            "The same for a .zst, less decompression up to the position",
            *((resumed_zst - decoding) / cold_zst, "x", 2, None, True),
        ),
    ]
    note = (
        "From opening the files, in a new process with the tokenizer loaded and the files in the "
        f"page cache. Resumes are at {RESUME_AT:.0%} of the epoch."
    )
    table = runs_table("Start", runs, seconds="Seconds to the first batch")
    return Findings(f"{note}\n\n{table}", targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
