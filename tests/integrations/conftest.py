import pytest

from tests.integrations.launching import job, launch, reset_accelerate  # noqa: F401
from tests.integrations.training import write_corpus


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    reset_accelerate()


@pytest.fixture
def folder(tmp_path):
    return write_corpus(tmp_path)
