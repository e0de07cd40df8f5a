"""Records tests/fixtures/states_v2.json: `python -m tests.release.record_format_2`.

It only adds the cases that are missing. Once a release has written this format, none may change.
"""

import json
import shutil
import tempfile
import warnings
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import chunkdata as cd
from tests.release.corpus import STORED
from tests.release.runs import COUNTS, digest, released
from tests.support.changes import FIRST_ID, Shards, numbered_shards, pretrain, run

FIXTURE = STORED.with_name("states_v2.json")
PHASES = [
    {"tokens": 1000, "weights": {"a": 3, "b": 1}},
    {"tokens": 1500, "weights": {"a": 1, "b": 2}},
]


class Stage(NamedTuple):
    """A part of a run. `files` has the number of documents of each new file, or 0 to remove it."""

    steps: int
    ranks: int = 2
    files: tuple = ()
    seq_len: int = 16
    skip: int = 0


def small(path, stage, task=None, **options):
    task = pretrain(stage.seq_len, **task or {})
    return cd.open_dataset(path, task, chunk_bytes=900, cache_bytes=2500, **options)


def single(folder, stage, **options):
    return small(folder / "a", stage, **options)


def mixed(folder, stage, **options):
    return cd.CombinedDataset({name: small(folder / name, stage) for name in "ab"}, **options)


def compressed(folder, stage):
    if not (folder / "c").exists():
        shutil.copytree(STORED / "light-jsonl.gz", folder / "c")
        shutil.copytree(STORED / "light-parquet", folder / "c", dirs_exist_ok=True)
    return small(folder / "c", stage)


def default_sizes(folder, stage):
    if not (folder / "c.bin").exists():
        (np.arange(1_500_000) ** 2 % 5003).astype("<u2").tofile(folder / "c.bin")
    task = cd.Pretrain(None, 2048, eos_token_id=0)
    return cd.open_dataset(folder / "c.bin", task, dtype="uint16")


CHANGES = [
    Stage(5),
    Stage(3, 3, (("new.jsonl", 30), ("1.jsonl", 0)), skip=1),
    Stage(1, 1, (("2.jsonl", 25), ("more/new.npy", 20)), 24),
    Stage(1, 2, (), 12),
]
# The dataset, `streams`, and the stages up to the state.
CASES = {
    "by rank": (single, None, [Stage(7), Stage(3, 3)]),
    "streams": (single, 5, [Stage(7), Stage(3, 3)]),
    "compressed": (compressed, 3, [Stage(9)]),
    "default sizes": (default_sizes, 4, [Stage(1, skip=170)]),
    "mixture": (mixed, 4, [Stage(9)]),
    "cycling": (partial(mixed, cycle=True, weights=[1, 1], max_passes=2), None, [Stage(12)]),
    "phases": (partial(mixed, phases=PHASES), 4, [Stage(9), Stage(4, 3, skip=2)]),
    "adapted by rank": (single, None, CHANGES),
    "adapted streams": (partial(single, task={"packing": "best_fit"}), 3, CHANGES),
    "adapted in order": (partial(single, shuffle=False), 2, CHANGES),
    "adapted phases": (partial(mixed, phases=PHASES), 4, CHANGES),
    "just adapted": (single, 3, [*CHANGES[:2], CHANGES[2]._replace(steps=0)]),
}


def stages_of(case, folder):
    """Each stage with the function that makes its loader, once its files are in place."""
    dataset, streams, stages = CASES[case]
    shards = numbered_shards(folder / "a")
    Shards(folder / "b", 2 * FIRST_ID).write("0.jsonl", [7] * 30)
    for stage in stages:
        for name, count in stage.files:
            shards.write(name, [9] * count) if count else shards.remove(name)
        yield stage, lambda stage=stage: cd.ChunkLoader(dataset(folder, stage), 2, streams=streams)


def rest_of(make_loader, state):
    """On the ranks that saved the state, and on others."""
    found = []
    for ranks in (2, 3):
        rest = run(make_loader, state, ranks=ranks)
        batches = [released(batch) for step in rest.steps for batch in step]
        stats = {name: getattr(rest.stats, name) for name in COUNTS}
        found.append({"steps": len(rest.steps), "rows": digest(batches), "stats": stats})
    return found


def iterator_of(folder):
    return iter(small(numbered_shards(folder).folder, Stage(0)))


def record(case, folder):
    if case == "iterator":
        rows = iterator_of(folder)
        list(islice(rows, 41))
        return {"state": rows.state_dict(), "rest": digest(list(map(released, rows)))}
    state = None
    for stage, make_loader in stages_of(case, folder):
        found = run(make_loader, state, stage.steps, stage.ranks, stage.skip, adapt=True)
        state = found.states[-1]
    return {"state": state, "rest": rest_of(make_loader, state)}


if __name__ == "__main__":
    warnings.simplefilter("ignore", cd.ChunkDataWarning)
    stored = json.loads(FIXTURE.read_text()) if FIXTURE.exists() else {}
    for case in [each for each in [*CASES, "iterator"] if each not in stored]:
        with tempfile.TemporaryDirectory() as folder:
            stored[case] = record(case, Path(folder))
    lines = (f"{json.dumps(case)}: {json.dumps(each)}" for case, each in stored.items())
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
