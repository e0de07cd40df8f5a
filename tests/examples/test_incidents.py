"""The page on recipes, with every block run in order, and the scripted story of incidents."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.data import write_jsonl
from tests.support.docs import follow
from tests.support.recipes import run_cli, save_bytewise
from tests.support.torchrun import ROOT


def test_the_page_on_recipes_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("openai-community").mkdir()
    save_bytewise(Path("openai-community/gpt2"))
    for name in ["code/0", *(f"web/{number}" for number in range(5))]:
        Path(name).parent.mkdir(exist_ok=True)
        field = "content" if "code" in name else "text"
        rows = [{field: f"This is document {number} of {name}. " * 5} for number in range(200)]
        write_jsonl(f"{name}.jsonl", rows)
    assert "chunkdata plan" in "".join(follow("docs/recipes.md", {}))
    assert Path("mixture.svg").is_file()


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    folder = tmp_path_factory.mktemp("story") / "run"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    arguments = [sys.executable, ROOT / "examples" / "steering.py", folder]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-6000:]
    return folder, result.stdout


def log_of(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.log").read_text().splitlines()]


def test_the_story_accounts_for_every_token_and_its_steps_can_be_traced(story):
    folder, output = story
    assert re.findall(r"resumed on (\d) ranks", output) == ["3", "3", "2", "2"]
    assert re.search(
        r"SIGKILL.*added: '8.jsonl'.*3.jsonl, line.*removed: '3.jsonl'.*Skipped.*seq_len is 64",
        output,
        re.DOTALL,
    )
    figures = {k: int(n.replace(",", "")) for k, n in re.findall(r"\n  (\w+): ([\d,]+)", output)}
    text = "".join(path.read_text() for path in folder.glob("web/*"))
    in_files = sum(len(ids.split(",")) for ids in re.findall(r"\[([\d, ]+)\]", text))
    assert figures["delivered"] + figures["skipped"] + figures["removed"] == in_files
    assert min(figures["skipped"], figures["removed"]) > 0 == figures["lost"]

    attempts, (skip,) = log_of(folder, "steps"), log_of(folder, "skipped")
    steps = {each["step"]: each for each in attempts if each["step"] not in skip["steps"]}
    assert sorted([*steps, *skip["steps"]]) == list(range(-(-126_000 // (12 * 64))))
    # What was lost in the kill on 2 ranks came again on 3.
    first = [each for each in attempts if each["recipe"] == "first"]
    assert max(Counter(each["step"] for each in first).values()) == 2
    assert all(sorted(each["rows"]) == sorted(steps[each["step"]]["rows"]) for each in first)

    for recipe in ("first", "grown", "mended", "longer"):
        own = [step for step, each in steps.items() if each["recipe"] == recipe]
        for step in (min(own), max(own)):
            rows = [[max(token, 0) for token in row] for row in steps[step]["rows"]]
            flags = [f"--step={step}", f"--global-batch={len(rows)}", "--json", "--adapt"]
            result = run_cli(
                "trace", folder / f"{recipe}.yaml", *flags, "--state", folder / "checkpoints"
            )
            assert result.code == 0, result.err
            assert sorted(row["input_ids"] for row in result.json["rows"]) == sorted(rows)
