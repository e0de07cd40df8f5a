"""Without its trainer, an adapter names the extra that installs it."""

import configparser
import importlib
import sys

import pytest

from tests.support.torchrun import ROOT


@pytest.mark.parametrize(
    ("adapter", "missing", "extra"),
    [
        ("transformers", "accelerate", "transformers"),
        ("transformers", "transformers", "transformers"),
        ("trl", "trl", "trl"),
        ("lightning", "lightning", "lightning"),
        ("torchtitan", "torchtitan", "torchtitan"),
    ],
)
def test_importing_an_adapter_names_the_extra(adapter, missing, extra, monkeypatch):
    name = f"chunkdata.integrations.{adapter}"
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=rf"needs {missing}, .*\[{extra}\] extra"):
        importlib.import_module(name)

    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert f"{missing}>=" in setup["options.extras_require"][extra]
