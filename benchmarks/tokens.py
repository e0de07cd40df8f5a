"""Token files to shuffled, packed batches."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from benchmarks.checks import BATCH_SIZE, SEQ_LEN, Oracle, timed_epoch
from benchmarks.inputs import EOS, derived, reference_ids
from benchmarks.options import Options, run_alone
from benchmarks.packing import Tensors, packed, tensors_of, token_loader
from benchmarks.peers import PIPELINES
from benchmarks.processes import Run, fresh, in_turn
from benchmarks.report import Findings, against, runs_table, speeds


def token_files(options: Options) -> tuple[list[Path], Oracle]:
    """Equal files of whole batches, since litdata leaves out what does not fill a row."""
    count = 8 * options.copies

    def build(folder: Path) -> None:
        ids = np.fromfile(reference_ids(options.data), np.uint16)
        ids = ids[: len(ids) - len(ids) % (BATCH_SIZE * SEQ_LEN)]
        ids[-1] = EOS
        for number in range(count):
            ids.tofile(folder / f"{number:02}.bin")

    files = sorted(derived(options.data, f"tokens-{count}", build).iterdir())
    return files, Oracle(files[0], count)


def _read_tokens(path: str) -> Iterator[NDArray[np.uint16]]:
    yield from np.fromfile(path, np.uint16).reshape(-1, BATCH_SIZE * SEQ_LEN)


def _convert(files: list[Path], folder: Path) -> None:
    from litdata import TokensLoader, optimize

    inputs = list(map(str, files))
    settings = {"chunk_bytes": "64MB", "item_loader": TokensLoader(), "num_workers": 1}
    optimize(_read_tokens, inputs, str(folder), **settings)


def converted(options: Options) -> Path:
    files, _ = token_files(options)
    name = f"litdata-tokens-{len(files)}"
    return derived(options.data, name, lambda folder: fresh(partial(_convert, files, folder)))


def with_chunkdata(files: list[Path], oracle: Oracle) -> Run:
    return timed_epoch(lambda: token_loader(files), oracle)


def _all_tensors(rows: list[NDArray[Any]]) -> Tensors:
    return tensors_of(np.concatenate(rows))


def _ids_only(rows: list[NDArray[Any]]) -> Tensors:
    return {"input_ids": torch.from_numpy(np.array(rows, np.int64))}


def _one_run(rows: list[NDArray[Any]]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(rows))


def with_litdata(folder: Path, oracle: Oracle, workers: int, collate: Any = _all_tensors) -> Run:
    from litdata import StreamingDataset, TokensLoader

    def batches() -> Iterable[Tensors]:
        rows = StreamingDataset(str(folder), item_loader=TokensLoader(SEQ_LEN), shuffle=True)
        # The stock DataLoader spares it the bookkeeping of its own, which can resume.
        if not workers:
            return DataLoader(rows, BATCH_SIZE, collate_fn=collate)
        # A hop between processes is dear, so workers send many rows at once, as bare ids.
        runs = DataLoader(rows, 64 * BATCH_SIZE, num_workers=workers, collate_fn=_one_run)
        return packed(run.numpy() for run in runs)

    return timed_epoch(batches, oracle)


def with_pipeline(folder: Path, oracle: Oracle, collate: Any = _all_tensors, **how: Any) -> Run:
    from litdata import Pipeline, TokensLoader

    def batches() -> Iterable[Tensors]:
        rows = Pipeline.from_path(str(folder), item_loader=TokensLoader(SEQ_LEN), **how)
        return rows.batch(BATCH_SIZE, collate_fn=collate)

    return timed_epoch(batches, oracle)


def measure(options: Options) -> Findings:
    files, oracle = token_files(options)
    folder = converted(options)
    litdata, pipeline = (
        partial(with_litdata, folder, oracle),
        partial(with_pipeline, folder, oracle),
    )
    same = {
        "litdata TokensLoader": partial(litdata, 0),
        "litdata, 2 workers": partial(litdata, 2),
        **{name: partial(pipeline, **how) for name, how in PIPELINES.items()},
    }
    bare = {
        "litdata, input_ids only": partial(litdata, 0, _ids_only),
        "litdata Pipeline, 1 lane, input_ids only": partial(pipeline, _ids_only, num_lanes=1),
    }
    calls = {"chunkdata": partial(with_chunkdata, files, oracle), **same, **bare}
    runs = in_turn(calls, options.repeats)
    note = (
        f"{oracle.tokens / 1e6:.0f} million uint16 tokens in the page cache. litdata reads its own "
        "format, and the conversion is not timed. NumPy code adds its labels, positions and "
        "segments. A Pipeline of one lane cannot resume on several ranks."
    )
    table = runs_table("Loader", runs, speed="Million tokens a second", first="First batch, s")
    targets = [
        against("Token files against litdata's best setting", runs, same, "x", 2.5, 4),
        against("Token files against litdata's bare ids", runs, bare, "x", 1.2, 2),
    ]
    panels = {"Token files, million tokens a second": speeds(runs)}
    return Findings(f"{note}\n\n{table}", targets, runs, panels)


if __name__ == "__main__":
    run_alone(measure, __doc__)
