"""However a file is divided, its records are those of a plain read, and resuming keeps them."""

import gc
import json
import pickle
import random
import re
import tracemalloc

import numpy as np
import pytest

import chunkdata as cd
from chunkdata.readers.formats.registry import format_by_magic
from tests.readers.support import (
    WRITERS,
    jsonl_bytes,
    parquet_bytes,
    pieces_of,
    random_rows,
    read,
    read_all,
    record_reads,
    samples_of,
    tar_bytes,
    write,
)
from tests.support.resume import check_resize_chain, check_restore_at_every_step

SIZES = [1, 2, 3, 7, 50, 333, 4096, 10**6]


@pytest.mark.parametrize("name", WRITERS)
def test_any_chunk_and_piece_size_gives_the_written_rows(tmp_path, name):
    rng = random.Random(name)
    for chunk_bytes in SIZES:
        rows = random_rows(rng, rng.randint(1, 6 if chunk_bytes < 50 else 60))
        path = write(tmp_path, name, WRITERS[name](rows))
        reader = cd.open_reader(path, chunk_bytes=chunk_bytes)
        for piece_bytes in rng.sample(SIZES, 3):
            pieces = pieces_of(reader, piece_bytes=piece_bytes)
            assert samples_of(pieces) == rows, (chunk_bytes, piece_bytes)
            assert sum(piece.extent for piece in pieces) == pytest.approx(reader.size, abs=16)
        assert reader.chunk_extents().sum() == pytest.approx(reader.size)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.feather"])
def test_a_splittable_file_spreads_over_many_chunks(tmp_path, name):
    rows = random_rows(random.Random(0), 140)
    reader = cd.open_reader(write(tmp_path, name, WRITERS[name](rows)), chunk_bytes=500)
    assert max(len(list(reader(index))) for index in range(len(reader))) < 30


@pytest.mark.parametrize("document", ["line", "paragraph", "file"])
def test_any_chunk_size_gives_the_same_text(tmp_path, document):
    rng = random.Random(document)
    for _ in range(150):
        parts = rng.choices(["a", "bé", "\u2028", "\n", "\n", "\r\n", "\n\n", "\n \n"], k=30)
        text = "start" + "".join(parts) + rng.choice(["end", "end\n", "end\n\n"])
        clean = text.replace("\r\n", "\n")
        separator = {"line": "\n", "paragraph": r"\n(?: *\n)+|\n\Z", "file": "(?!)"}[document]
        expected = [each for each in re.split(separator, clean) if each.strip(" \n")]
        path = write(tmp_path, "a.txt", text)
        reader = cd.TextReader(path, document=document, chunk_bytes=rng.choice(SIZES))
        assert samples_of(pieces_of(reader, piece_bytes=rng.choice(SIZES))) == expected, text


def test_a_line_longer_than_many_chunks_arrives_once(tmp_path):
    rows = [{"text": "a"}, {"text": "b" * 50_000}, {"text": "c"}]
    assert read(write(tmp_path, "a.jsonl", jsonl_bytes(rows)), chunk_bytes=1000) == rows


def test_many_files_are_not_opened_until_their_chunks_are(tmp_path, monkeypatch):
    rows = random_rows(random.Random(1), 20)
    names = list(WRITERS)
    for number in range(80):
        name = names[number % len(names)]
        write(tmp_path, f"{number:02}-{name}", WRITERS[name](rows))
    reads = record_reads(monkeypatch)
    reader = cd.open_reader(tmp_path, chunk_bytes=40)
    assert len({name for name, _, _ in reads}) <= 8
    assert read_all(pickle.loads(pickle.dumps(reader))) == rows * 80


def test_among_many_files_one_that_does_not_split_is_read_by_its_first_chunk(tmp_path):
    rows = random_rows(random.Random(2), 9)
    names = [name for name in WRITERS if ".json" in name or format_by_magic(WRITERS[name](rows))]
    assert len(names) >= 8
    for number in range(40):
        write(tmp_path, f"{number:02}.jsonl", WRITERS[names[number % len(names)]](rows))
    assert read(tmp_path, chunk_bytes=200) == rows * 40


def test_a_small_file_among_many_costs_one_request(tmp_path, monkeypatch):
    for number in range(40):
        write(tmp_path, f"{number:02}.parquet", parquet_bytes([{"id": number}]))
    reader = cd.open_reader(tmp_path)
    reads = record_reads(monkeypatch)
    assert read_all(reader) == [{"id": number} for number in range(40)]
    assert len(reads) == 40


def test_a_chunk_of_jsonl_costs_one_request_and_few_extra_bytes(tmp_path, monkeypatch):
    path = write(tmp_path, "a.jsonl", jsonl_bytes(random_rows(random.Random(3), 8000)))
    reader = cd.open_reader(path, chunk_bytes=40_000)
    reads = record_reads(monkeypatch)
    read_all(reader)
    assert len(reads) == len(reader) > 8
    assert sum(size for _, _, size in reads) < 1.1 * reader.size


def test_the_fingerprint_follows_data_and_options_but_not_folder_or_limits(tmp_path):
    def fingerprint(folder, text, **options):
        return cd.open_reader(write(tmp_path / folder, "a.txt", text), **options).fingerprint()

    first = fingerprint("a", "one\n")
    assert fingerprint("b", "one\n", max_record_bytes="1GB", max_nesting=5) == first
    assert fingerprint("c", "two\n") != first
    assert fingerprint("d", "one\n", document="file") != first


def _sources(folder, kind):
    """Paths of 14 samples, and a function that gives a sample's number."""
    rows = [{"id": str(number), "text": "word " * 20} for number in range(14)]
    if kind in WRITERS:
        return write(folder, kind, WRITERS[kind](rows)), lambda row: int(row["id"])
    if kind == "text":
        return write(folder, "a.txt", "".join(f"{row['id']:>99}\n" for row in rows)), int
    if kind == "webdataset":
        members = [(f"{row['id']}.json", json.dumps(row).encode()) for row in rows]
        return write(folder, "a.tar", tar_bytes(members)), lambda row: int(row["__key__"])
    if kind == "npy":
        np.save(folder / "a.npy", np.arange(14).repeat(9).reshape(14, 9))
        return folder, lambda ids: int(ids[0])
    for row in rows:
        write(folder, f"{row['id']}.png", f"{row['id']:>99}")
    return folder, lambda sample: int(sample["bytes"])


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize("kind", [*WRITERS, "text", "webdataset", "npy", "raw"])
def test_each_format_resumes_at_every_step_and_on_other_ranks(tmp_path, kind):
    paths, number = _sources(tmp_path, kind)

    def make_loader(batch_size):
        options = {"chunk_bytes": 400, "cache_bytes": 1000, "collate_fn": list}
        return cd.load(paths, batch_size=batch_size, transform=number, **options)

    check_restore_at_every_step(make_loader)
    check_resize_chain(make_loader, list, range(14), random.Random(kind))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_small_files_are_not_kept_in_memory_once_read(tmp_path, name):
    data = WRITERS[name]([{"id": "1", "text": random.Random(0).randbytes(100_000).hex()}])
    for number in range(50):
        write(tmp_path, f"{number}{name}", data)
    reader = cd.open_reader(tmp_path)
    assert len(list(reader(0))) == 1
    tracemalloc.start()
    try:
        assert len(read_all(reader)) == 50
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 5 * len(data)
    finally:
        tracemalloc.stop()
