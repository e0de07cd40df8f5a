"""Folders that hold more or less than one corpus."""

import gzip
import re

import pytest

import chunkdata as cd
from tests.readers.support import jsonl_bytes, parquet_bytes, read, read_all, write
from tests.readers.test_tokens import write_megatron

pytestmark = pytest.mark.filterwarnings("error::chunkdata.ChunkDataWarning")
ROWS = [{"text": str(number)} for number in range(4)]


def save(folder, rows, shards):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(rows).save_to_disk(str(folder), num_shards=shards)
    return datasets.load_from_disk(str(folder)).to_list()


def write_set(folder, pattern, numbers):
    return [write(folder, pattern.format(n), jsonl_bytes([{"n": n}])) for n in numbers]


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 3)])
def test_a_saved_dataset_is_the_shards_that_its_state_lists(tmp_path, before, after):
    assert save(tmp_path, ROWS, before) == read(tmp_path)
    expected = save(tmp_path, ROWS[1:], after)
    with pytest.warns(cd.ChunkDataWarning, match=rf"state\.json does not list.*: {before}, "):
        reader = cd.open_reader(tmp_path)
    assert read_all(reader) == expected == ROWS[1:]
    assert str(tmp_path / f"data-00000-of-0000{before}.arrow") in reader.ignored
    with pytest.raises(cd.ChunkDataError, match="two sets of shards"):
        read(tmp_path / "*.arrow")


def test_a_shard_that_a_saved_dataset_lacks_is_named(tmp_path):
    save(tmp_path, ROWS, 4)
    (tmp_path / "data-00003-of-00004.arrow").unlink()
    with pytest.raises(cd.ChunkDataError, match=r"00003-of-00004\.arrow is missing, though"):
        read(tmp_path)
    with pytest.warns(cd.ChunkDataWarning, match="only 3 of its set's 4"):
        assert read(tmp_path / "*.arrow") == ROWS[:3]


@pytest.mark.parametrize(
    "stale", ["a-00000-of-00001.jsonl", "a-00001-of-00002-0123456789abcdef.jsonl"]
)
def test_two_sets_of_one_name_are_refused(tmp_path, stale):
    paths = write_set(tmp_path, "a-{:05}-of-00002.jsonl", [0, 1]) + write_set(tmp_path, stale, [9])
    for given in tmp_path, tmp_path / "*.jsonl":
        with pytest.raises(cd.ChunkDataError, match="two sets of shards"):
            read(given)
    assert len(read(tmp_path / "*-of-00002.jsonl")) == 2
    assert len(read(paths)) == 3


@pytest.mark.parametrize(
    ("numbers", "missing"), [([0, 2], 1), ([0, 1], 2), ([1, 2], 0), ([1, 3], 2), ([2, 3], 1)]
)
def test_a_gap_in_a_numbered_set_is_named(tmp_path, numbers, missing):
    paths = write_set(tmp_path, "c4.{:02}-of-03.jsonl", numbers)
    message = rf"c4\.0{missing}-of-03\.jsonl is missing"
    for given in tmp_path, f"{tmp_path}/":
        with pytest.raises(cd.ChunkDataError, match=message):
            read(given)
    with pytest.warns(cd.ChunkDataWarning, match=message):
        assert read(tmp_path / "*.jsonl") == read(paths)


def test_whole_sets_and_a_choice_from_them_cause_no_alarm(tmp_path):
    write_set(tmp_path, "zero-{}-of-3.jsonl", [0, 1, 2])
    write_set(tmp_path, "one-{}-of-3.jsonl", [1, 2, 3])
    write_set(tmp_path, "other/zero-{}-of-2.jsonl", [0, 1])
    write_set(tmp_path, "part{0}/spread-{0}-of-2.jsonl", [0, 1])
    write_set(tmp_path, "packed-{}-of-2.jsonl", [0])
    write(tmp_path, "packed-1-of-2.jsonl.gz", gzip.compress(b"{}"))
    assert len(read(tmp_path)) == 12
    assert len(read(tmp_path / "zero-[02]-*")) == 2


@pytest.mark.parametrize(
    "twin", ["web.parquet", "web.json", "web-00000-of-00001.parquet", "web_text_document.bin"]
)
def test_one_corpus_in_two_formats_is_refused_unless_chosen(tmp_path, twin):
    source = write(tmp_path, "web.jsonl", jsonl_bytes(ROWS))
    if twin.endswith(".bin"):
        write_megatron(tmp_path, [[[1]]] * 4, twin.removesuffix(".bin"))
    else:
        write(tmp_path, twin, (parquet_bytes if "parquet" in twin else jsonl_bytes)(ROWS))
    with pytest.raises(cd.ChunkDataError, match=r"lies beside web.*twice.*glob"):
        read(tmp_path)
    assert read(tmp_path / "*.jsonl") == ROWS
    assert len(read([source, tmp_path / twin])) == 8
    with pytest.warns(cd.ChunkDataWarning, match="twice"):
        assert len(read(tmp_path / "web*")) == 8


def test_files_of_other_names_or_folders_are_no_twins(tmp_path):
    for name in "a.jsonl", "a.en.json", "b/a.json", "c.txt", "c.text":
        write(tmp_path, name, "{}")
    assert len(read(tmp_path)) == 5


@pytest.mark.parametrize(
    "copy",
    [
        *("a (1).jsonl", "a(2).jsonl", "a - Copy.jsonl", "a - Copy (2).jsonl", "a copy 2.jsonl"),
        *("a (another copy).jsonl", "a_copy.jsonl", "Copy of a.jsonl", "a.jsonl.1"),
    ],
)
def test_a_copy_is_refused_unless_chosen(tmp_path, copy):
    paths = [write(tmp_path, "a.jsonl", jsonl_bytes(ROWS[:3]))]
    paths.append(write(tmp_path, copy, jsonl_bytes(ROWS)))
    with pytest.raises(cd.ChunkDataError, match=rf"a\.jsonl lies beside {re.escape(copy)}"):
        read(tmp_path)
    with pytest.warns(cd.ChunkDataWarning, match="twice"):
        assert len(read(tmp_path / "*")) == len(read(paths)) == 7


@pytest.mark.parametrize("first", ["a.jsonl.gz", "a.jsonl (2).gz"])
def test_a_copy_is_known_by_its_content(tmp_path, first):
    for time, name in enumerate([first, "a.jsonl (1).gz"]):
        write(tmp_path, name, gzip.compress(jsonl_bytes(ROWS), mtime=time))
    with pytest.raises(cd.ChunkDataError, match="twice"):
        read(tmp_path)


def test_other_data_under_the_name_of_a_copy_is_read(tmp_path):
    write_set(tmp_path, "a ({}).jsonl", [1, 2])
    write_set(tmp_path, "a.jsonl", [3])
    for name in "micros.jsonl", "microscopy.jsonl":
        write(tmp_path, name, "{}")
    assert len(read(tmp_path)) == 5


@pytest.mark.parametrize(
    "name",
    [
        *("b.jsonl.incomplete", "0f3a.incomplete", "b.jsonl.part", "b.jsonl.gz.tmp"),
        *("Unconfirmed 7.crdownload", "b.jsonl._COPYING_", "a.jsonl.aria2", "_temporary/0/b.json"),
    ],
)
def test_a_folder_with_unfinished_files_is_refused(tmp_path, name):
    finished = write(tmp_path, "a.jsonl", jsonl_bytes(ROWS))
    write(tmp_path, name, "{}")
    with pytest.raises(cd.ChunkDataError, match=f"{name} is from .* not finished.*glob"):
        read(tmp_path)
    assert read(tmp_path / "*.jsonl") == read(finished) == ROWS
    with pytest.warns(cd.ChunkDataWarning) as caught:
        assert read(tmp_path / "*") == ROWS
    assert "not finished" in str(caught[0].message)


def test_an_unfinished_file_alone_is_no_corpus(tmp_path):
    path = write(tmp_path, "a.jsonl.incomplete", jsonl_bytes(ROWS))
    with pytest.raises(cd.ChunkDataError, match="not finished"):
        read(tmp_path)
    assert read(path) == ROWS
