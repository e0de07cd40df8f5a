import pytest

from tests.support.recipes import save_bytewise, write_corpus


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_corpus(tmp_path_factory.mktemp("run [1]"))
    save_bytewise(folder / "tokenizer")
    return folder


@pytest.fixture
def write(folder):
    def write(text, encoding="utf-8"):
        (folder / "recipe.yaml").write_bytes(text.encode(encoding))
        return folder / "recipe.yaml"

    return write
