"""Pretraining from a local disk and from S3 in three formats, and what each rank downloads."""

import http.client
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import zstandard

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, Oracle, drain, expect, timed_epoch
from benchmarks.corpus import read_texts, write_jsonl
from benchmarks.inputs import derived, reference_ids, size_name
from benchmarks.options import Options, run_alone
from benchmarks.packing import text_task
from benchmarks.processes import Run, in_turn, on_ranks
from benchmarks.report import Findings, Target, ratio, runs_table, table

FORMATS = "jsonl", "jsonl.zst", "parquet"
FILES_PER_COPY, ROW_GROUP_ROWS, RANKS = 4, 1000, 4
DELAY_SECONDS = 0.03


def _write(data: Path, copies: int, folder: Path) -> None:
    import pyarrow.parquet

    texts = read_texts(data)
    for name in FORMATS:
        (folder / name).mkdir()
    for number in range(FILES_PER_COPY):
        rows = [{"text": text} for text in texts[number::FILES_PER_COPY]]
        plain, zst, parquet = paths = [folder / name / f"0-{number}.{name}" for name in FORMATS]
        write_jsonl(plain, rows)
        zst.write_bytes(zstandard.compress(plain.read_bytes()))
        columns = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(columns, parquet, row_group_size=ROW_GROUP_ROWS)
        for path in paths:
            for copy in range(1, copies):
                path.with_name(f"{copy}{path.name[1:]}").hardlink_to(path)


@contextmanager
def slow_s3(folder: Path) -> Iterator[int]:
    """Its port."""
    script = Path(__file__).with_name("slow_s3.py")
    command = [sys.executable, "-I", script, folder, str(DELAY_SECONDS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield int(server.stdout.readline())


def _loader(path: str, task: cd.Pretrain, port: int) -> cd.ChunkLoader:
    keys = {"access_key_id": "dummy", "secret_access_key": "dummy"}
    options = {"endpoint": f"http://127.0.0.1:{port}", **keys}
    return cd.load(path, task, batch_size=BATCH_SIZE, storage_options=options)


def epoch(path: str, port: int, oracle: Oracle) -> Run:
    import obstore  # noqa: F401 - before the clock starts
    import pyarrow.compute
    import pyarrow.parquet  # noqa: F401

    return timed_epoch(partial(_loader, path, text_task(), port), oracle)


def rank_download(name: str, port: int, rank: int, ranks: int) -> tuple[int, int]:
    """The sum of a rank's ids, and the bytes sent to it. The server counts those by bucket."""
    bucket = f"{name}-{rank}"
    id_sum = drain(partial(_loader, f"s3://{bucket}/{name}", text_task(), port)).id_sum
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", f"/{bucket}?sent")
        return id_sum, int(connection.getresponse().read())


def downloads(folder: Path, port: int, oracle: Oracle) -> list[float]:
    """What each rank downloads in an epoch, as a multiple of an equal share."""
    id_sums, sizes = zip(*on_ranks(RANKS, partial(rank_download, folder.name, port)), strict=True)
    expect("The sum of all ids", sum(id_sums), oracle.id_sum)
    return [size * RANKS / sum(path.stat().st_size for path in folder.iterdir()) for size in sizes]


def measure(options: Options) -> Findings:
    data, copies = options.data, options.copies
    folder = derived(data, f"{copies}-copies-in-formats", partial(_write, data, copies))
    oracle = Oracle(reference_ids(data), copies)
    with slow_s3(folder) as port:
        calls = {
            f"{name} from {place}": partial(epoch, f"{root}/{name}", port, oracle)
            for name in FORMATS
            for place, root in (("disk", folder), ("S3", "s3://speed"))
        }
        runs = in_turn(calls, options.repeats)
        shares = {name: downloads(folder / name, port, oracle) for name in ("jsonl", "parquet")}

    def against(ours: str, other: str) -> Target:
        return Target(f"Speed of {ours} against {other}", 100 * ratio(runs, [other], ours), "%", 70)

    targets = [against(f"{name} from disk", "jsonl from disk") for name in FORMATS[1:]]
    targets += [against(f"{name} from S3", f"{name} from disk") for name in FORMATS]
    most = max(map(max, shares.values()))
    targets.append(Target("A rank's downloads against an equal share", most, "x", 1.1, None, True))
    note = (
        f"{size_name(data, copies)} of JSONL in {copies * FILES_PER_COPY} files, from listing them "
        "to the last batch. S3 is a minimal server on loopback, on the same cores, that waits "
        f"{DELAY_SECONDS * 1000:.0f} ms before every reply."
    )
    speed = runs_table("Files", runs, speed="Million tokens a second")
    sent = table(
        [f"Downloads of {RANKS} ranks, against an equal share", "Mean", "Most"],
        (
            [name, f"{statistics.mean(each):.2f}x", f"{max(each):.2f}x"]
            for name, each in shares.items()
        ),
    )
    return Findings(f"{note}\n\n{speed}\n\n{sent}", targets, runs)


if __name__ == "__main__":
    run_alone(measure, __doc__)
