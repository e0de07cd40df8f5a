"""Where the CPU time of an epoch goes."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import jsonl, mixing, tokens
from benchmarks.checks import Oracle
from benchmarks.inputs import reference_ids, repeated
from benchmarks.options import Options, run_alone
from benchmarks.processes import Run, in_turn
from benchmarks.report import Findings, median, number, table
from chunkdata.loader import rounds
from chunkdata.loader.batches import Assembler, Batches
from chunkdata.loader.holdings import Holdings
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.run import Run as Iteration
from chunkdata.readers.formats.json_values import JsonDecoder
from chunkdata.stream.builder import Builder
from chunkdata.stream.feed import Feed
from chunkdata.stream.window import Window
from chunkdata.tokenizing.backends import FastBackend

READING, BUILDING = "Reading and shuffling records", "Packing and shuffling rows"
WITHIN_BUILDING = "Parsing JSON", "Tokenizing"
STAGES = [
    (READING, Window, "open"),
    (READING, Window, "next_fill"),
    (READING, Window, "jobs"),
    (WITHIN_BUILDING[0], JsonDecoder, "decode_clean"),
    (WITHIN_BUILDING[1], FastBackend, "encode"),
    (BUILDING, Builder, "build"),
    ("Planning, and the ledger", rounds, "_plan"),
    ("Planning, and the ledger", Ledger, "after"),
    ("Preparing a round's indices", Holdings, "take"),
    ("Preparing a round's indices", Assembler, "assemble"),
    ("Making the tensors", Batches, "__getitem__"),
]


def profiled(epoch: Callable[..., Run], *inputs: Any) -> Run:
    """Nanoseconds a token. The last input is the oracle."""
    spent: list[tuple[str, float]] = []
    clock: list[float] = []

    def wrap(owner: object, method: str, note: Callable[[float], None]) -> None:
        function = getattr(owner, method)

        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                note(time.thread_time() - start)

        setattr(owner, method, timed)

    for stage, owner, method in STAGES:
        wrap(owner, method, lambda seconds, stage=stage: spent.append((stage, seconds)))

    def note_start(_: float) -> None:
        if not clock:
            spent.clear()  # what loading the tokenizer did
            clock.append(time.process_time())

    wrap(Feed, "ask", note_start)
    wrap(Iteration, "stop", lambda _: clock.append(time.process_time()))
    wall = epoch(*inputs)["seconds"]
    seconds = Counter[str]()
    for stage, each in spent:
        seconds[stage] += each
    seconds[BUILDING] -= sum(seconds[stage] for stage in WITHIN_BUILDING)
    run = {stage: seconds[stage] for stage, _, _ in STAGES}
    cpu = clock[-1] - clock[0]
    run["Freeing, the loop's own check, and the rest"] = cpu - seconds.total()
    run |= {"All CPU time": cpu, "Wall time": wall}
    return {stage: each * 1e9 / inputs[-1].tokens for stage, each in run.items()}


def measure(options: Options) -> Findings:
    data, ids, copies = options.data, reference_ids(options.data), 2 * options.copies
    shards = repeated(data, 1, files=jsonl.SHARDS), Oracle(ids)
    sources = repeated(data, copies, files=mixing.SOURCES), Oracle(ids, copies)
    calls = {
        "Raw JSONL": partial(profiled, jsonl.with_chunkdata, *shards),
        "Token files": partial(profiled, tokens.with_chunkdata, *tokens.token_files(options)),
        "One source": partial(profiled, mixing.epoch, False, *sources),
        f"{mixing.SOURCES} sources": partial(profiled, mixing.epoch, True, *sources),
    }
    runs = in_turn(calls, options.fewer_repeats)
    rows = [
        [stage, *(number(median(each, stage)) for each in runs.values())]
        for stage in runs["Raw JSONL"][0]
    ]
    note = "CPU time in nanoseconds a token, from `time.thread_time()` around each stage."
    return Findings(f"{note}\n\n{table(['Stage', *runs], rows)}", runs=runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
