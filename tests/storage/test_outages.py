"""A store's bad minutes, with the retries that users get by default."""

import time
from datetime import timedelta
from math import inf

import pytest
from torch.utils.data import DataLoader

from chunkdata.errors import ChunkDataError, ChunkDataWarning
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.folders import open_folder
from chunkdata.storage.listing import list_files
from tests.support.s3 import KEYS
from tests.support.servers import Server, serve_bytes


def defaults(server, **options):
    return {**KEYS, "endpoint": server.url, **options}


@pytest.mark.parametrize(
    ("fault", "key"), [(503, "a"), (429, "a"), ("cut", "a"), (503, "odd//a"), ("cut", "odd//a")]
)
def test_a_read_outlasts_four_bad_minutes_with_a_warning_in_each(bucket, clock, fault, key):
    (file,) = list_files(bucket.put(key, bytes(10_000)), defaults(bucket.proxy))
    bucket.inject(fault, inf, when=lambda request: clock.now < 240)
    with pytest.warns(ChunkDataWarning, match=f"{file.path} cannot be read.*Trying again") as said:
        assert file.read(0, 10_000) == bytes(10_000)
    assert 3 <= len(said) <= 4 and clock.now < 260


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_listing_and_writing_outlast_a_bad_minute_too(bucket, clock):
    options = defaults(bucket.proxy)
    bucket.inject(503, inf, when=lambda request: clock.now < end)
    end = 60
    open_folder(bucket.url, options).put("data/a", b"a")
    for path in ("data/a", "data/*"):
        end = clock.now + 60
        assert [file.name for file in list_files(f"{bucket.url}/{path}", options)] == ["a"]


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
@pytest.mark.parametrize(
    ("config", "seconds"), [({}, 300), ({"retry_timeout": timedelta(minutes=9)}, 540)]
)
def test_a_server_that_has_gone_is_waited_for_but_one_never_reached_is_not(
    loopback, clock, config, seconds
):
    def respond(request):
        reply = serve_bytes(request, b"a")
        reply.headers["Connection"] = "close"
        return reply

    with Server(respond) as server:
        options = defaults(server, retry_config=config)
        (file,) = list_files("s3://bucket/a", options)
    with pytest.raises(ChunkDataError, match=r"s3://bucket/a cannot be read.*Gave up after"):
        file.read(0, 1)
    assert seconds <= clock.now <= seconds + 15
    clock.now = 0
    with pytest.raises(ChunkDataError, match="Check the network and the endpoint"):
        list_files("s3://bucket/a", options)
    assert clock.now <= 30


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_an_interrupt_does_not_wait_for_the_retries_of_other_threads(bucket):
    (file,) = list_files(bucket.put("a", b"a"), defaults(bucket.proxy))
    bucket.requests.clear()
    bucket.inject(503, inf)

    def work(first):
        while first and not bucket.requests:
            time.sleep(0.01)
        if first:
            raise KeyboardInterrupt
        file.read(0, 1)

    with pytest.raises(KeyboardInterrupt):
        overlapped(work, [True, False])
    assert len(bucket.requests) <= 8


def read_through_a_warning(file):
    with pytest.warns(ChunkDataWarning, match="503"):
        return file.read(0, 1)


def test_a_forked_worker_retries_and_warns_too(bucket, clock):
    files = list_files(bucket.put("a", b"a"), defaults(bucket.proxy))
    bucket.inject(503, 5)
    options = {"collate_fn": read_through_a_warning, "multiprocessing_context": "fork"}
    assert list(DataLoader(files, None, num_workers=1, timeout=60, **options)) == [b"a"]


@pytest.mark.filterwarnings("ignore::chunkdata.ChunkDataWarning")
def test_a_long_upload_that_fails_at_its_end_is_tried_again(bucket, clock):
    bucket.inject(lambda request: clock.pause(600) and 503, 4)
    open_folder(bucket.url, defaults(bucket.proxy)).put("a", b"a")
    assert len(bucket.requests) == 5
