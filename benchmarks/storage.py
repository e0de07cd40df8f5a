"""Pretrain with GPT-2 from local disk and from S3, in three formats, and what each rank downloads.

python -m benchmarks.storage [--data FILE.jsonl] [--repeats N] [--quick]
"""

import argparse
import http.client
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers
import zstandard
from huggingface_hub import hf_hub_download

import chunkdata as cd
from benchmarks.cache import cached
from benchmarks.corpus import default_corpus, read_texts, write_jsonl
from chunkdata.common.digests import digest
from tests.support.ranks import on_loaders

TOKENIZER = "openai-community/gpt2"
DELAY = 0.03
FORMATS = ("jsonl", "jsonl.zst", "parquet")
# The corpus is repeated, so that the first requests do not dominate an epoch.
COPIES, FILES_PER_COPY = 3, 4
ROW_GROUP_ROWS = 1000
RANKS = 4


def write_formats(texts: list[str], folder: Path) -> None:
    for name in FORMATS:
        (folder / name).mkdir()
    for number in range(FILES_PER_COPY):
        rows = [{"text": text} for text in texts[number::FILES_PER_COPY]]
        plain, zst, parquet = paths = [folder / name / f"0-{number}.{name}" for name in FORMATS]
        write_jsonl(plain, rows)
        zst.write_bytes(zstandard.compress(plain.read_bytes()))
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, parquet, row_group_size=ROW_GROUP_ROWS)
        for path in paths:
            for copy in range(1, COPIES):
                path.with_name(f"{copy}{path.name[1:]}").hardlink_to(path)


def expected_counts(texts: list[str]) -> np.ndarray:
    """How often each id occurs in an epoch, by the reference tokenizer."""

    def count(folder: Path) -> None:
        tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))
        tokenizer.encode_special_tokens = True
        counts = np.zeros(tokenizer.get_vocab_size(), np.int64)
        counts[tokenizer.token_to_id("<|endoftext|>")] = len(texts)
        for start in range(0, len(texts), 1000):
            for encoding in tokenizer.encode_batch_fast(texts[start : start + 1000]):
                np.add.at(counts, encoding.ids, 1)
        np.save(folder / "counts.npy", counts)

    return COPIES * np.load(cached(f"gpt2-counts-{digest(texts)}", count) / "counts.npy")


@contextmanager
def slow_s3(folder: Path) -> Iterator[int]:
    """Its port."""
    command = [sys.executable, "-I", Path(__file__).with_name("slow_s3.py"), folder, str(DELAY)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield int(server.stdout.readline())


def bytes_sent(port: int, bucket: str) -> int:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", f"/{bucket}?sent")
        return int(connection.getresponse().read())


class Runs:
    def __init__(self, folder: Path, port: int, expected: np.ndarray) -> None:
        self.folder, self.port, self.expected = folder, port, expected
        self.task = cd.Pretrain(TOKENIZER, 2048)

    def loader(self, path: str) -> cd.ChunkLoader:
        keys = {"access_key_id": "dummy", "secret_access_key": "dummy"}
        options = {"endpoint": f"http://127.0.0.1:{self.port}", **keys}
        return cd.load(path, self.task, batch_size=8, storage_options=options)

    def check(self, path: str, batches: list[tuple[np.ndarray, np.ndarray]]) -> None:
        counts = np.zeros_like(self.expected)
        for ids, real in batches:
            counts += np.bincount(ids[real], minlength=len(counts))
        if not np.array_equal(counts, self.expected):
            sys.exit(f"{path}: the tokens delivered are not those of the corpus.")

    def speed(self, path: str) -> float:
        """Million tokens a second, from listing the files to the last batch."""
        start = time.perf_counter()
        with self.loader(path) as loader:
            batches = drain(loader)
        seconds = time.perf_counter() - start
        self.check(path, batches)
        return self.expected.sum() / seconds / 1e6

    def downloads(self, name: str) -> list[float]:
        """What each rank downloads in an epoch, as a multiple of an equal share."""
        buckets = [f"{name}-{rank}" for rank in range(RANKS)]
        results = on_loaders([self.loader(f"s3://{bucket}/{name}") for bucket in buckets], drain)
        self.check(name, [batch for batches in results for batch in batches])
        share = sum(path.stat().st_size for path in (self.folder / name).iterdir()) / RANKS
        return [bytes_sent(self.port, bucket) / share for bucket in buckets]


def drain(loader: cd.ChunkLoader) -> list[tuple[np.ndarray, np.ndarray]]:
    """Keeps just enough of each batch to check it after the clock has stopped."""
    return [
        (batch["input_ids"].numpy().astype(np.uint16), batch["segment_ids"].numpy() > 0)
        for batch in loader
    ]


def report(runs: Runs, repeats: int) -> None:
    runs.speed(str(runs.folder / "jsonl"))  # warms the tokenizer's cache for all alike
    speeds = defaultdict(list)
    for _ in range(repeats):
        for name in FORMATS:
            speeds[name, "disk"].append(runs.speed(str(runs.folder / name)))
            speeds[name, "s3"].append(runs.speed(f"s3://speed/{name}"))
            print(f"measured {name}", file=sys.stderr)
    median = {key: statistics.median(values) for key, values in speeds.items()}
    print(
        f"Pretrain with GPT-2, {runs.expected.sum() / 1e6:.1f} million tokens in "
        f"{COPIES * FILES_PER_COPY} files ({COPIES} copies of the corpus). Million tokens a second "
        f"from listing to the last batch: median (range) of {repeats}. S3 is a minimal server on "
        f"loopback, on the same cores, that waits {DELAY * 1000:.0f} ms before every reply.\n"
    )
    print("| Format | Local disk | Against JSONL (target 70%) | S3 | Against disk (target 70%) |")
    print("|---|---|---|---|---|")
    for name in FORMATS:
        disk, s3 = (
            f"{median[key]:.1f} ({min(speeds[key]):.1f} to {max(speeds[key]):.1f})"
            for key in [(name, "disk"), (name, "s3")]
        )
        against_jsonl = median[name, "disk"] / median["jsonl", "disk"]
        against_disk = median[name, "s3"] / median[name, "disk"]
        print(f"| {name} | {disk} | {against_jsonl:.0%} | {s3} | {against_disk:.0%} |")
    print(f"\nBytes that each of {RANKS} ranks (threads) downloads, against an equal share.\n")
    print("| Format | Mean | Most (target 1.1x) |\n|---|---|---|")
    for name in ("jsonl", "parquet"):
        shares = runs.downloads(name)
        print(f"| {name} | {statistics.mean(shares):.3f}x | {max(shares):.3f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help='a JSONL file with a "text" field')
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="a smoke test on little data")
    arguments = parser.parse_args()
    texts = read_texts(arguments.data or default_corpus())[: 400 if arguments.quick else None]
    with tempfile.TemporaryDirectory() as scratch, slow_s3(Path(scratch)) as port:
        write_formats(texts, Path(scratch))
        runs = Runs(Path(scratch), port, expected_counts(texts))
        report(runs, 1 if arguments.quick else arguments.repeats)


if __name__ == "__main__":
    main()
