"""Folders to write to."""

import os
import pickle
import random
from math import inf

import pytest

from chunkdata.errors import ChunkDataError
from chunkdata.storage.buckets import clients
from chunkdata.storage.folders import open_folder

# Large enough for an upload in parts.
LARGE = random.Random(0).randbytes(11 << 20)


@pytest.mark.parametrize("remote", [False, True])
def test_files_are_put_read_listed_and_deleted(bucket, tmp_path, remote):
    bucket.put("out [1]-other/x", b"x")
    path = f"{bucket.url if remote else tmp_path}/out [1]"
    folder = pickle.loads(pickle.dumps(open_folder(path + "/", bucket.options)))
    assert folder.list() == {} and folder.read("a") is None
    folder.put("parts/0.bin", LARGE)
    folder.put(".a", b"first")
    folder.put(".a", b"new")
    assert folder.list() == {".a": 3, "parts/0.bin": len(LARGE)}
    assert folder.read(".a") == b"new"
    assert folder.path_of("parts/0.bin") == f"{path}/parts/0.bin"
    key = "out [1]/parts/0.bin"
    assert (bucket.get(key) if remote else (tmp_path / key).read_bytes()) == LARGE
    folder.delete("parts/0.bin")
    folder.delete("parts/0.bin")
    assert folder.list() == {".a": 3}


def test_a_failed_upload_leaves_the_old_object_and_the_local_file(bucket, tmp_path):
    folder = open_folder(bucket.url, bucket.options)
    folder.put("a.bin", b"old")
    bucket.inject(503, inf, when=lambda request: request.query.get("partNumber") == "2")
    with pytest.raises(ChunkDataError, match=f"{bucket.url}/a.bin cannot be written"):
        folder.put("a.bin", LARGE)
    assert bucket.get("a.bin") == b"old"


def test_a_failed_local_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    folder = open_folder(tmp_path)
    folder.put("a.bin", b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ChunkDataError, match=r"a\.bin cannot be written: No space"):
        folder.put("a.bin", b"newer")
    assert os.listdir(tmp_path) == ["a.bin"] and folder.read("a.bin") == b"old"


def test_the_hub_is_read_only(loopback):
    with pytest.raises(ChunkDataError, match="read-only"):
        open_folder("hf://datasets/me/set")


@pytest.mark.parametrize("size", [100_000, len(LARGE)])
def test_a_slow_and_steady_upload_is_not_taken_for_silence(bucket, size):
    folder = open_folder(bucket.url, bucket.options | {"client_options": {"read_timeout": "500ms"}})
    bucket.proxy.bytes_per_second = min(size, 5 << 20)
    folder.put("a.bin", LARGE[:size])
    assert bucket.get("a.bin") == LARGE[:size]


def test_an_upload_to_a_silent_server_is_tried_again(bucket, monkeypatch):
    monkeypatch.setitem(clients._UPLOAD_TIMEOUTS, clients.Use.SMALL_UPLOAD, "1s")
    bucket.inject("silence")
    open_folder(bucket.url, bucket.options).put("a.bin", b"abc")
    assert [request.method for request in bucket.requests] == ["PUT", "PUT"]
