"""Small files that claim, or expand to, more than memory holds."""

import gzip
import io
import json
import struct
import sys
import tarfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import zstandard

import chunkdata as cd
from tests.readers.support import read, write
from tests.readers.test_foreign import copy, edit_index, shards_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
MIB = 1 << 20


@contextmanager
def refused(message, most_bytes):
    """Under a cap, so that a missing guard fails the test and not the machine."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 1024 * MIB, before[1]))
    tracemalloc.start()
    try:
        with pytest.raises(cd.ChunkDataError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()
        resource.setrlimit(resource.RLIMIT_DATA, before)


def repeated(filler, mebibytes):
    return zstandard.compress(filler * (MIB // len(filler))) * mebibytes


@pytest.mark.parametrize("samples", [10**9, 100 * MIB // 4])
def test_a_compressed_shard_that_claims_countless_samples(tmp_path, samples):
    folder = copy("mds-zstd", tmp_path)
    table = repeated(struct.pack("<I", 8 + 4 * samples), 4 * samples // MIB + 1)
    data = zstandard.compress(struct.pack("<I", samples)) + table
    (shard := shards_in(folder)[0]).write_bytes(data)

    def forge(index):
        index["shards"][0]["samples"] = samples
        index["shards"][0]["raw_data"]["bytes"] = 8 + 4 * samples
        index["shards"][0]["zip_data"]["bytes"] = len(data)

    edit_index(folder, forge)
    with refused(f"{shard.name}.* {samples} samples", 150 * MIB):
        read(folder)


def shard_of_bytes(tmp_path, samples, data):
    """Each sample is one byte."""
    folder = copy("mds-zstd", tmp_path)
    offsets = np.arange(8 + 4 * samples, 9 + 5 * samples, dtype="<u4")
    packed = zstandard.compress(struct.pack("<I", samples) + offsets.tobytes() + data, 1)
    (shard := shards_in(folder)[0]).write_bytes(packed)

    def forge(index):
        entry = index["shards"][0]
        entry.update(column_names=["n"], column_encodings=["uint8"], column_sizes=[1])
        entry["samples"], index["shards"] = samples, [entry]
        entry["raw_data"]["bytes"], entry["zip_data"]["bytes"] = 8 + 5 * samples, len(packed)

    edit_index(folder, forge)
    return shard


def test_a_compressed_shard_with_countless_offsets_and_no_samples(tmp_path):
    shard = shard_of_bytes(tmp_path, 10_000_000, b"")
    with refused(f"{shard.name} is cut or corrupt: it ends before sample", 64 * MIB):
        read(shard)


@pytest.mark.parametrize("samples", [99, 100, 101, 250])
def test_a_table_of_offsets_is_read_a_stretch_at_a_time(tmp_path, monkeypatch, samples):
    monkeypatch.setattr("chunkdata.readers.formats.mds._HELD_OFFSETS", 100)
    shard = shard_of_bytes(tmp_path, samples, bytes(range(samples)))
    assert read(shard) == [{"n": n} for n in range(samples)]
    shard.with_suffix("").write_bytes(zstandard.decompress(shard.read_bytes()))
    for chunk_bytes in 700, 10_000:
        found = read(shard.with_suffix(""), chunk_bytes=chunk_bytes)
        assert found == [{"n": n} for n in range(samples)]


@pytest.mark.parametrize("name", ["litdata-samples", "litdata-frames"])
def test_a_chunk_of_huge_compressed_samples(tmp_path, name):
    folder, count, size = copy(name, tmp_path), 40, 100 * MIB
    if name == "litdata-samples":
        frame = zstandard.compress(bytes(size))
        offsets = 8 + 4 * count + len(frame) * np.arange(count + 1)
        data = struct.pack(f"<{count + 2}I", count, *offsets) + frame * count
    else:
        packer = zstandard.ZstdCompressor().compressobj(size=count * size // 4)
        frame = b"".join([*(packer.compress(bytes(MIB)) for _ in range(1000)), packer.flush()])
        data = struct.pack("<8sHHIII", b"LDFZ01", 1, 0, count, count, 1)
        data += (size // 4 * np.arange(count + 1)).astype("<u4").tobytes()
        data += struct.pack("<IIQII", 0, count, len(data) + 24, len(frame), 1000 * MIB) + frame
    (shard := shards_in(folder)[0]).write_bytes(data)
    edit_index(folder, lambda i: i["chunks"][0].update(chunk_size=count, chunk_bytes=len(data)))
    with refused(f"{shard.name}: the samples from 0 on would expand.*max_record_bytes", 9 * MIB):
        read(folder)


@pytest.mark.parametrize("count", [-1, -(10**30), 2**32, 10**30])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("mds", "samples"),
        ("mds-gz", "samples"),
        ("litdata", "chunk_size"),
        ("litdata-tokens", "dim"),
    ],
)
def test_an_impossible_count_in_an_index(tmp_path, name, key, count):
    folder = copy(name, tmp_path)
    edit_index(
        folder, lambda index: index.get("shards", index.get("chunks"))[0].update({key: count})
    )
    with refused(rf"index\.json is cut or corrupt.*{key}", 9 * MIB):
        cd.open_reader(folder)


@pytest.mark.parametrize("size", [-1, 4 * 10**9, 10**15])
@pytest.mark.parametrize("name", ["mds-snappy", "mds-br"])
def test_a_forged_size_of_a_shard_that_is_expanded_whole(tmp_path, name, size):
    folder = copy(name, tmp_path)
    edit_index(folder, lambda index: index["shards"][0]["raw_data"].update(bytes=size))
    with refused(r"index\.json is cut or corrupt|shard\.00000.* would expand", 9 * MIB):
        read(folder)


@pytest.mark.parametrize(
    ("name", "value"), [("a.jsonl", b"{},"), ("a.jsonl", b"0,"), ("a.json", b'["\\""],')]
)
def test_a_json_record_of_countless_values(tmp_path, name, value):
    start, end = (b"[\n", b"]") if name == "a.json" else (b"", b"\n")
    start, end = start + b'{"text": "a", "unused": [', b"0]}" + end
    data = zstandard.compress(start) + repeated(value, 120) + zstandard.compress(end)
    path = write(tmp_path, f"{name}.zst", data)
    for consume in read, lambda path: list(cd.open_dataset(path)):
        with refused(rf"{name}\.zst, (line|byte) \d.*so many values.*max_record_bytes", 64 * MIB):
            consume(path)


def test_an_uncompressed_json_line_of_countless_values(tmp_path):
    path = write(tmp_path, "a.jsonl", b'{"a": 1}\n{"unused": [' + b"{}," * 20 * MIB + b"0]}\n")
    with refused(r"a\.jsonl, byte 9: .*so many values", 32 * MIB):
        read(path)


@pytest.mark.parametrize("members", [1, 30])
def test_a_webdataset_sample_of_countless_values(tmp_path, members):
    data = b"[" + b"{}," * (10 * MIB // members) + b"0]"
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz", compresslevel=1) as archive:
        for number in range(members):
            member = tarfile.TarInfo(f"x.{number}.json")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    with refused(r"a\.tar\.gz, sample x: .*so many values", 55 * MIB):
        read(tmp_path / "a.tar.gz")


@pytest.mark.parametrize(
    ("name", "start", "filler", "mebibytes", "message"),
    [
        ("a.txt", b"a b\n", b"a", 140, "a record is longer"),
        ("a.csv", b"id,text\n1,a\n2,", b"a", 140, "a record is longer"),
        ("a.csv", b"id,text\n1,a\n2,", b",", 100, "line 3: the row has over"),
        ("a.csv", b'id,text\n1,a\n2,"', b'a,""', 100, "line 3: .*Fix its quotes"),
    ],
    ids=["text", "csv", "commas", "open quote"],
)
def test_an_endless_line_is_held_only_once(tmp_path, name, start, filler, mebibytes, message):
    line = gzip.compress(filler * (MIB // len(filler)), 1) * mebibytes
    data = gzip.compress(start) + line + gzip.compress(b"\n3,b\n")
    with refused(rf"{name}\.gz, .*{message}", 180 * MIB):
        read(write(tmp_path, f"{name}.gz", data))


@pytest.mark.parametrize(
    ("written", "cell"),
    [('"{}\n""b"""', '{}\n"b"'), ('"a\n{}\nb"', "a\n{}\nb"), ('{} 5" b', '{} 5" b')],
)
def test_a_huge_line_with_an_odd_number_of_quotes_is_read(tmp_path, written, cell):
    long = "a" * 9 * MIB
    path = write(tmp_path, "a.csv", f"id,text\n1,a\n2,{written.format(long)}\n3,c\n")
    assert [row["text"] for row in read(path)] == ["a", cell.format(long), "c"]


def test_brackets_within_a_long_text_are_no_values_and_the_limit_can_be_raised(tmp_path):
    row = {"text": '\\"{},' * 2_000_000}
    assert read(write(tmp_path, "a.jsonl", json.dumps(row))) == [row]
    path = write(tmp_path, "b.jsonl", '{"ids": [' + "0," * 7_000_000 + "0]}")
    with pytest.raises(cd.ChunkDataError, match="max_record_bytes"):
        read(path)
    assert len(read(path, max_record_bytes="200MB")[0]["ids"]) == 7_000_001


@pytest.mark.parametrize(
    ("mebibytes", "message"), [(5000, "a quote is not closed"), (100, "Fix its quotes")]
)
def test_a_compressed_csv_with_an_unclosed_quote(tmp_path, mebibytes, message):
    data = zstandard.compress(b'id,text\n1,a\n2,"b\n') + repeated(b'3,""\n', mebibytes)
    with refused(rf"a\.csv\.zst, line 3\b.*{message}", 150 * MIB):
        read(write(tmp_path, "a.csv.zst", data))


@pytest.mark.parametrize(("filler", "mebibytes"), [(b'",,,,,,,,,"\n', 5000), (b",", 20)])
def test_a_csv_row_of_countless_cells(tmp_path, filler, mebibytes):
    start = b"id,text\n1,a\n2," + b'"b\n' * (b'"' in filler)
    data = zstandard.compress(start) + repeated(filler, mebibytes)
    with refused(r"a\.csv\.zst, line 3: the row has over \d+ cells", 150 * MIB):
        read(write(tmp_path, "a.csv.zst", data))
    cell = "1," * 3_000_000
    assert read(write(tmp_path, "a.csv", f'id,ids\n1,"{cell}"\n')) == [{"id": "1", "ids": cell}]


def test_a_cell_of_very_many_lines_is_read_whole(tmp_path):
    cell = 'a "b"\rc\n\n' * 60_000
    quoted = cell.replace('"', '""').replace("\n", "\r\n")
    path = write(tmp_path, "a.csv", f'id,text\r\n1,"{quoted}"\r\n2,d\r\n')
    assert read(path) == [{"id": "1", "text": cell}, {"id": "2", "text": "d"}]
    with pytest.raises(cd.ChunkDataError, match="line 120004: the row has 1 cells"):
        read(write(tmp_path, "b.csv", path.read_bytes() + b"3\r\n"))
