"""Time and peak memory at ten times the data, in awkward files, and with long rows."""

from functools import partial
from pathlib import Path

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, SEQ_LEN, Oracle, timed_epoch
from benchmarks.inputs import one_row_group, reference_ids, repeated, size_name
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task
from benchmarks.processes import Run, in_turn, peak_megabytes, spawned
from benchmarks.report import Findings, Target, median, runs_table

LONG_ROW = 32_768


def epoch(
    folder: Path, oracle: Oracle, seq_len: int = SEQ_LEN, batch_size: int = BATCH_SIZE
) -> Run:
    task = text_task(seq_len)
    before = peak_megabytes()
    run = timed_epoch(lambda: cd.load(folder, task, batch_size=batch_size), oracle)
    return run | {"before": before}


def cases(options: Options) -> dict[str, partial[Run]]:
    data, small, large = options.data, options.copies, 10 * options.copies
    compressed = partial(repeated, suffix=".jsonl.zst")
    layouts = [
        ("JSONL", small, repeated),
        ("JSONL", large, repeated),
        ("in one .zst", small, compressed),
        ("in one .zst", large, compressed),
        ("in 200 .zst shards", large, partial(compressed, files=200)),
        ("in one Parquet row group", large // 2, one_row_group),
    ]
    ids = reference_ids(data)
    calls = {
        f"{size_name(data, copies)} {name}": partial(epoch, make(data, copies), Oracle(ids, copies))
        for name, copies, make in layouts
    }
    name, first = next(iter(calls.items()))
    return calls | {f"{name}, batches of [1, {LONG_ROW}]": partial(first, LONG_ROW, 1)}


def measure(options: Options) -> Findings:
    runs = in_turn(cases(options), options.fewest_repeats, spawned)
    peaks = [median(each, "peak") for each in runs.values()]
    plain, plain_large, packed, packed_large, *_ = peaks
    growth = {"JSONL": plain_large / plain, ".zst": packed_large / packed}
    targets = [
        Target(f"More memory at ten times the data, {name}", 100 * (each - 1), "%", 20, None, True)
        for name, each in growth.items()
    ]
    targets.append(Target("Peak memory of a rank, worst case", max(peaks), " MB", 1000, None, True))
    note = (
        "Whole epochs at the defaults. The larger corpora repeat the text, which warms the "
        "tokenizer's cache. Memory is the peak resident size of the process, torch included; "
        '"before" is that peak with the tokenizer loaded and no file open.'
    )
    timing = {"seconds": "Seconds", "speed": "Million tokens a second", "padding": "Padding, %"}
    table = runs_table("Corpus", runs, **timing, before="MB before", peak="Peak MB")
    return Findings(f"{note}\n\n{table}", targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
