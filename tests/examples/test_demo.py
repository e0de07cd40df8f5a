import importlib
import os
import re
import subprocess
import sys

import pytest

from tests.examples.job import run_example
from tests.support.data import write_jsonl
from tests.support.torchrun import ROOT


def counts(output, what):
    return [int(n.replace(",", "")) for n in re.findall(rf"tokens {what}: +([\d,]+)", output)]


def test_the_demo_runs_offline_with_one_falling_loss_curve_on_1_and_2_ranks():
    command = [sys.executable, "examples/demo.py", "--byte-tokenizer", "--documents=70"]
    environment = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.findall(r"Training on (\d)", result.stdout) == ["1", "2"]
    losses = [float(loss) for loss in re.findall(r"([\d.]+) #", result.stdout)]
    assert losses[-1] < losses[0] - 1
    assert losses[::2] == pytest.approx(losses[1::2], abs=1e-3)
    assert re.search(r"^(\d+) of \1 steps held the same rows", result.stdout, re.MULTILINE)
    assert min(counts(result.stdout, "delivered")) > 5000
    assert counts(result.stdout, "repeated") == counts(result.stdout, "lost") == [0, 0]


def test_the_demo_fails_when_other_tokens_arrive_than_it_expects(tmp_path, capsys):
    write_jsonl(tmp_path / "other.jsonl", [{"text": "\0" * 5}])
    with pytest.raises(SystemExit, match="exactly once"):
        run_example("demo.py", "--byte-tokenizer", "--documents=1", f"--corpus={tmp_path}")
    output = capsys.readouterr().out
    assert counts(output, "repeated") == [5]
    assert counts(output, "lost")[0] > 40


@pytest.mark.parametrize("other", [{"loss": 2.0, "rows": [[2]]}, {"loss": 2.1, "rows": [[1]]}])
def test_the_demo_fails_when_the_two_runs_differ(other, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    with pytest.raises(SystemExit, match="not the same"):
        importlib.import_module("demo").compare([{"loss": 2.0, "rows": [[1]]}], [other])
