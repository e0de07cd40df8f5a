"""The disk cache."""

import multiprocessing
import os
import random
import signal

import pytest

from chunkdata.errors import ChunkDataError, ChunkDataWarning
from chunkdata.storage.cache import DiskCache
from chunkdata.storage.listing import list_files

DATA = random.Random(0).randbytes(1_200_000)
FORK = multiprocessing.get_context("fork")


def entries(folder):
    return list(folder.rglob("*.range"))


def run_all(*jobs):
    processes = [FORK.Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_a_second_run_downloads_nothing_until_the_object_changes(bucket, tmp_path):
    def run(expected):
        (file,) = list_files(url, bucket.options, disk_cache=tmp_path)
        bucket.requests.clear()
        assert file.read(7, 70) == expected[7:70] and file.open().read() == expected
        return sum(request.sent for request in bucket.requests)

    url = bucket.put("a.bin", DATA)
    assert [run(DATA), run(DATA)] == [len(DATA) + 63, 0]
    bucket.put("a.bin", DATA[::-1])
    assert run(DATA[::-1]) == len(DATA) + 63


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: bytes(len(b)), lambda b: b""])
def test_a_damaged_entry_is_downloaded_again(bucket, tmp_path, damage):
    (file,) = list_files(bucket.put("a.bin", DATA), bucket.options, disk_cache=tmp_path)
    file.read(0, 5000)
    (entry,) = entries(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    bucket.requests.clear()
    assert file.read(0, 5000) == file.read(0, 5000) == DATA[:5000]
    assert len(bucket.requests) == 1


def test_a_writer_killed_in_mid_write_leaves_nothing_to_trust_or_to_clean_up(tmp_path):
    cache = DiskCache(tmp_path, "1MB")

    def die_before_the_rename():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        cache.put("a", DATA[:9000])

    assert run_all(die_before_the_rename) == [-signal.SIGKILL]
    assert cache.get("a") is None
    cache.put("a", b"whole")
    assert cache.get("a") == b"whole"
    assert sorted(path.suffix for path in tmp_path.glob("*/*")) == ["", ".range"]


def test_processes_that_share_a_tiny_cache_read_right_and_keep_to_its_size(tmp_path):
    def work(seed):
        cache, rng, hits = DiskCache(tmp_path, 100_000), random.Random(seed), 0
        for _ in range(400):
            start = rng.randrange(20)
            data = DATA[start : start + 10_000]
            if (found := cache.get(str(start))) is None:
                cache.put(str(start), data)
            else:
                hits += 1
                assert found == data
            with cache._ledger():
                assert sum(path.stat().st_size for path in entries(tmp_path)) <= 100_000
        assert 0 < hits < 400

    assert run_all(lambda: work(1), lambda: work(2), lambda: work(3)) == [0, 0, 0]


def test_only_the_caches_own_files_are_evicted(bucket, tmp_path):
    (tmp_path / "chunkdata-ranges").mkdir()
    mine = [tmp_path / "local.bin", tmp_path / "chunkdata-ranges/notes.range"]
    for path in mine:
        path.write_bytes(DATA)
    paths = [mine[0], bucket.put("a.bin", DATA)]
    for file in list_files(paths, bucket.options, disk_cache=tmp_path, disk_cache_bytes="50KB"):
        for start in range(0, 200_000, 20_000):
            assert file.read(start, start + 20_000) == DATA[start : start + 20_000]
        assert file.read(0, len(DATA)) == DATA
    assert all(path.read_bytes() == DATA for path in mine)
    assert 0 < sum(path.stat().st_size for path in entries(tmp_path) if path not in mine) <= 50_000


def test_the_entry_unused_for_longest_goes_first(tmp_path):
    cache = DiskCache(tmp_path, 15_000)
    for age, key in enumerate("abc"):
        cache.put(key, b"x")
        os.utime(cache._path(key), (age, age))
    cache.get("a")
    cache.put("d", b"x")
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_a_cache_that_cannot_be_made_is_refused_and_one_that_fails_later_warns_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ChunkDataError, match=r"disk cache .*file.* cannot be used"):
        DiskCache(tmp_path / "file", "1MB")
    cache = DiskCache(tmp_path, "1MB")
    (tmp_path / "chunkdata-ranges/incoming").mkdir()
    with pytest.warns(ChunkDataWarning, match="cannot be written") as caught:
        cache.put("a", b"x")
        cache.put("b", b"x")
    assert len(caught) == 1 and cache.get("a") is None
