"""How well batches mix a corpus that is sorted by label, and one of long books."""

import gzip
import json
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, SEQ_LEN, expect
from benchmarks.corpus import read_texts, write_jsonl
from benchmarks.inputs import derived, size_name
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task
from benchmarks.processes import fresh
from benchmarks.report import Findings, Target, number, table

LABELS, GLOBAL_BATCH = 10, 256
SHARDS, BOOK_BYTES = 60, 500_000


def sorted_corpus(options: Options) -> tuple[Path, int]:
    """One file that holds label after label, and the number of samples of each."""
    texts = read_texts(options.data)

    def build(folder: Path) -> None:
        tails = [json.dumps({"text": text})[1:] + "\n" for text in texts]
        with (folder / "sorted.jsonl").open("w") as stream:
            for label in range(LABELS):
                stream.writelines(f'{{"label": {label}, {tail}' for tail in tails * options.copies)

    return derived(options.data, f"sorted-{options.copies}", build), len(texts) * options.copies


def gzip_shards(options: Options) -> Path:
    """The sorted corpus, cut in its order."""
    whole, each = sorted_corpus(options)

    def build(folder: Path) -> None:
        with (whole / "sorted.jsonl").open("rb") as lines:
            for shard in range(SHARDS):
                content = b"".join(islice(lines, len(range(shard, LABELS * each, SHARDS))))
                (folder / f"{shard:02}.jsonl.gz").write_bytes(gzip.compress(content, 1))

    return derived(options.data, f"sorted-{options.copies}-in-{SHARDS}", build)


def library(data: Path, copies: int) -> Path:
    """The corpus joined into books, in one file."""

    def build(folder: Path) -> None:
        text = "\n\n".join(read_texts(data) * copies)
        starts = range(0, len(text) - BOOK_BYTES + 1, BOOK_BYTES)
        write_jsonl(folder / "books.jsonl", ({"text": text[n : n + BOOK_BYTES]} for n in starts))

    return derived(data, f"books-{copies}", build)


def labels_by_step(folder: Path) -> list[list[int]]:
    options = {"transform": itemgetter("label"), "collate_fn": list}
    return list(cd.load(folder, batch_size=GLOBAL_BATCH, **options))


def mean_distance(batches: list[NDArray[np.int64]]) -> float:
    """Total variation from the true mix, over the full batches."""
    counts = [np.bincount(each, minlength=LABELS) for each in batches if len(each) == GLOBAL_BATCH]
    return float(np.abs(np.array(counts) / GLOBAL_BATCH - 1 / LABELS).sum(1).mean() / 2)


def distance_of(folder: Path, each: int) -> float:
    batches = [np.array(labels) for labels in fresh(partial(labels_by_step, folder))]
    expect("Samples by label", np.bincount(np.concatenate(batches)).tolist(), [each] * LABELS)
    return mean_distance(batches)


def measure_labels(options: Options) -> Findings:
    plain, each = sorted_corpus(options)
    shuffled = np.random.default_rng(0).permutation(np.repeat(np.arange(LABELS), each))
    best = mean_distance(np.split(shuffled, range(GLOBAL_BATCH, len(shuffled), GLOBAL_BATCH)))
    folders = {"one plain file": plain, f"{SHARDS} gzip shards": gzip_shards(options)}
    found = [distance_of(folder, each) for folder in folders.values()]
    distances = {"a full shuffle": [best] * len(folders), "chunkdata": found}
    measure = "Distance of the label mix against a full shuffle"
    targets = [
        Target(f"{measure}, {stored}", distance / best, "x", 1.2, 1.1, True)
        for stored, distance in zip(folders, found, strict=True)
    ]
    note = (
        f"{size_name(options.data, LABELS * options.copies)} sorted into {LABELS} labels. The mean "
        f"total-variation distance of a global batch of {GLOBAL_BATCH} samples from the true mix."
    )
    rows = [(name, *map(number, found)) for name, found in distances.items()]
    return Findings(f"{note}\n\n{table(['Order', *folders], rows)}", targets, distances)


def books_by_row(folder: Path) -> list[set[int]]:
    loader = cd.load(folder, text_task(), batch_size=BATCH_SIZE, track_origins=True)
    return [{origin.position for origin in row} for _ in loader for row in loader.origins if row]


def mean_books(rows: list[set[int]]) -> float:
    starts = range(0, len(rows) - GLOBAL_BATCH + 1, GLOBAL_BATCH)
    return float(np.mean([len(set().union(*rows[n : n + GLOBAL_BATCH])) for n in starts]))


def measure_books(options: Options) -> Findings:
    """At two sizes, since a full shuffle of more books draws from more of them."""
    found: dict[int, list[float]] = {}
    least = -(-8 * BOOK_BYTES // options.data.stat().st_size)  # for some hundred rows
    for copies in (least, 2 * least * options.copies):
        folder = library(options.data, copies)
        ours = fresh(partial(books_by_row, folder))
        count = (folder / "books.jsonl").read_bytes().count(b"\n")
        expect("Books", len(set().union(*ours)), count)
        shuffled = [ours[row] for row in np.random.default_rng(0).permutation(len(ours))]
        found[count] = [mean_books(shuffled), mean_books(ours)]
    note = (
        f"Books of {BOOK_BYTES // 1000} kB. The mean number of books in {GLOBAL_BATCH} "
        f"consecutive rows of {SEQ_LEN:,} tokens."
    )
    head = ["Books", "A full shuffle", "chunkdata"]
    rows = [(count, *map(number, means)) for count, means in found.items()]
    best, mean = found[min(found)]
    measure = f"Books in {GLOBAL_BATCH} rows against a full shuffle"
    target = Target(measure, 100 * mean / best, "%", 70)
    return Findings(f"{note}\n\n{table(head, rows)}", [target], found)


def measure(options: Options) -> Findings:
    labels, books = measure_labels(options), measure_books(options)
    runs = {"labels": labels.runs, "books": books.runs}
    return Findings(f"{labels.markdown}\n\n{books.markdown}", labels.targets + books.targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
