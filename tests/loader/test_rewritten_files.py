"""What a resume makes of files that are rewritten, put back or all gone."""

import json
import random
import shutil
from collections import Counter
from itertools import islice

import pytest

import chunkdata as cd
from tests.support.s3 import bucket, s3_server  # noqa: F401


def shard(number, rows=3):
    return "".join(
        json.dumps({"n": 10**6 + number * rows + n}) + "\n" for n in range(rows)
    ).encode()


def load(paths, **options):
    return cd.load(paths, batch_size=10, collate_fn=lambda rows: [r["n"] for r in rows], **options)


def take(loader, steps=None):
    return [n for batch in islice(loader, steps) for n in batch]


def write(folder, files, rows=3):
    folder.mkdir()
    for number in range(files):
        (folder / f"{number:04}.jsonl").write_bytes(shard(number, rows))
    return folder


def test_two_of_many_equal_shards_that_swap_contents_are_noticed_and_a_copy_is_not(tmp_path):
    folder = write(tmp_path / "data", 600)
    seen, state = take(loader := load(folder), 50), loader.state_dict()
    copy = load(shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy))
    copy.load_state_dict(state)
    assert sorted(seen + take(copy)) == [*range(10**6, 10**6 + 1800)]
    of_iterator = iter(cd.open_dataset(folder)).state_dict()
    iter(cd.open_dataset(tmp_path / "copy")).load_state_dict(of_iterator)
    for number, other in (1, 599), (599, 1):
        (folder / f"{number:04}.jsonl").write_bytes(shard(other))
    with pytest.raises(cd.ChunkDataError, match=r"changed.*0001.jsonl', '0599"):
        load(folder).load_state_dict(state)
    with pytest.raises(cd.ChunkDataError, match=r"changed.*0001.jsonl', '0599"):
        iter(cd.open_dataset(folder)).load_state_dict(of_iterator)


def with_one_row_edited(data):
    return data.replace(b"1000700", b"7777777")


def with_its_inner_rows_reversed(data):
    lines = data.splitlines(keepends=True)
    return b"".join(lines[:300] + lines[-301:299:-1] + lines[-300:])


@pytest.mark.parametrize(
    ("files", "whole_bytes", "rewrite"),
    [
        (2, None, with_one_row_edited),
        (2, 1000, with_its_inner_rows_reversed),
        (130, 1000, with_its_inner_rows_reversed),
    ],
)
def test_a_rewrite_between_the_ends_is_noticed_and_a_copy_or_a_touch_is_not(
    tmp_path, monkeypatch, files, whole_bytes, rewrite
):
    if whole_bytes:
        monkeypatch.setattr("chunkdata.readers.fingerprints._WHOLLY_HASHED_BYTES", whole_bytes)
    folder = write(tmp_path / "data", files, 1000)
    take(loader := load(folder, streams=1, cache_bytes="100kB"), 2)
    state, path = loader.state_dict(), folder / "0000.jsonl"
    path.touch()
    for same in folder, shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy):
        load(same, cache_bytes="100kB").load_state_dict(state)
    path.write_bytes(rewrite(path.read_bytes()))
    with pytest.raises(cd.ChunkDataError, match=r"changed.*'0000.jsonl'"):
        load(folder, cache_bytes="100kB").load_state_dict(state)
    changes = load(folder, cache_bytes="100kB").load_state_dict(state, adapt=True)
    assert changes.added == changes.removed == ["0000.jsonl"]


def test_a_rewrite_in_a_bucket_is_noticed_by_its_etag(bucket):  # noqa: F811
    def loader(folder):
        return load(urls[folder], storage_options=bucket.options)

    urls = {
        folder: [bucket.put(f"{folder}/{n}.jsonl", shard(n, 1000)) for n in range(2)]
        for folder in ("data", "copy")
    }
    seen, state = take(first := loader("data"), 5), first.state_dict()
    (copy := loader("copy")).load_state_dict(state)
    assert sorted(seen + take(copy)) == [*range(10**6, 10**6 + 2000)]
    bucket.put("data/1.jsonl", shard(1, 1000).replace(b"1001500", b"7777777"))
    with pytest.raises(cd.ChunkDataError, match=r"changed.*'1.jsonl'"):
        loader("data").load_state_dict(state)


@pytest.mark.parametrize("seed", range(12))
def test_files_that_are_removed_and_put_back_go_on_where_they_were(tmp_path, seed):
    rng, folder, seen, bound = random.Random(seed), write(tmp_path / "data", 6, 500), [], 0
    options = {"chunk_bytes": 600, "cache_bytes": "20kB", "shuffle": seed % 4 > 0}
    options |= {"streams": rng.choice([1, 3])}
    seen += take(loader := load(folder, **options), rng.randrange(100, 150))
    for absent in {1, 2}, {2, 4}, {1}, set():
        for number in range(6):
            path = folder / f"{number:04}.jsonl"
            path.unlink(True) if number in absent else path.write_bytes(shard(number, 500))
        state = json.loads(json.dumps(loader.state_dict()))
        changes = (loader := load(folder, **options)).load_state_dict(state, adapt=True)
        seen += take(loader, rng.randrange(15) if absent else None)
        bound += changes.repeated_rows
    assert "['0001.jsonl'] are back" in str(changes)
    assert set(seen) == {*range(10**6, 10**6 + 3000)}
    assert len(seen) - 3000 <= bound
    assert changes.repeated_rows < 1000  # which the source had delivered before the first removal


def test_a_file_of_which_no_block_was_open_comes_back_with_no_repeat(tmp_path):
    folder, options = write(tmp_path / "data", 3, 500), {"shuffle": False, "streams": 1}
    options |= {"chunk_bytes": 600, "cache_bytes": "20kB"}
    seen = take(loader := load(folder, **options), 80)
    for present in False, True:
        path, state = folder / "0000.jsonl", loader.state_dict()
        path.write_bytes(shard(0, 500)) if present else path.unlink()
        changes = (loader := load(folder, **options)).load_state_dict(state, adapt=True)
        seen += take(loader, None if present else 2)
        assert str(changes).endswith("Nothing repeats.")
    assert sorted(seen) == [*range(10**6, 10**6 + 1500)]


def test_a_file_that_comes_back_changed_is_read_in_full_and_counted(tmp_path):
    folder = write(tmp_path / "data", 4, 100)
    seen = take(loader := load(folder), 10)
    for present in False, True:
        path, state = folder / "0001.jsonl", loader.state_dict()
        reversed_rows = b"".join(shard(1, 100).splitlines(keepends=True)[::-1])
        path.write_bytes(reversed_rows) if present else path.unlink()
        changes = (loader := load(folder)).load_state_dict(state, adapt=True)
        seen += (later := take(loader, None if present else 2))
    assert set(seen) == {*range(10**6, 10**6 + 400)}
    repeats = (Counter(later) & Counter(seen[: -len(later)])).total()
    assert 0 < repeats <= changes.repeated_rows
    assert "['0001.jsonl'] were removed earlier" in str(changes)


def test_where_no_file_matches_the_error_does_not_recommend_adapting(tmp_path):
    take(loader := load(write(tmp_path / "data", 4, 100)), 2)
    (other := tmp_path / "other.jsonl").write_bytes(shard(9, 50))
    with pytest.raises(cd.ChunkDataError, match="check the path") as caught:
        load(other).load_state_dict(loader.state_dict())
    assert "adapt" not in str(caught.value)
