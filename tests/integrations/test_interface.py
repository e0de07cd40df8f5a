"""Adapters use only what CONTRIBUTING.md documents of a loader."""

import ast
import re

import pytest

import chunkdata as cd
from tests.support.torchrun import ROOT

ADAPTERS = sorted((ROOT / "chunkdata" / "integrations").rglob("*.py"))
TABLE = (ROOT / "CONTRIBUTING.md").read_text("utf-8").split("| Of the loader |")[1].split("\n\n")[0]
DOCUMENTED = set(re.findall(r"`(\w+)[`(]", TABLE))
# What adapters may import from the loader's package, beside the functions of `adapting`.
CLASSES = {"ChunkLoader", "LossBySource"}


@pytest.fixture(scope="module")
def attributes():
    return set(dir(cd.load(cd.SequenceReader([1]), batch_size=1)))


def undocumented(source, attributes):
    """By names alone, so a private attribute is found under whatever name the loader has."""
    private = {name for name in attributes if re.match("_[^_]", name)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            is_own = owner in ("self", "super()")
            is_loader = re.search(r"(\bloader|train_dataset|\b_train)$", owner)
            is_private = node.attr in private and not is_own
            if is_private or (is_loader and node.attr not in DOCUMENTED):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in private:  # as for getattr
            yield node.value
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("chunkdata.loader"):
            allowed = DOCUMENTED if node.module.endswith(".adapting") else CLASSES
            yield from (each.name for each in node.names if each.name not in allowed)


@pytest.mark.parametrize("path", ADAPTERS, ids=lambda path: path.name)
def test_an_adapter_keeps_to_the_documented_interface(path, attributes):
    assert list(undocumented(path.read_text("utf-8"), attributes)) == []


@pytest.mark.parametrize(
    "line",
    [
        "loader._engine.mute('x')",
        "other._engine",
        "getattr(each, '_engine')",
        "self.train_dataset.origins",
        "from chunkdata.loader.ledger import Ledger",
        "from chunkdata.loader.loader import engine_of",
    ],
)
def test_a_use_of_anything_else_is_found(line, attributes):
    assert list(undocumented(line, attributes))
