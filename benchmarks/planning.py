"""Ten million chunks on 1,024 simulated ranks: the state's size, planning time, and messages."""

import itertools
import json
import pickle
import statistics
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from msgspec import structs

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, SEQ_LEN, expect
from benchmarks.options import Options, run_alone
from benchmarks.processes import Run, fresh
from benchmarks.report import Findings, Target, median, runs_table
from chunkdata.data.mixing import blend_of
from chunkdata.loader.ledger import STEP_TOTALS, Course, Ledger, Plan
from chunkdata.loader.loader import engine_of
from chunkdata.loader.passes import Pass
from chunkdata.loader.plan import plan_steps
from chunkdata.loader.ranks import Transport
from chunkdata.loader.rules import Rules
from chunkdata.loader.sequence import Supply
from chunkdata.stream.geometry import StreamCount
from chunkdata.stream.position import Mark, Position
from chunkdata.stream.source import Part

CHUNKS, DOCUMENTS, LENGTH = 10_000_000, 100, 500
RANKS, JOBS = 1024, ("start", "resume")
STREAMS, CHUNK_ROWS, CHUNK_SPREAD, ROUND_STEPS = 1024, 140, 0.25, 32


class ManyChunks(cd.ChunkDataReader):
    """A document repeats its own number, which starts at 1."""

    def __len__(self) -> int:
        return CHUNKS

    def __call__(self, index: int) -> list[np.ndarray]:
        return list(np.repeat(index * DOCUMENTS + np.arange(1, DOCUMENTS + 1)[:, None], LENGTH, 1))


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
        if isinstance(offers := message[1], list):
            message = (
                None,
                [
                    (rank, [_in_seat(mark, rank) for mark in marks], *rest)
                    for _, marks, *rest in offers
                ],
            )
        return pickle.dumps(message)


def _in_seat(mark: Mark, shift: int) -> Mark:
    at = structs.replace(mark.position, seat=mark.position.seat + shift)
    return structs.replace(mark, position=at)


def job(steps: int, state: Any) -> tuple[Run, Any, Counter[int]]:
    mirror, seen = Mirror(RANKS), Counter[int]()
    start = time.perf_counter()
    task = cd.Pretrain(None, SEQ_LEN, eos_token_id=0, id_rows="documents")
    # With room for a stream on every rank.
    with cd.load(ManyChunks(), task, batch_size=BATCH_SIZE, cache_samples=25_000) as loader:
        engine_of(loader).connection.transport = mirror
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


def plan_alone(ranks: int, chunks: int) -> Run:
    """An epoch of the real plan and ledger, on streams whose blocks are only numbers of rows."""
    dataset = cd.open_dataset(ManyChunks())
    rules = Rules(blend_of(dataset), ranks, BATCH_SIZE, 1, False, StreamCount(STREAMS))
    part = Part(STREAMS)
    rows = np.random.default_rng(0).lognormal(np.log(CHUNK_ROWS), CHUNK_SPREAD, (STREAMS, chunks))
    rows, opened = rows.astype(np.int64), np.zeros(STREAMS, np.int64)
    own = replace(Pass().with_parts([(part, part.unopened())]), offered=((),) * STREAMS)
    ledger = replace(Ledger.fresh(1, 0), passes={(0, 0): own}, shape=(ranks, BATCH_SIZE, 1))
    held, holders = np.zeros(STREAMS, np.int64), np.arange(STREAMS) % ranks
    seconds, handed_over, delivered = 0.0, 0, 0
    while not ledger.finished:
        offered = list(ledger.passes[0, 0].offered)
        wanted = 2 + ROUND_STEPS * BATCH_SIZE * ranks // max(1, int((opened < chunks).sum()))
        while len(short := np.flatnonzero((held < wanted) & (opened < chunks))):
            for stream, first in zip(short.tolist(), opened[short].tolist(), strict=True):
                offered[stream] += (
                    Mark(
                        Position(0, stream, first, 1),
                        is_last_fill=True,
                        end=int(rows[stream, first]),
                    ),
                )
            held[short] += rows[short, opened[short]]
            opened[short] += 1
        ledger = replace(
            ledger, passes={(0, 0): replace(ledger.passes[0, 0], offered=tuple(offered))}
        )
        supply = Supply({(0, 0): slice(0, STREAMS)}, held, opened == chunks, holders)
        start = time.perf_counter()
        plan = plan_steps(rules, ledger, supply, ROUND_STEPS)
        assert isinstance(plan, Plan)
        steps = len(plan.makers)
        nothing = np.zeros((steps, 1, STEP_TOTALS), np.int64)
        ledger = ledger.after(Course(plan, nothing, nothing[:, 0, 0], SEQ_LEN), steps)
        seconds += time.perf_counter() - start
        held -= np.bincount(plan.streams, minlength=STREAMS)
        delivered += len(plan.streams)
        handed_over += int((holders[plan.streams] != plan.ranks).sum())
    expect("The rows planned", delivered, int(rows.sum()))
    return {"step": 1000 * seconds / ledger.step, "handed": 100 * handed_over / delivered}


def measure(options: Options) -> Findings:
    steps = 20 if options.quick else 300
    runs: dict[str, list[Run]] = {name: [] for name in JOBS}
    for _ in range(options.fewer_repeats):
        state, seen = None, Counter[int]()
        for name in JOBS:
            run, state, more = fresh(partial(job, steps, state))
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
        f"Two jobs of {steps} steps on {RANKS:,} ranks, over {CHUNKS:,} chunks. "
        "One rank is real, and the "
        "others mirror its messages, so times hold its reading, unpickling and planning but no "
        "network. An exchange gathers one pickled message from every rank; the counts include the "
        "start and the look-ahead."
    )
    times = {"first": "First batch, s", "step": "A step, ms", "saving": "state_dict(), ms"}
    messages = {"exchanges": "Exchanges a step", "mean": "Mean message, B", "largest": "Largest, B"}
    table = runs_table("Job", runs, **times, state="State, kB", **messages)
    sizes = (10, 20) if options.quick else (100, 500)
    simulated = {
        f"{ranks:,} ranks, {chunks} blocks a stream": [plan_alone(ranks, chunks)]
        for ranks, chunks in ((1024, sizes[0]), (1024, sizes[1]), (256, sizes[1]))
    }
    short, long, _ = (each[0] for each in simulated.values())
    targets += [
        Target(
            "Planning a step of 1,024 streams",
            max(short["step"], long["step"]),
            " ms",
            1,
            None,
            True,
        ),
        Target(
            f"Rows handed over, {sizes[0]} blocks a stream", short["handed"], "%", 1, None, True
        ),
        Target(f"Rows handed over, {sizes[1]} blocks a stream", long["handed"], "%", 1, None, True),
    ]
    sequence = (
        f"With {STREAMS:,} streams, a whole epoch of the plan and the ledger alone. A block is "
        f"about {CHUNK_ROWS} rows (1.3 MB of text), give or take {CHUNK_SPREAD:.0%}. Rows change "
        "hands only once the first streams have ended, so their share falls as the corpus grows."
    )
    second = runs_table(
        "Streams on", simulated, step="Planning a step, ms", handed="Handed over, %"
    )
    return Findings(f"{note}\n\n{table}\n\n{sequence}\n\n{second}", targets, runs | simulated)


if __name__ == "__main__":
    run_alone(measure, __doc__)
