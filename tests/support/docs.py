"""The code of the manual, for the tests that run it."""

import functools
import io
import os
import re
import runpy
import shlex
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from chunkdata.tokenizing.tokenizer import Tokenizer
from tests.support.conversations import tiny_model
from tests.support.recipes import run_cli
from tests.support.torchrun import ROOT

MEASURED = re.compile(r"(?:(?<=loss )|(?<=perplexity ))[\d.]+")
TIMED = re.compile(r"waited [\d.]+ s")
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks_of(page):
    """Each fenced block's language and text."""
    return re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def snippets_of(page):
    snippets = [text for language, text in blocks_of(page) if language == "python"]
    assert snippets
    return snippets


def set_up_for_guides(folder, monkeypatch):
    """As docs/start.md says, but with a tiny model behind the chat model's name."""
    from huggingface_hub import hf_hub_download

    (folder / "tests").symlink_to(ROOT / "tests")
    (folder / "runs" / "guides").mkdir(parents=True)
    monkeypatch.chdir(folder / "runs" / "guides")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    runpy.run_path(ROOT / "examples" / "make_data.py")

    tiny_model().save_pretrained(CHAT_MODEL)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        Path(CHAT_MODEL, name).symlink_to(hf_hub_download(CHAT_MODEL, name))
    # One guide loads the same tokenizer a dozen times, at most of a second each.
    load, cached = Tokenizer.of, functools.cache(Tokenizer.of)
    monkeypatch.setattr(
        Tokenizer, "of", lambda it, **how: (cached if isinstance(it, str) else load)(it, **how)
    )


def run_block(language, text, names):
    """Does what a reader would do with a block, and returns what that prints."""
    with redirect_stdout(io.StringIO()) as printed:
        if language == "yaml":
            Path(text.split()[1]).write_text(text)  # its first line is "# name"
        elif language == "python":
            exec(text, names)
        for line in text.splitlines() if language == "bash" else ():
            if line.startswith("chunkdata "):
                result = run_cli(*shlex.split(line)[1:])
                assert result.out and (result.code == 0 or "bad row" in result.out), result.err
                print(result.out, end="")
            else:
                subprocess.run(line, shell=True, check=True)
    return printed.getvalue().replace(os.getcwd() + os.sep, "")


def follow(page, names):
    """Runs a page's `yaml`, `python` and `bash` blocks in order, and yields each once it has run.

    A `text` block must be what the block before it printed, but for rounding in a loss. Output that
    depends on the machine stands in a block with no language, and `sh` blocks are not run.
    """
    printed = None
    for language, text in blocks_of(page):
        if language == "text":
            got, shown = (TIMED.sub("", MEASURED.sub("", each)) for each in (printed, text))
            assert got == shown
            got, shown = ([*map(float, MEASURED.findall(each))] for each in (printed, text))
            assert got == pytest.approx(shown, rel=0.005)
        else:
            printed = run_block(language, text, names)
            yield text
