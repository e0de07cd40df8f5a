"""steering.py, killed on 2 ranks and resumed on 3, against an unbroken run on 1."""

import io
import json
import re
from collections import defaultdict
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

import chunkdata as cd
from tests.examples import steering_job
from tests.support.recipes import run_cli
from tests.support.torchrun import finish, start_torchrun, torchrun

JOB = "-m", "tests.examples.steering_job"
KILLED_AT, SAVED_AT = 21, 16


def rows_by_step(folder, name):
    steps = defaultdict(list)
    for log in folder.glob(f"{name}-*.log"):
        for step, rows in map(json.loads, log.read_text().splitlines()):
            steps[step] += rows
    return {step: sorted(rows) for step, rows in steps.items()}


def losses_in(output):
    lines = re.findall(r"^((?:step|validation) \d+)  (.*)", output, re.MULTILINE)
    return {
        (title, name): float(loss)
        for title, figures in lines
        for name, loss in re.findall(r"(\w+) ([\d.]+)", figures)
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    broken, whole = tmp_path_factory.mktemp("broken"), tmp_path_factory.mktemp("whole")
    killed = finish(start_torchrun(2, *JOB, broken, "killed", KILLED_AT), check=False)
    assert "SIGKILL" in killed, killed[-6000:]
    resumed = torchrun(3, *JOB, broken, "resumed")
    with redirect_stdout(io.StringIO()) as printed:
        steering_job.run(whole, "whole")
    return SimpleNamespace(
        folder=broken,
        killed=killed,
        resumed=resumed,
        whole=printed.getvalue(),
        steps=rows_by_step(whole, "whole"),
    )


def test_it_has_the_rows_and_losses_of_an_unbroken_run(runs):
    assert f"From step {SAVED_AT} of {len(runs.steps)}, on 3 ranks" in runs.resumed
    before, after = (rows_by_step(runs.folder, name) for name in ("killed", "resumed"))
    assert {step: before[step] for step in range(KILLED_AT)} | after == runs.steps
    losses = losses_in(runs.killed) | losses_in(runs.resumed)
    assert losses == pytest.approx(losses_in(runs.whole), abs=2e-3)
    assert losses[f"step {len(runs.steps) - 1}", "web"] < losses["step 0", "web"] / 2


def test_the_run_has_all_that_its_recipe_promises(runs):
    shapes = [(len(rows), len(rows[0])) for _, rows in sorted(runs.steps.items())]
    assert shapes == [(4, 64)] * 12 + [(10, 64)] * 19 + [(5, 128)] * 13
    tokenizer = Tokenizer.from_file(str(runs.folder / "tokenizer/tokenizer.json"))
    texts = ["".join(tokenizer.decode_batch(runs.steps[n], False)) for n in range(len(shapes))]
    assert not any("<turn>" in text for text in texts[:31])
    assert "<turn>assistant\nIt is" in texts[31]
    assert "<fim_middle>" in "".join(texts)
    assert "BUY" in (runs.folder / "web/1.jsonl").read_text()
    assert "BUY" not in "".join(texts)
    assert re.search(r"left out, excluded\w*: [1-9]", runs.resumed)

    losses = losses_in(runs.whole)
    web, code = (round(losses["validation 15", name], 1) for name in ("web", "code"))
    assert f"from step 16: web {web / (web + code):.1%}" in runs.resumed
    rows = [tokenizer.decode(row) for step in range(16, 24) for row in runs.steps[step]]
    of_code = sum(bool(re.search("[(_]|x ", row)) for row in rows)
    assert of_code == pytest.approx(len(rows) * code / (web + code), abs=3)


def test_trace_gives_every_step(runs):
    recipe, checkpoints = runs.folder / "recipe.yaml", runs.folder / "checkpoints"
    loader = cd.load_recipe(recipe, batch_size=1)
    for step, rows in runs.steps.items():
        traced = cd.trace(loader, step, state=checkpoints)
        assert sorted(row["input_ids"] for row in traced.rows) == rows, step
    result = run_cli("trace", recipe, "--step=35", "--state", checkpoints, "--json")
    assert sorted(row["input_ids"] for row in result.json["rows"]) == runs.steps[35]
