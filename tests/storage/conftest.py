import pytest

from chunkdata.storage import retries
from chunkdata.storage.buckets import clients
from tests.support.s3 import QUICK_RETRIES, bucket, s3_server  # noqa: F401
from tests.support.servers import only_loopback


@pytest.fixture
def loopback():
    with only_loopback() as refuser:
        yield refuser


class Clock:
    now = 0

    def monotonic(self):
        return self.now

    def pause(self, seconds):
        self.now += seconds
        return True


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only, and at once, between retries."""
    clock = Clock()
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(retries, "pause", clock.pause)
    monkeypatch.setitem(clients._CLIENT_RETRIES, "backoff", QUICK_RETRIES["backoff"])
    return clock
