import importlib.util
import json
import pickle
import random
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import zstandard

import chunkdata as cd
from tests.readers import foreign
from tests.readers.foreign import COUNT, READABLE, typed
from tests.readers.support import pieces_of, read, read_all, record_reads, samples_of, write
from tests.support.data import EOS, NumberTokenizer, ids_of, real_tokens
from tests.support.resume import check_resize_chain, check_restore_at_every_step
from tests.support.s3 import bucket, s3_server  # noqa: F401
from tests.support.torchrun import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "foreign"
TEXTS = [foreign.text(number) for number in range(COUNT)]


def copy(name, folder):
    return shutil.copytree(FIXTURES / name, folder / name)


def shards_in(folder):
    return sorted(path for path in folder.iterdir() if path.name != "index.json")


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    write(folder, "index.json", json.dumps(index))


def comparable(name, samples):
    return [sample.tolist() for sample in samples] if "tokens" in name else typed(list(samples))


def written(name):
    return comparable(name, map(READABLE[name][0], range(COUNT)))


@pytest.mark.parametrize("name", READABLE)
def test_any_chunk_and_piece_size_gives_the_samples_that_were_written(name):
    for chunk_bytes, piece_bytes in (1, 1), (150, 200), (900, 10**6), (10**6, 300):
        reader = cd.open_reader(FIXTURES / name, chunk_bytes=chunk_bytes)
        pieces = pieces_of(pickle.loads(pickle.dumps(reader)), piece_bytes=piece_bytes)
        assert comparable(name, samples_of(pieces)) == written(name)
        assert sum(piece.extent for piece in pieces) == pytest.approx(reader.size)
    (batch,) = cd.load(
        FIXTURES / name / "index.json", batch_size=99, shuffle=False, collate_fn=list
    )
    assert comparable(name, batch) == written(name)


def test_the_real_packages_read_back_the_same_samples(tmp_path):
    if not all(map(importlib.util.find_spec, ["litdata", "streaming"])):
        pytest.skip("needs the packages of benchmarks/peers.txt on PYTHONPATH")
    command = [sys.executable, "-m", "tests.readers.foreign", "compare", tmp_path]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert output.count("is the same") == len(READABLE | foreign.LARGE)


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize("name", ["mds", "mds-zstd", "litdata", "litdata-arrow", "litdata-frames"])
def test_shards_shuffle_and_resume_at_every_step_and_on_other_ranks(name):
    def make_loader(batch_size):
        options = {"chunk_bytes": 300, "cache_bytes": 1000, "collate_fn": list}
        return cd.load(
            FIXTURES / name, batch_size=batch_size, transform=lambda r: r["id"], **options
        )

    (order,) = make_loader(COUNT)
    assert order != sorted(order) == list(range(COUNT))
    check_restore_at_every_step(make_loader)
    check_resize_chain(make_loader, list, range(COUNT), random.Random(name))


@pytest.mark.parametrize("name", READABLE)
def test_pretraining_gets_each_token_once(name):
    loader = cd.load(FIXTURES / name, cd.Pretrain(NumberTokenizer(), 16), batch_size=2)
    tokens = [token for batch in loader for token in real_tokens(batch)]
    assert sorted(tokens) == sorted(ids_of(row["text"] for row in TEXTS))


def test_very_long_token_samples_are_cut_like_a_stream(tmp_path):
    folder, ids = copy("litdata-tokens", tmp_path), np.arange(100_000).astype("u2")
    for shard in shards_in(folder):
        shard.unlink()
    data = struct.pack("<3I", 1, 12, 12 + ids.nbytes) + ids.tobytes()
    entry = {"chunk_bytes": len(data), "chunk_size": 1, "dim": len(ids)}
    entry["filename"] = write(folder, "chunk-0-0.bin", data).name
    edit_index(folder, lambda index: index.update(chunks=[entry]))
    runs = samples_of(pieces_of(cd.TokenReader(folder), eos_token_id=EOS))
    assert len(runs) > 2 and np.array_equal(np.concatenate(runs), ids)


def test_a_split_of_shards_has_each_sample_on_one_side():
    sides = cd.split(cd.open_reader(FIXTURES / "mds"), {"a": 0.5, "b": 0.5}).values()
    first, second = ([row["id"] for row in cd.open_dataset(side)] for side in sides)
    assert first and second and sorted(first + second) == list(range(COUNT))


def test_a_chunk_costs_two_requests(monkeypatch):
    reader = cd.open_reader(FIXTURES / "mds", chunk_bytes=1000)
    reads = record_reads(monkeypatch)
    assert len(read_all(reader)) == COUNT > len(reader) == len(reads) / 2


@pytest.mark.parametrize("name", ["mds", "mds-zstd", "litdata-arrow", "litdata-frames"])
def test_shards_are_read_from_a_bucket(bucket, name):  # noqa: F811
    url = bucket.upload(FIXTURES / name).rstrip("/")
    for path in url, f"{url}/index.json":
        reader = cd.open_reader(path, storage_options=bucket.options)
        assert comparable(name, read_all(reader)) == written(name)
        assert reader.fingerprint() == cd.open_reader(FIXTURES / name).fingerprint()


def test_a_glob_chooses_shards_and_an_unpacked_copy_is_not_read_twice(tmp_path):
    folder = copy("mds-zstd", tmp_path)
    first, second = shards_in(folder)
    write(folder, first.stem, zstandard.decompress(first.read_bytes()))
    assert read(folder) == read(folder / "*.mds*") == TEXTS
    assert read(folder / "*.mds") + read(second) == TEXTS
    first.unlink()
    assert read(folder) == TEXTS


def test_a_merged_index_and_those_below_it_give_each_sample_once(tmp_path):
    entries = []
    for name in "mds-zstd", "mds-gz":
        for entry in json.loads((copy(name, tmp_path) / "index.json").read_text())["shards"]:
            for stored in entry["raw_data"], entry["zip_data"]:
                stored["basename"] = f"{name}/{stored['basename']}"
            entries.append(entry)
    assert read(tmp_path) == TEXTS * 2
    merged = write(tmp_path, "index.json", json.dumps({"version": 2, "shards": entries}))
    assert read(tmp_path) == read(merged) == TEXTS * 2


def test_what_the_index_does_not_list_is_passed_over_with_a_warning(tmp_path):
    folder = copy("litdata-whole", tmp_path)
    shutil.copy(shards_in(folder)[0], folder / "chunk-7-0.zstd.bin")
    write(folder, "source/a.jsonl", '"the source"\n')
    with pytest.warns(cd.ChunkDataWarning, match=r"does not list.*: 2, such as .*chunk-7-0"):
        reader = cd.open_reader(folder)
    assert read_all(reader) == [row["text"] for row in TEXTS]
    assert len(reader.ignored) == 2


@pytest.mark.parametrize("name", ["mds", "mds-zstd", "litdata-tokens", "litdata-frames"])
def test_a_missing_shard_or_index_is_an_error(tmp_path, name):
    folder = copy(name, tmp_path)
    (lost := shards_in(folder)[1]).unlink()
    with pytest.raises(cd.ChunkDataError, match=f"{lost.name} is missing"):
        read(folder)
    (folder / "index.json").unlink()
    with pytest.raises(cd.ChunkDataError, match=r"no index\.json beside it"):
        read(folder, dtype="uint16")


@pytest.mark.parametrize("name", READABLE)
def test_a_cut_shard_is_an_error_and_a_corrupt_one_raises_no_other_kind(tmp_path, name):
    folder, rng = copy(name, tmp_path), random.Random(0)
    shard = shards_in(folder)[0]
    data = shard.read_bytes()
    for size in 0, 3, len(data) // 2, len(data) - 1:
        shard.write_bytes(data[:size])
        with pytest.raises(cd.ChunkDataError, match=rf"{shard.name}.* cut or corrupt"):
            read(folder, on_error="skip")
    for at in [0, 4, 8, 12, 16, 20, *rng.sample(range(len(data) - 4), 15)]:
        shard.write_bytes(data[:at] + b"\xf7" * 4 + data[at + 4 :])
        try:
            read(folder)
        except cd.ChunkDataError as error:
            assert shard.name in str(error)


def test_a_bad_sample_is_named_or_skipped(tmp_path):
    shard = shards_in(folder := copy("mds", tmp_path))[0]
    shard.write_bytes(shard.read_bytes().replace(b"30 31", b"30\xff31"))
    with pytest.raises(cd.ChunkDataError, match=r"\.mds, sample 1: the column 'text' holds no"):
        read(folder)
    with pytest.warns(cd.ChunkDataWarning, match="bad_record"):
        assert len(read(folder, on_error="skip")) == COUNT - 1


@pytest.mark.parametrize("name", ["mds", "mds-zstd", "litdata-frames", "litdata-samples"])
def test_the_record_limit_holds(name):
    with pytest.raises(cd.ChunkDataError, match="max_record_bytes"):
        read(FIXTURES / name, max_record_bytes=20)


@pytest.mark.parametrize(("name", "kind"), [("mds-pickle", "pkl"), ("litdata-pickle", "pickle")])
def test_a_pickle_is_refused_by_name(name, kind):
    with pytest.raises(cd.ChunkDataError, match=f"the column 'thing' has the type '{kind}'"):
        cd.open_reader(FIXTURES / name)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mds", lambda index: index["shards"][1].update(format="csv"), "format 'csv'"),
        ("mds", lambda index: index["shards"][1].pop("samples"), "cut or corrupt.*samples"),
        ("mds", lambda index: index["shards"].append(index["shards"][0]), "a shard twice"),
        ("mds", lambda index: index["shards"].clear(), "lists no shards"),
        ("mds", lambda index: index["shards"][0].update(samples=2), "the 2 samples of its index"),
        ("mds", lambda i: i["shards"][1]["column_encodings"].__setitem__(0, "png"), "'any'.*'png'"),
        ("litdata", lambda index: index["config"].update(encryption={"level": "chunk"}), "encrypt"),
        ("litdata", lambda index: index["chunks"][0].update(filename="../a"), "outside its folder"),
    ],
)
def test_an_index_that_cannot_be_followed_says_why(tmp_path, name, change, message):
    edit_index(folder := copy(name, tmp_path), change)
    with pytest.raises(cd.ChunkDataError, match=message):
        read(folder)


def test_other_files_with_such_names_are_read_as_before(tmp_path):
    assert read(write(tmp_path, "index.json", '{"chunks": ["a"]}\n{}\n')) == [{"chunks": ["a"]}, {}]
    write(tmp_path, "chunk-0-0.bin", np.arange(9, dtype="<u2").tobytes())
    assert read(tmp_path, dtype="uint16")[0].tolist() == list(range(9))


@pytest.mark.filterwarnings("error::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize("name", ["litdata-whole", "litdata-tokens-zstd"])
def test_chunks_that_litdata_has_unpacked_are_read_once(tmp_path, name):
    folder = copy(name, tmp_path)
    for shard in shards_in(folder):
        with zstandard.open(shard) as stream:
            write(folder, shard.name.replace(".zstd", ""), stream.read())
        assert comparable(name, read(folder)) == written(name)
        shard.unlink()
        assert comparable(name, read(folder / "index.json", chunk_bytes=50)) == written(name)
    assert comparable(name, read(folder / "*.bin")) == written(name)


@pytest.mark.filterwarnings("error::chunkdata.ChunkDataWarning")
def test_a_part_with_no_samples_is_passed_over(tmp_path):
    entries = json.loads((copy("mds", tmp_path) / "index.json").read_text())["shards"]
    write(tmp_path, "empty/index.json", json.dumps({"shards": [], "version": 2}))
    assert comparable("mds", read(tmp_path)) == written("mds")
    for entry in entries:
        entry["raw_data"]["basename"] = f"mds/{entry['raw_data']['basename']}"
    write(tmp_path, "index.json", json.dumps({"version": 2, "shards": entries}))
    assert comparable("mds", read(tmp_path)) == written("mds")


def write_token_chunk(folder, samples, name):
    offsets = 8 + 4 * len(samples) + 2 * np.cumsum([0, *map(len, samples)])
    ids = np.array([token for sample in samples for token in sample], "<u2")
    data = struct.pack(f"<{len(samples) + 2}I", len(samples), *offsets) + ids.tobytes()
    write(folder, name, zstandard.compress(data) if "zstd" in name else data)
    index = json.loads((FIXTURES / "litdata-tokens" / "index.json").read_text())
    entry = {"chunk_bytes": len(data), "chunk_size": len(samples), "dim": len(ids)}
    write(folder, "index.json", json.dumps(index | {"chunks": [entry | {"filename": name}]}))


@pytest.mark.parametrize("name", ["chunk-0-0.bin", "chunk-0-0.zstd.bin"])
def test_a_separator_that_begins_a_sample_ends_the_one_before(tmp_path, name):
    e = EOS
    stored = [[e, 5], [e, 6, 7], [8], [e], [e, 9, e], [e, 4], [], [e, 3], [e, 2]]
    write_token_chunk(tmp_path, stored, name)
    expected = [[e, 5, e], [6, 7], [8, e], [], [e, 9, e], [e, 4], [], [e, 3, e], [2]]
    for chunk_bytes, piece_bytes in (1, 1), (30, 1), (30, 999), (999, 150), (999, 999):
        reader = cd.open_reader(tmp_path, chunk_bytes=chunk_bytes)
        pieces = pieces_of(reader, piece_bytes=piece_bytes, eos_token_id=EOS)
        assert [sample.tolist() for sample in samples_of(pieces)] == expected
        assert [sample.tolist() for sample in read_all(reader)] == stored


def test_samples_that_begin_with_the_separator_train_as_a_bare_stream_does(tmp_path):
    samples = [[EOS, *range(10 * n, 10 * n + n)] for n in range(1, 9)]
    write_token_chunk(tmp_path / "chunks", samples, "chunk-0-0.bin")
    bare = write(tmp_path, "a.bin", np.concatenate(samples).astype("<u2").tobytes())
    task = cd.Pretrain(None, 64, eos_token_id=EOS)
    (found,) = cd.load(tmp_path / "chunks", task, batch_size=1, shuffle=False)
    (expected,) = cd.load(bare, task, batch_size=1, shuffle=False, dtype="uint16")
    assert found["labels"].tolist() == expected["labels"].tolist()
    assert (found["labels"] == EOS).sum() == 7


def test_an_index_may_begin_with_long_settings(tmp_path):
    folder = copy("litdata", tmp_path)
    index = json.loads((folder / "index.json").read_text())
    index["config"]["data_spec"] += " " * 9000
    write(folder, "index.json", json.dumps({"config": index["config"], "chunks": index["chunks"]}))
    assert comparable("litdata", read(folder)) == written("litdata")
