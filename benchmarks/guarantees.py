"""What each loader repeats and loses on real ranks, in an epoch and after a resume on fewer."""

import itertools
import multiprocessing
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import DistributedSampler

import chunkdata as cd
from benchmarks.cache import cached
from benchmarks.checks import expect
from benchmarks.corpus import write_jsonl
from benchmarks.options import Options, run_alone
from benchmarks.peers import import_mosaic
from benchmarks.processes import RunFailed, fresh, on_ranks
from benchmarks.report import Findings, table

FILE_SIZES = 500, 250, 130, 70, 40, 10, 3
SAMPLES, RANKS, RESUMED_RANKS, WORKERS, BATCH_SIZE = sum(FILE_SIZES), 3, 2, 2, 4
STOP_AT = 37  # no multiple of the workers, where faults would hide
Steps = list[list[int]]


class Setting(NamedTuple):
    folder: Path
    scratch: Path
    rank: int
    ranks: int


def _chunkdata(at: Setting) -> Any:
    multiprocessing.set_forkserver_preload(["chunkdata"])
    workers = {"num_workers": WORKERS, "start_method": "forkserver"}
    return cd.load(at.folder / "jsonl", batch_size=BATCH_SIZE, **workers)


def _sampler(at: Setting) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows: Any = [{"id": number} for number in range(SAMPLES)]
    return StatefulDataLoader(
        rows, BATCH_SIZE, sampler=DistributedSampler(rows), num_workers=WORKERS
    )


def _datasets(at: Setting) -> Any:
    from datasets import load_dataset
    from datasets.distributed import split_dataset_by_node
    from torchdata.stateful_dataloader import StatefulDataLoader

    files = sorted(map(str, (at.folder / "jsonl").iterdir()))
    rows = load_dataset("json", data_files=files, split="train", streaming=True)
    share = split_dataset_by_node(rows, at.rank, at.ranks)
    return StatefulDataLoader(share, BATCH_SIZE, num_workers=WORKERS)


def _litdata(at: Setting, drop_last: bool | None = None) -> Any:
    from litdata import StreamingDataLoader, StreamingDataset

    rows = StreamingDataset(str(at.folder / "litdata"), shuffle=True, drop_last=drop_last)
    return StreamingDataLoader(rows, batch_size=BATCH_SIZE, num_workers=WORKERS)


def _pipeline(at: Setting, lanes: int = RANKS * RESUMED_RANKS, drop_last: bool = False) -> Any:
    """Its steps are nearest to equal with small chunks, and lanes that both rank counts divide."""
    from litdata import Pipeline

    rows = Pipeline.from_path(str(at.folder / "litdata-small"), num_lanes=lanes)
    return rows.batch(BATCH_SIZE, drop_last=drop_last)


def _mosaic(at: Setting) -> Any:
    streaming = import_mosaic()
    local = str(at.folder / "mosaic")
    rows = streaming.StreamingDataset(local=local, shuffle=True, batch_size=BATCH_SIZE)
    return streaming.StreamingDataLoader(rows, batch_size=BATCH_SIZE, num_workers=WORKERS)


class _Zephon:
    def __init__(self, at: Setting) -> None:
        from zephon import Pipeline
        from zephon.io import Dataset
        from zephon.work import StaticMixtureWorkSource

        source = StaticMixtureWorkSource(
            [Dataset.from_path("ids", str(at.folder / "jsonl"))],
            {"ids": 1.0},
            chunk_size=BATCH_SIZE,  # Its default would give the whole of this corpus to one rank.
            shuffle_within_shard=True,
            exhausted_policy="redistribute",
        )
        self._pipeline = Pipeline(source).batch(BATCH_SIZE, drop_last=False)
        self._pipeline.options(
            world_size=at.ranks,
            global_rank=at.rank,
            canonical_replicas=RANKS * RESUMED_RANKS,  # Both rank counts must divide it.
            aggregate_dir=str(at.scratch),
        )
        self.state_dict, self.load_state_dict = self._pipeline.checkpoint, self._pipeline.restore

    def __iter__(self) -> Iterator[dict[str, list[int]]]:
        for batch in self._pipeline:
            yield {"id": [record.payload["id"] for record in batch.records]}


LOADERS: dict[str, Callable[[Setting], Any]] = {
    "chunkdata": _chunkdata,
    "DistributedSampler + StatefulDataLoader": _sampler,
    "datasets streaming, unshuffled": _datasets,
    "litdata": _litdata,
    "litdata, drop_last=False": partial(_litdata, drop_last=False),
    "litdata Pipeline": _pipeline,
    "litdata Pipeline, drop_last=True": partial(_pipeline, drop_last=True),
    "Mosaic": _mosaic,
    "Zephon": _Zephon,
}


def _rows_of(file: int) -> Iterator[dict[str, int]]:
    first = sum(FILE_SIZES[:file])
    yield from ({"id": number} for number in range(first, first + FILE_SIZES[file]))


def _write(folder: Path) -> None:
    from litdata import optimize

    files = list(range(len(FILE_SIZES)))
    (folder / "jsonl").mkdir()
    for file in files:
        write_jsonl(folder / "jsonl" / f"{file}.jsonl", _rows_of(file))
    for name, size in {"litdata": 100, "litdata-small": BATCH_SIZE}.items():
        optimize(_rows_of, files, str(folder / name), chunk_size=size, num_workers=1)
    with import_mosaic().MDSWriter(out=str(folder / "mosaic"), columns={"id": "int"}) as writer:
        for row in itertools.chain(*map(_rows_of, files)):
            writer.write(row)


def _ids(batches: Iterable[Any]) -> Steps:
    return [list(map(int, batch["id"])) if len(batch) else [] for batch in batches]


def first_job(name: str, folder: Path, scratch: Path, rank: int, ranks: int) -> tuple[Any, ...]:
    """A whole epoch; then, from a new loader, the steps up to a checkpoint, and that."""
    setting = Setting(folder, scratch, rank, ranks)
    epoch = _ids(LOADERS[name](setting))
    dist.barrier()
    loader = LOADERS[name](setting)
    batches = iter(loader)
    before = _ids(itertools.islice(batches, STOP_AT))
    return epoch, before, loader.state_dict()


def second_job(name: str, folder: Path, scratch: Path, states: Any, rank: int, ranks: int) -> Steps:
    loader = LOADERS[name](Setting(folder, scratch, rank, ranks))
    merge = getattr(loader, "merge_state_dicts", None)
    loader.load_state_dict(merge(states) if merge else states[rank])
    return _ids(loader)


def repeated_and_lost(ranks: Iterable[Steps]) -> tuple[int, int]:
    seen = Counter(number for steps in ranks for step in steps for number in step)
    return seen.total() - len(seen), len(set(range(SAMPLES)) - set(seen))


def _cells(ranks: list[Steps], earlier: Iterable[Steps] = ()) -> list[str]:
    steps = list(map(len, ranks))
    hang = "" if len(set(steps)) == 1 else " (unequal)"
    return [
        "{}/{}".format(*repeated_and_lost([*earlier, *ranks])),
        "/".join(map(str, steps)) + hang,
    ]


def row_of(name: str, folder: Path) -> list[str]:
    print(f"  {name}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        places = folder, Path(scratch)
        epochs, before, states = zip(
            *on_ranks(RANKS, partial(first_job, name, *places)), strict=True
        )
        try:
            after = _cells(
                on_ranks(RESUMED_RANKS, partial(second_job, name, *places, states)), before
            )
        except RunFailed as failure:
            print(failure, file=sys.stderr)
            after = [f"raises `{str(failure).strip().splitlines()[-1][:120]}`", ""]
    return [*_cells(list(epochs)), *after]


def measure(options: Options) -> Findings:
    folder = cached("ids-in-each-format", lambda folder: fresh(partial(_write, folder)))
    rows = {name: row_of(name, folder) for name in LOADERS}
    fewest = -(-SAMPLES // (RANKS * BATCH_SIZE))
    rest = -(-(SAMPLES - STOP_AT * RANKS * BATCH_SIZE) // (RESUMED_RANKS * BATCH_SIZE))
    promised = ["0/0", f"{fewest}/{fewest}/{fewest}", "0/0", f"{rest}/{rest}"]
    expect("chunkdata's promises", rows["chunkdata"], promised)
    note = (
        f"{SAMPLES:,} samples in files of {'/'.join(map(str, FILE_SIZES))}; {RANKS} ranks, "
        f"{WORKERS} workers (Zephon and Pipeline: their own way), batches of {BATCH_SIZE}. The "
        f"resume is after step {STOP_AT}, on {RESUMED_RANKS} ranks, each with the state that its "
        f"number saved. Pipeline gets all states, merged, and has {RANKS * RESUMED_RANKS} lanes "
        "and chunks of one batch. Unequal steps hang DDP."
    )
    head = "Loader", "Epoch: repeated/lost", "Steps a rank", "Resume: repeated/lost", "Steps a rank"
    markdown = table(head, ([name, *cells] for name, cells in rows.items()))
    return Findings(f"{note}\n\n{markdown}", runs=rows)


if __name__ == "__main__":
    run_alone(measure, __doc__)
