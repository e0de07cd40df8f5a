import os
import re
import subprocess
import sys

import pytest

from tests.examples.job import run_example
from tests.support.data import write_jsonl
from tests.support.torchrun import ROOT


def count(output, what):
    return int(re.search(rf"tokens {what}: +([\d,]+)", output)[1].replace(",", ""))


def test_the_demo_runs_offline_with_a_falling_loss_and_each_token_once():
    command = [sys.executable, "examples/demo.py", "--byte-tokenizer", "--documents=70"]
    environment = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", result.stdout)]
    assert losses[-1] < losses[0] - 1
    assert count(result.stdout, "delivered") > 5000
    assert count(result.stdout, "repeated") == count(result.stdout, "lost") == 0


def test_the_demo_fails_when_other_tokens_arrive_than_it_expects(tmp_path, capsys):
    write_jsonl(tmp_path / "other.jsonl", [{"text": "\0" * 5}])
    with pytest.raises(SystemExit, match="exactly once"):
        run_example("demo.py", "--byte-tokenizer", "--documents=1", f"--corpus={tmp_path}")
    output = capsys.readouterr().out
    assert count(output, "repeated") == 5
    assert count(output, "lost") > 40
