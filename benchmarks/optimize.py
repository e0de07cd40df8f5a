"""`optimize` against `litdata.optimize`, and `tokenize` against the stock tokenizer."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import chunkdata as cd
from benchmarks.cache import cached
from benchmarks.checks import expect
from benchmarks.inputs import EOS, gpt2, reference_ids, size_name
from benchmarks.optimize_work import draw_photos, features, photo
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task
from benchmarks.processes import Run, in_turn
from benchmarks.report import Findings, Target, ratio, runs_table

SETTINGS = {"chunk_bytes": "64MB", "num_workers": 2, "keep_data_ordered": True}
Function = Callable[[int], dict[str, Any]]


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> Run:
    start = time.perf_counter()
    function(*arguments, **options)
    seconds = time.perf_counter() - start
    return {"speed": 1 / seconds, "seconds": seconds}


def with_chunkdata(fn: Function, count: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        run = timed(cd.optimize, fn, list(range(count)), folder, progress=False, **SETTINGS)
        reader, numbers = cd.open_reader(folder), []
        for sample in chain.from_iterable(map(reader, range(len(reader)))):
            numbers.append(number := sample["id"])
            for key, value in fn(number).items() if number % 97 == 0 else ():
                expect(
                    f"{key} of sample {number} is whole", np.array_equal(sample[key], value), True
                )
    expect("The samples", numbers, list(range(count)))
    return run


def with_litdata(fn: Function, count: int) -> Run:
    import litdata

    with tempfile.TemporaryDirectory() as scratch:
        for variable in ("DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER"):
            os.environ[variable] = f"{scratch}/{variable}"
        run = timed(litdata.optimize, fn, list(range(count)), f"{scratch}/output", **SETTINGS)
        chunks = json.loads(Path(scratch, "output", "index.json").read_text())["chunks"]
    # It decodes images to tensors, or not, by what is installed: only count its samples.
    expect("The samples", sum(chunk["chunk_size"] for chunk in chunks), count)
    return run


def _stock_script(tokenizer: Tokenizer, data: Path, folder: str) -> None:
    """The usual script at its best: batches, on all cores, with no offsets."""
    with data.open("rb") as lines, Path(folder, "tokens.bin").open("wb") as tokens:
        while batch := list(islice(lines, 1000)):
            texts = [json.loads(line)["text"] for line in batch if line.strip()]
            rows = tokenizer.encode_batch_fast([text for text in texts if text])
            np.fromiter(chain.from_iterable([*row.ids, EOS] for row in rows), "<u2").tofile(tokens)


def tokenize(ours: bool, data: Path, reference: Path) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        if ours:
            run = timed(cd.tokenize, data, text_task(), folder, progress=False)
        else:
            tokenizer = Tokenizer.from_file(str(gpt2() / "tokenizer.json"))
            tokenizer.encode_special_tokens = True  # Literals stay text, as ours do.
            run = timed(_stock_script, tokenizer, data, folder)
        written = b"".join(file.read_bytes() for file in sorted(Path(folder).glob("*.bin")))
    expect("The tokens are the oracle's", written == reference.read_bytes(), True)
    return run


def measure(options: Options) -> Findings:
    findings = Findings(
        f"A time covers the whole call and the start of its workers ({SETTINGS['num_workers']} for "
        "`optimize`), but not loading a tokenizer."
    )

    def race(work: str, rival: str, reach: float, ours: Any, theirs: Any) -> None:
        runs = in_turn({"chunkdata": ours, rival: theirs}, options.fewer_repeats)
        findings.markdown += "\n\n" + runs_table(work, runs, seconds="Seconds")
        findings.targets.append(Target(f"{work} against {rival}", ratio(runs, [rival]), "x", reach))

    scale = 100 if options.quick else 1
    for title, *work in (
        ("samples of 2 KB", features, 100_000 // scale),
        ("JPEG images", partial(photo, str(cached("small-photos", draw_photos))), 3000 // scale),
    ):
        calls = partial(with_chunkdata, *work), partial(with_litdata, *work)
        race(f"`optimize` of {work[1]:,} {title}", "litdata", 1, *calls)
    inputs = options.data, reference_ids(options.data)
    calls = partial(tokenize, True, *inputs), partial(tokenize, False, *inputs)
    race(f"`tokenize` of {size_name(options.data)}", "tokenizers", 10, *calls)
    return findings


if __name__ == "__main__":
    run_alone(measure, __doc__)
