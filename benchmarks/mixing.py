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


def epoch(combined: bool, folder: Path, oracle: Oracle) -> Run:
    task = text_task()

    def batches() -> cd.ChunkLoader:
        if not combined:
            return cd.load(folder, task, batch_size=BATCH_SIZE)
        sources = {path.name: cd.open_dataset(path, task) for path in sorted(folder.iterdir())}
        return cd.ChunkLoader(cd.CombinedDataset(sources), BATCH_SIZE)

    return timed_epoch(batches, oracle)


def measure(options: Options) -> Findings:
    """At two sizes, since every source must fill its cache and build a block before the start."""
    data, one, many = options.data, "one source", f"{SOURCES} sources"
    columns = {"speed": "Million tokens a second", "peak": "Peak MB", "padding": "Padding, %"}
    findings = Findings(f"The same {SOURCES} JSONL files, for a whole epoch.")
    for copies in (2 * options.copies, 6 * options.copies):
        inputs = repeated(data, copies, files=SOURCES), Oracle(reference_ids(data), copies)
        calls = {one: partial(epoch, False, *inputs), many: partial(epoch, True, *inputs)}
        runs, size = in_turn(calls, options.fewer_repeats, spawned), size_name(data, copies)
        findings.markdown += f"\n\n{runs_table(f'{size} read as', runs, **columns)}"
        share, peak = 100 * ratio(runs, [one], many), median(runs[many], "peak")
        findings.targets += [
            Target(f"Speed of {many} against one, {size}", share, "%", 70),
            Target(f"Peak memory with {many}, {size}", peak, " MB", 2000, None, True),
        ]
    return findings


if __name__ == "__main__":
    run_alone(measure, __doc__)
