"""A reader in pure Python, in ChunkLoader and in a stock DataLoader."""

import json
import random
import time
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import chunkdata as cd
from benchmarks.checks import expect
from benchmarks.inputs import derived, repeated
from benchmarks.options import Options, run_alone
from benchmarks.processes import Run, in_turn
from benchmarks.report import Findings, against, runs_table

FILES, WORDS, BATCH_SIZE = 256, 64, 32


def read_samples(path: Path) -> list[dict[str, Any]]:
    """Runs of hashed words, as for a bag-of-words model."""
    samples = []
    for line in path.read_bytes().splitlines():
        hashes = [zlib.crc32(word.lower().encode()) for word in json.loads(line)["text"].split()]
        for start in range(0, len(hashes) - WORDS + 1, WORDS):
            samples.append({"words": np.array(hashes[start : start + WORDS]), "start": start})
    return samples


class WordReader(cd.ChunkDataReader):
    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __call__(self, index: int) -> list[dict[str, Any]]:
        return read_samples(self.files[index])


class StockDataset(IterableDataset[Any]):
    """Shuffles within a file only, which is the least work."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        for path in self.files[worker.id :: worker.num_workers] if worker else self.files:
            samples = read_samples(path)
            random.shuffle(samples)
            yield from samples


def word_files(options: Options) -> tuple[list[Path], list[int]]:
    """The files, and the number of their samples with the sum of their hashes."""
    files = sorted(repeated(options.data, 1, files=FILES).iterdir())

    def count(folder: Path) -> None:
        sums = [int(sample["words"].sum()) for path in files for sample in read_samples(path)]
        (folder / "totals.json").write_text(json.dumps([len(sums), sum(sums)]))

    return files, json.loads((derived(options.data, "words", count) / "totals.json").read_text())


def epoch(name: str, workers: int, files: list[Path], totals: list[int]) -> Run:
    start = time.perf_counter()
    loader: Any
    if name == "chunkdata":
        loader = cd.load(WordReader(files), batch_size=BATCH_SIZE, num_workers=workers)
    else:
        loader = DataLoader(StockDataset(files), BATCH_SIZE, num_workers=workers)
    samples, hash_sum, times = 0, 0, []
    for batch in loader:
        samples += len(batch["words"])
        hash_sum += int(batch["words"].numpy().sum())
        times.append(time.perf_counter() - start)
    expect("Samples, and the sum of their hashes", [samples, hash_sum], totals)
    later = (samples - BATCH_SIZE) / (times[-1] - times[0])
    return {"speed": samples / times[-1], "first": times[0], "later": later}


def measure(options: Options) -> Findings:
    files, totals = word_files(options)
    calls = {
        name + suffix: partial(epoch, name, workers, files, totals)
        for suffix, workers in (("", 0), (", 2 workers", 2))
        for name in ("chunkdata", "DataLoader")
    }
    repeats = {name: options.fewer_repeats if "2" in name else options.repeats for name in calls}
    runs = in_turn(calls, repeats)
    note = (
        f"{totals[0]:,} samples of {WORDS} hashed words in batches of {BATCH_SIZE}. The time "
        "includes starting the workers, which the DataLoader forks and chunkdata does not."
    )
    columns = {"first": "First batch, s", "later": "Samples a second after it"}
    table = runs_table("Loader", runs, speed="Samples a second", **columns)
    stock = [name for name in runs if "DataLoader" in name]
    target = against("A Python reader against a stock DataLoader's best", runs, stock, "x", 1, 2)
    return Findings(f"{note}\n\n{table}", [target], runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
