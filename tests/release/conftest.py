import pytest

from tests.release import corpus


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return corpus.generate(tmp_path_factory.mktemp("release"))
