"""Mosaic's and LitData's files, read by chunkdata and by the package that wrote them."""

import importlib
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

import chunkdata as cd
from benchmarks import tokens
from benchmarks.checks import BATCH_SIZE, SEQ_LEN, Oracle, expect, timed_epoch
from benchmarks.corpus import read_texts
from benchmarks.inputs import EOS, derived, size_name
from benchmarks.options import Options, run_alone
from benchmarks.peers import import_mosaic
from benchmarks.processes import Run, fresh, in_turn
from benchmarks.report import Findings, Target, ratio, runs_table

SAMPLES_PER_BATCH = 64
SHARD_BYTES = 1 << 26  # the default of both


def _rows(options: Options) -> list[dict[str, Any]]:
    texts = read_texts(options.data) * options.copies
    return [{"id": number, "text": text} for number, text in enumerate(texts)]


def _write_mosaic(options: Options, compression: str | None, folder: Path) -> None:
    settings = {"columns": {"id": "int", "text": "str"}, "size_limit": SHARD_BYTES}
    with import_mosaic().MDSWriter(out=str(folder), compression=compression, **settings) as shards:
        for row in _rows(options):
            shards.write(row)


def _write_litdata(options: Options, compression: str | None, folder: Path) -> None:
    from litdata.streaming.writer import BinaryWriter

    chunks = BinaryWriter(str(folder), chunk_bytes=SHARD_BYTES, compression=compression)
    for number, row in enumerate(_rows(options)):
        chunks[number] = row
    chunks.done()
    chunks.merge()


def _with_mosaic(folder: Path, workers: int) -> Iterable[Any]:
    streaming = import_mosaic()
    rows = streaming.StreamingDataset(
        local=str(folder), shuffle=True, batch_size=SAMPLES_PER_BATCH, keep_zip=True
    )
    return DataLoader(rows, SAMPLES_PER_BATCH, num_workers=workers)


def _with_litdata(folder: Path, workers: int) -> Iterable[Any]:
    from litdata import StreamingDataset

    rows = StreamingDataset(str(folder), shuffle=True)
    return DataLoader(rows, SAMPLES_PER_BATCH, num_workers=workers)


def _with_chunkdata(folder: Path) -> Iterable[Any]:
    return cd.load(folder, batch_size=SAMPLES_PER_BATCH)


PEERS = {"Mosaic": (_write_mosaic, _with_mosaic), "litdata": (_write_litdata, _with_litdata)}


def _epoch(make_batches: Callable[[Path], Iterable[Any]], folder: Path, totals: list[int]) -> Run:
    """The clock runs from before the files are opened, and after the packages are imported."""
    for package in "litdata", "pyarrow.compute":
        importlib.import_module(package)
    import_mosaic()
    written = set(folder.iterdir())
    ids, characters = set(), 0
    start = time.perf_counter()
    for batch in make_batches(folder):
        ids.update(batch["id"].tolist())
        characters += sum(map(len, batch["text"]))
    seconds = time.perf_counter() - start
    for unpacked in set(folder.glob("*.mds")) - written:  # Mosaic keeps them for the next run.
        unpacked.unlink()
    expect("Distinct samples, and their characters", [len(ids), characters], totals)
    return {"speed": len(ids) / seconds / 1000}


def _token_epoch(folder: Path, oracle: Oracle) -> Run:
    task = cd.Pretrain(None, SEQ_LEN, eos_token_id=EOS, pad_token_id=0)
    return timed_epoch(lambda: cd.load(folder, task, batch_size=BATCH_SIZE), oracle)


def measure(options: Options) -> Findings:
    texts = read_texts(options.data)
    totals = [len(texts) * options.copies, sum(map(len, texts)) * options.copies]
    tables, targets, all_runs = [], [], {}

    def compare(title: str, calls: dict[str, Callable[[], Run]], unit: str) -> None:
        all_runs[title] = runs = in_turn(calls, options.fewer_repeats)
        tables.append(runs_table(title, runs, speed=unit))
        best = ratio(runs, calls.keys() - {"chunkdata"})
        targets.append(Target(f"{title} against their own reader", best, "x", 1.2, 2))

    for peer, (write, theirs) in PEERS.items():
        for compression in None, "zstd":
            build = partial(write, options, compression)
            name = f"{peer}-text-{compression}-{options.copies}"
            folder = derived(options.data, name, lambda at, build=build: fresh(partial(build, at)))
            loaders = {
                "chunkdata": _with_chunkdata,
                peer: partial(theirs, workers=0),
                f"{peer}, 2 workers": partial(theirs, workers=2),
            }
            calls = {key: partial(_epoch, each, folder, totals) for key, each in loaders.items()}
            title = f"{peer}'s {'zstd' if compression else 'plain'} shards"
            compare(title, {**calls}, "Thousand samples a second")

    folder, (_, oracle) = tokens.converted(options), tokens.token_files(options)
    litdata = partial(tokens.with_litdata, folder, oracle)
    token_calls: dict[str, Callable[[], Run]] = {
        "chunkdata": partial(_token_epoch, folder, oracle),
        "litdata": partial(litdata, 0),
        "litdata, 2 workers": partial(litdata, 2),
    }
    compare("litdata's token chunks", token_calls, "Million tokens a second")
    note = (
        f"{size_name(options.data, options.copies)} of text with an id, in shards of 64 MiB in the "
        f"page cache, to shuffled batches of {SAMPLES_PER_BATCH}. Token chunks are packed."
    )
    return Findings("\n\n".join([note, *tables]), targets, all_runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
