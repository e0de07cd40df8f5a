"""Files made from the corpus: tokenized, repeated, sharded, compressed."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
import zstandard

from benchmarks.cache import cached
from benchmarks.corpus import read_texts

EOS = 50256  # GPT-2's


def derived(data: Path, name: str, build: Callable[[Path], object]) -> Path:
    """A cached folder that is built again for other data. Its files are in the page cache."""
    status = data.stat()
    key = hashlib.sha256(f"{data} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()
    folder = cached(f"{name}-{key[:8]}", build)
    # Or whoever runs first after a restart is timed with the disk.
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
            shutil.copyfileobj(file, nowhere)
    return folder


def lines_of(data: Path) -> list[bytes]:
    return [line + b"\n" for line in data.read_bytes().splitlines() if line.strip()]


def head_of(data: Path, size: int) -> Path:
    def build(folder: Path) -> None:
        with data.open("rb") as lines:
            (folder / "head.jsonl").write_bytes(b"".join(lines.readlines(size)))

    return derived(data, f"head-{size}", build) / "head.jsonl"


def gpt2() -> Path:
    """A folder, so that no run waits for the hub."""

    def build(folder: Path) -> None:
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)

    return cached("gpt2", build)


def reference_ids(data: Path) -> Path:
    """The oracle: the corpus by the `tokenizers` library, as uint16, with EOS after each text."""

    def build(folder: Path) -> None:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(gpt2() / "tokenizer.json"))
        tokenizer.encode_special_tokens = True
        texts = read_texts(data)
        with (folder / "ids.bin").open("wb") as stream:
            for start in range(0, len(texts), 1000):
                for row in tokenizer.encode_batch_fast(texts[start : start + 1000]):
                    stream.write(np.array([*row.ids, EOS], np.uint16).tobytes())

    return derived(data, "ids", build) / "ids.bin"


def repeated(data: Path, copies: int, *, files: int = 1, suffix: str = ".jsonl") -> Path:
    """A folder with so many copies of the corpus, cut into so many files."""

    def create(path: Path) -> IO[bytes]:
        stream: IO[bytes] = zstandard.open(path, "wb") if path.suffix == ".zst" else path.open("wb")
        return stream

    def build(folder: Path) -> None:
        lines = lines_of(data)
        endless, total = itertools.cycle(lines), len(lines) * copies
        for file in range(files):
            with create(folder / f"{file:03}{suffix}") as stream:
                for line in itertools.islice(endless, len(range(file, total, files))):
                    stream.write(line)

    return derived(data, f"{copies}-copies-in-{files}{suffix}", build)


def one_row_group(data: Path, copies: int) -> Path:
    def build(folder: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pa.concat_tables([pa.table({"text": read_texts(data)})] * copies)
        path = folder / "corpus.parquet"
        pq.write_table(table, path, row_group_size=len(table), use_dictionary=False)

    return derived(data, f"{copies}-copies.parquet", build)


def size_name(data: Path, copies: int = 1) -> str:
    size = data.stat().st_size * copies
    return f"{size / 1e9:.1f} GB" if size >= 0.95e9 else f"{size / 1e6:.0f} MB"
