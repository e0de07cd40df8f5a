"""What `streams` costs: one rank that holds all of them, and a mixture of very many sources."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, SEQ_LEN, Oracle, timed_epoch
from benchmarks.inputs import derived, reference_ids, repeated, size_name
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task, token_loader
from benchmarks.processes import Run, in_turn, spawned
from benchmarks.report import Findings, Target, median, ratio, runs_table

STREAMS, SOURCES = 64, 300
OURS = f"{STREAMS} streams"
CONTENDERS = {"default": None, OURS: STREAMS}
COLUMNS = {"speed": "Million tokens a second", "peak": "Peak MB", "padding": "Padding, %"}


def token_files(data: Path, copies: int) -> Path:
    def build(folder: Path) -> None:
        ids = reference_ids(data).read_bytes()
        for copy in range(copies):
            (folder / f"{copy:03}.bin").write_bytes(ids)

    return derived(data, f"{copies}-copies.bin", build)


def epoch(folder: Path, streams: int | None, oracle: Oracle) -> Run:
    if any(folder.glob("*.bin")):
        return timed_epoch(partial(token_loader, folder, streams=streams), oracle)
    options = {"batch_size": BATCH_SIZE, "streams": streams}
    return timed_epoch(partial(cd.load, folder, text_task(), **options), oracle)


def measure_one_rank(options: Options) -> Findings:
    data, copies = options.data, 2 * options.copies
    inputs = {
        "JSONL": (repeated(data, copies, files=16), copies),
        "100 zstd shards": (repeated(data, copies, files=100, suffix=".jsonl.zst"), copies),
        "token files": (token_files(data, 4 * copies), 4 * copies),
    }
    findings = Findings(f"A whole epoch on one rank, in rows of {SEQ_LEN:,} tokens.", runs={})
    for kind, (folder, count) in inputs.items():
        oracle = Oracle(reference_ids(data), count)
        calls = {name: partial(epoch, folder, each, oracle) for name, each in CONTENDERS.items()}
        findings.runs[kind] = runs = in_turn(calls, options.fewer_repeats, spawned)
        head = f"{size_name(data, count)} of text as {kind}"
        findings.markdown += f"\n\n{runs_table(head, runs, **COLUMNS)}"
        speed = 100 * ratio(runs, ["default"], OURS)
        peak = median(runs[OURS], "peak") / median(runs["default"], "peak")
        padding = median(runs[OURS], "padding")
        findings.targets += [
            Target(f"Speed of {OURS} against the default, {kind}", speed, "%", 80),
            Target(f"Peak memory of {OURS} against the default, {kind}", peak, "x", 2, None, True),
            Target(f"Padding with {OURS}, {kind}", padding, "%", 0.5, None, True),
        ]
    return findings


def mixed_epoch(folder: Path, streams: int | None, oracle: Oracle) -> Run:
    task, run = text_task(), {}

    def batches() -> Iterator[Any]:
        start = time.perf_counter()
        sources = {path.name: cd.open_dataset(path, task) for path in sorted(folder.iterdir())}
        for batch in cd.ChunkLoader(cd.CombinedDataset(sources), BATCH_SIZE, streams=streams):
            run.setdefault("first", time.perf_counter() - start)
            yield batch

    return timed_epoch(batches, oracle) | run


def measure_sources(options: Options) -> Findings:
    data, copies = options.data, 6 * options.copies
    folder, oracle = repeated(data, copies, files=SOURCES), Oracle(reference_ids(data), copies)
    calls = {name: partial(mixed_epoch, folder, each, oracle) for name, each in CONTENDERS.items()}
    runs = in_turn(calls, options.fewest_repeats, spawned)
    note = f"{size_name(data, copies)} of JSONL as {SOURCES} sources, for a whole epoch."
    markdown = runs_table("Loader", runs, first="First batch, s", **COLUMNS)
    subject = f"with {SOURCES} sources and {OURS}"
    targets = [
        Target(f"Peak memory {subject}", median(runs[OURS], "peak"), " MB", 1200, None, True),
        Target(f"First batch {subject}", median(runs[OURS], "first"), " s", 5, None, True),
    ]
    return Findings(f"{note}\n\n{markdown}", targets, runs)


def measure(options: Options) -> Findings:
    alone, mixed = measure_one_rank(options), measure_sources(options)
    runs = alone.runs | {f"{SOURCES} sources": mixed.runs}
    return Findings(f"{alone.markdown}\n\n{mixed.markdown}", alone.targets + mixed.targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
