"""Ten million chunks on 1,024 simulated ranks: the state's size, planning time, and messages."""

import io
import itertools
import json
import pickle
import statistics
import time
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from chunkdata.shuffling.places import Window

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, SEQ_LEN, expect
from benchmarks.options import Options, run_alone
from benchmarks.processes import Run, fresh
from benchmarks.report import Findings, Target, median, runs_table
from chunkdata.loader.ranks import Transport

CHUNKS, DOCUMENTS, LENGTH = 10_000_000, 100, 500
# Only upwards: on fewer ranks, rank 0 would take over windows that a mirror only claimed to open.
JOBS = {"start on 1,000": 1000, "resize to 1,024": 1024, "resume on 1,024": 1024}


class ManyChunks(cd.ChunkDataReader):
    """A document repeats its own number, which starts at 1."""

    def __len__(self) -> int:
        return CHUNKS

    def __call__(self, index: int) -> list[np.ndarray]:
        return list(np.repeat(index * DOCUMENTS + np.arange(1, DOCUMENTS + 1)[:, None], LENGTH, 1))


class _AsRank(pickle.Pickler):
    shift = 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Window):
            return Window, tuple(value._replace(lane=value.lane + self.shift))
        return NotImplemented


class Mirror(Transport):
    """Rank 0 is real. Every other rank says what it says, but about its own windows."""

    rank = 0

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.sizes: list[int] = []
        self.pretending = 0.0  # seconds that real ranks would spend themselves

    def gather(self, message: Any) -> list[Any]:
        start = time.perf_counter()
        parcels = [self._pickled(message, rank) for rank in range(self.ranks)]
        self.pretending += time.perf_counter() - start
        self.sizes.append(max(map(len, parcels)))
        return list(map(pickle.loads, parcels))

    def swap(self, outgoing: Mapping[int, bytes], senders: Collection[int]) -> dict[int, bytes]:
        raise RuntimeError("Ranks with equal shares should hand nothing over.")

    @staticmethod
    def _pickled(message: Any, rank: int) -> bytes:
        pickler = _AsRank(buffer := io.BytesIO())
        pickler.shift = rank
        pickler.dump(message)
        return buffer.getvalue()


def job(ranks: int, steps: int, state: Any) -> tuple[Run, Any, Counter[int]]:
    mirror, seen = Mirror(ranks), Counter[int]()
    start = time.perf_counter()
    with cd.load(
        ManyChunks(), cd.Pretrain(None, SEQ_LEN, eos_token_id=0), batch_size=BATCH_SIZE
    ) as loader:
        loader._connection.transport = mirror
        if state:
            loader.load_state_dict(state)
        iterator = iter(loader)
        batches = [next(iterator)]
        first = time.perf_counter() - start - mirror.pretending
        batches += itertools.islice(iterator, steps - 1)
        rest = time.perf_counter() - start - mirror.pretending - first
        sizes = list(mirror.sizes)
    saving = time.perf_counter()
    state = loader.state_dict()
    saving = time.perf_counter() - saving
    for batch in batches:
        numbers, counts = np.unique(batch["input_ids"].numpy(), return_counts=True)
        seen.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
    del seen[0]
    run = {"first": first, "step": 1000 * rest / steps, "saving": 1000 * saving, "sizes": sizes}
    run |= {"state": len(json.dumps(state)) / 1000, "exchanges": len(sizes) / steps}
    return run | {"mean": statistics.mean(sizes), "largest": max(sizes)}, state, seen


def measure(options: Options) -> Findings:
    steps = 20 if options.quick else 300
    runs: dict[str, list[Run]] = {name: [] for name in JOBS}
    for _ in range(options.fewer_repeats):
        state, seen = None, Counter[int]()
        for name, ranks in JOBS.items():
            run, state, more = fresh(partial(job, ranks, steps, state))
            runs[name].append(run)
            seen += more
        expect("The most tokens of one document, over all jobs", max(seen.values()), LENGTH)
        expect("The step in the last state", state["step"], steps * len(JOBS))
    first, size = (max(median(each, key) for each in runs.values()) for key in ("first", "state"))
    targets = [
        Target("State at 1,024 ranks and 10 million chunks", size, " kB", 1000, None, True),
        Target("Planning a rank there, up to the first batch", first, " s", 2, None, True),
    ]
    note = (
        f"A chain of jobs of {steps} steps over {CHUNKS:,} chunks. One rank is real, and the "
        "others mirror its messages, so times hold its reading, unpickling and planning but no "
        "network. An exchange gathers one pickled message from every rank; the counts include the "
        "start and the look-ahead."
    )
    times = {"first": "First batch, s", "step": "A step, ms", "saving": "state_dict(), ms"}
    messages = {"exchanges": "Exchanges a step", "mean": "Mean message, B", "largest": "Largest, B"}
    table = runs_table("Job", runs, **times, state="State, kB", **messages)
    return Findings(f"{note}\n\n{table}", targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
