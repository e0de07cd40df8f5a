import pytest

from tests.support.s3 import bucket, s3_server  # noqa: F401
from tests.support.servers import only_loopback


@pytest.fixture
def loopback():
    with only_loopback() as refuser:
        yield refuser
