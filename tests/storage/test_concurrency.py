"""How many requests are under way, and from which process."""

import os
import pickle
import threading
import time
from math import inf
from unittest import mock

import obstore
import psutil
import pytest
from torch.utils.data import DataLoader

import chunkdata as cd
from chunkdata.errors import ChunkDataError
from chunkdata.storage.concurrency import budget, overlapped, reads_in_flight
from chunkdata.storage.listing import list_files
from tests.support.s3 import KEYS

KB, MB = 1 << 10, 1 << 20


@pytest.mark.parametrize(
    ("request_bytes", "workers", "each"),
    [
        (MB, 1, 32),  # 10 would do, but the least is 32
        (128 * KB, 1, 80),  # 800 a second, for a tenth of a second each
        (128 * KB, 4, 20),
        (KB, 1, 128),
        (KB, 8, 64),  # 512 in total
        (MB, 16, 8),
        (16 * MB, 1, 16),  # 256 MiB in flight
        (16 * MB, 4, 4),
        (1024 * MB, 2, 1),
    ],
)
def test_the_budget_follows_littles_law_within_its_limits(request_bytes, workers, each):
    assert budget(request_bytes, workers) == each


def test_the_budget_goes_by_the_median_remote_request_unless_a_number_is_given(bucket, tmp_path):
    (tmp_path / "a").touch()
    for name, size in {"a": 1, "b": 128 * KB, "c": 2 * MB}.items():
        bucket.put(name, bytes(size))
    local, remote = list_files(tmp_path), list_files(bucket.url, bucket.options)
    assert reads_in_flight(local, MB) == 1
    assert reads_in_flight(local * 9 + remote, MB) == 80
    assert reads_in_flight(remote, KB) == 128
    assert [reads_in_flight(remote, MB, limit) for limit in (1, 3, 1000)] == [1, 3, 1000]
    with pytest.raises(ValueError, match="max_concurrent_downloads"):
        list_files(tmp_path, max_concurrent_downloads=0)


def test_a_limit_bounds_the_requests_of_reads_streams_and_copies_together(bucket):
    for name in "abcdef":
        bucket.put(name, bytes(700_000))
    files = list_files(bucket.url, bucket.options, max_concurrent_downloads=3)
    files += [pickle.loads(pickle.dumps(file)) for file in files]
    waiting, counts, reached = [], [], threading.Event()

    def hold(request):
        waiting.append(request)
        counts.append(len(waiting))
        if len(waiting) >= 3:
            reached.set()
        reached.wait(30)
        time.sleep(0.02)
        waiting.pop()

    bucket.inject(hold, inf)
    sizes = overlapped(lambda file: len(file.read(0, 5) + file.open().read()), files)
    assert sizes == [700_005] * 12 and max(counts) == 3


def test_the_files_of_a_listing_and_their_copies_share_one_client(bucket):
    for name in "abcdef":
        bucket.put(name, b"x")
    with mock.patch.object(obstore.store, "from_url", wraps=obstore.store.from_url) as connect:
        copies = [pickle.loads(pickle.dumps(f)) for f in list_files(bucket.url, bucket.options)]
        assert overlapped(lambda file: file.read(0, 1), copies) == [b"x"] * 6
    assert connect.call_count == 1


def read_in_worker(file):
    try:
        data = b"".join(overlapped(lambda n: file.read(n, n + 1), range(4))) + file.open().read()
    except ChunkDataError as error:
        data = str(error)
    helpers = psutil.Process().children()
    has_torch = any("libtorch" in part.path for each in helpers for part in each.memory_maps())
    return data, reads_in_flight([file], MB), os.getpid(), [each.pid for each in helpers], has_torch


def in_workers(files, context, workers):
    options = {"collate_fn": read_in_worker, "multiprocessing_context": context, "timeout": 120}
    return list(DataLoader(files, batch_size=None, num_workers=workers, **options))


@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_files_listed_and_read_in_the_parent_can_be_read_in_workers(bucket, context, workers):
    for name in "abcd":
        bucket.put(name, name.encode() * 150_000)
    files = list_files(bucket.url, bucket.options)
    assert files[0].read(0, 1) == b"a"
    bucket.put("d", b"overwritten")
    data, budgets, pids, helpers, has_torch = zip(*in_workers(files, context, workers), strict=True)
    assert data[:3] == tuple(name.encode() * 150_004 for name in "abc")
    assert f"{bucket.url}/d has changed" in data[3]
    assert set(budgets) == {70 // workers} and len(set(pids)) == workers
    helpers = {pid for each in helpers for pid in each}
    assert len(helpers) == (workers if context == "fork" else 0) and not any(has_torch)
    while any(map(is_running, helpers)):
        time.sleep(0.01)
    assert files[1].read(0, 1) == b"b"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def dummy_credentials():
    assert cd.ChunkDataReader  # A user's module may use the package, in the helper process too.
    return {**KEYS, "expires_at": None}


def test_a_forked_worker_uses_a_credential_provider_or_says_why_it_cannot(bucket):
    url, files = bucket.put("a", b"abcd"), []
    for provider in (dummy_credentials, lambda: dummy_credentials()):
        files += list_files(url, {"endpoint": bucket.proxy.url, "credential_provider": provider})
    importable, local = (data for data, *_ in in_workers(files, "fork", 1))
    assert importable == b"abcdabcd" and "storage_options must pickle" in local
