"""How well batches mix a corpus that is sorted by label."""

import json
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import chunkdata as cd
from benchmarks.checks import expect
from benchmarks.corpus import read_texts
from benchmarks.inputs import derived, size_name
from benchmarks.options import Options, run_alone
from benchmarks.processes import on_ranks
from benchmarks.report import Findings, Target, number, table

LABELS, GLOBAL_BATCH = 10, 256


def sorted_corpus(options: Options) -> tuple[Path, int]:
    """One file that holds label after label, and the number of samples of each."""
    texts = read_texts(options.data)

    def build(folder: Path) -> None:
        tails = [json.dumps({"text": text})[1:] + "\n" for text in texts]
        with (folder / "sorted.jsonl").open("w") as stream:
            for label in range(LABELS):
                stream.writelines(f'{{"label": {label}, {tail}' for tail in tails * options.copies)

    return derived(options.data, f"sorted-{options.copies}", build), len(texts) * options.copies


def labels_by_step(folder: Path, rank: int, ranks: int) -> list[list[int]]:
    batch_size = GLOBAL_BATCH // ranks
    return list(
        cd.load(folder, batch_size=batch_size, transform=itemgetter("label"), collate_fn=list)
    )


def mean_distance(batches: list[NDArray[np.int64]]) -> float:
    """Total variation from the true mix, over the full batches."""
    counts = [np.bincount(each, minlength=LABELS) for each in batches if len(each) == GLOBAL_BATCH]
    return float(np.abs(np.array(counts) / GLOBAL_BATCH - 1 / LABELS).sum(1).mean() / 2)


def measure(options: Options) -> Findings:
    folder, each = sorted_corpus(options)
    shuffled = np.random.default_rng(0).permutation(np.repeat(np.arange(LABELS), each))
    best = mean_distance(np.split(shuffled, range(GLOBAL_BATCH, len(shuffled), GLOBAL_BATCH)))
    distances, targets = {"a full shuffle": best}, []
    for ranks, name in ((1, "1 rank"), (8, "8 ranks")):
        steps = zip(*on_ranks(ranks, partial(labels_by_step, folder)), strict=True)
        batches = [np.concatenate(parts).astype(np.int64) for parts in steps]
        expect("Samples by label", np.bincount(np.concatenate(batches)).tolist(), [each] * LABELS)
        distances[f"chunkdata on {name}"] = distance = mean_distance(batches)
        measure = f"Distance of the label mix against a full shuffle, {name}"
        targets.append(Target(measure, distance / best, "x", 1.5, 1.1, True))
    note = (
        f"{size_name(options.data, LABELS * options.copies)} sorted into {LABELS} labels. The mean "
        f"total-variation distance of a global batch of {GLOBAL_BATCH} samples from the true mix."
    )
    rows = [(name, number(distance)) for name, distance in distances.items()]
    return Findings(f"{note}\n\n{table(['Order', 'Distance'], rows)}", targets, distances)


if __name__ == "__main__":
    run_alone(measure, __doc__)
