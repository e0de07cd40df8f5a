"""Many sources against one."""

from functools import partial
from pathlib import Path

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, Oracle, timed_epoch
from benchmarks.inputs import reference_ids, repeated, size_name
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task
from benchmarks.processes import Run, in_turn, spawned
from benchmarks.report import Findings, Target, median, ratio, runs_table

SOURCES, MOST_SOURCES = 50, 300


def epoch(combined: bool, folder: Path, oracle: Oracle) -> Run:
    task = text_task()

    def batches() -> cd.ChunkLoader:
        if not combined:
            return cd.load(folder, task, batch_size=BATCH_SIZE)
        sources = {path.name: cd.open_dataset(path, task) for path in sorted(folder.iterdir())}
        return cd.ChunkLoader(cd.CombinedDataset(sources), BATCH_SIZE)

    return timed_epoch(batches, oracle)


def measure(options: Options) -> Findings:
    data, copies = options.data, 6 * options.copies
    oracle, many, most = (
        Oracle(reference_ids(data), copies),
        f"{SOURCES} sources",
        f"{MOST_SOURCES} sources",
    )
    calls = {
        "one source": partial(epoch, False, repeated(data, copies, files=SOURCES), oracle),
        many: partial(epoch, True, repeated(data, copies, files=SOURCES), oracle),
        most: partial(epoch, True, repeated(data, copies, files=MOST_SOURCES), oracle),
    }
    repeats = dict.fromkeys(calls, options.fewer_repeats) | {most: options.fewest_repeats}
    runs = in_turn(calls, repeats, spawned)
    targets = [
        Target(
            f"Speed of {many} against one", 100 * ratio(runs, ["one source"], many), "%", 80, 95
        ),
        Target(f"Peak memory with {most}", median(runs[most], "peak"), " MB", 1200, None, True),
        Target(f"First batch with {most}", median(runs[most], "first"), " s", 5, None, True),
    ]
    columns = {"first": "First batch, s", "peak": "Peak MB", "padding": "Padding, %"}
    head = f"{size_name(data, copies)} read as"
    table = runs_table(head, runs, speed="Million tokens a second", **columns)
    return Findings(
        f"A whole epoch of JSONL files, each a source or all one.\n\n{table}", targets, runs
    )


if __name__ == "__main__":
    run_alone(measure, __doc__)
