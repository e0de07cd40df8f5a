"""Fifty sources against one."""

from functools import partial
from pathlib import Path

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, Oracle, timed_epoch
from benchmarks.inputs import reference_ids, repeated, size_name
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task
from benchmarks.processes import Run, in_turn, spawned
from benchmarks.report import Findings, Target, median, ratio, runs_table

SOURCES = 50


def epoch(combined: bool, folder: Path, oracle: Oracle, streams: int | None = None) -> Run:
    task = text_task()

    def batches() -> cd.ChunkLoader:
        if not combined:
            return cd.load(folder, task, batch_size=BATCH_SIZE, streams=streams)
        sources = {path.name: cd.open_dataset(path, task) for path in sorted(folder.iterdir())}
        return cd.ChunkLoader(cd.CombinedDataset(sources), BATCH_SIZE, streams=streams)

    return timed_epoch(batches, oracle)


def measure(options: Options) -> Findings:
    data, copies, many = options.data, 6 * options.copies, f"{SOURCES} sources"
    inputs = repeated(data, copies, files=SOURCES), Oracle(reference_ids(data), copies)
    settings = {"": None, ", 64 streams": 64}
    calls = {
        name + suffix: partial(epoch, name == many, *inputs, streams)
        for suffix, streams in settings.items()
        for name in ("one source", many)
    }
    runs = in_turn(calls, options.fewer_repeats, spawned)
    targets = []
    for suffix in settings:
        share = 100 * ratio(runs, ["one source" + suffix], many + suffix)
        peak = median(runs[many + suffix], "peak")
        targets += [
            Target(f"Speed of {many} against one{suffix}", share, "%", 80, 95),
            Target(f"Peak memory with {many}{suffix}", peak, " MB", 2000, None, True),
        ]
    columns = {"first": "First batch, s", "peak": "Peak MB", "padding": "Padding, %"}
    head = f"{size_name(data, copies)} read as"
    table = runs_table(head, runs, speed="Million tokens a second", **columns)
    return Findings(f"The same {SOURCES} JSONL files, for a whole epoch.\n\n{table}", targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
