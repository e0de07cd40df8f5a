"""examples/sft.py and examples/dpo.py on 2 ranks, and the snippets in the tasks' docs."""

import importlib
import math
import re
from pathlib import Path

import pytest
import torch

import chunkdata as cd
from chunkdata.models.isolation import Form
from tests.support.conversations import chat, tiny_model
from tests.support.data import write_jsonl
from tests.support.docs import snippets_of
from tests.support.torchrun import torchrun


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_sft_example_learns_from_a_file_and_saves_its_model(tmp_path):
    rows = [{"messages": chat(f"Is {n} a number?", "Yes, it is.", system="S")} for n in range(41)]
    data = write_jsonl(tmp_path / "chats.jsonl", rows)
    options = "--data", data, "--seq-len=64", "--epochs=1", f"--output={tmp_path / 'model'}"
    output = torchrun(2, "examples/sft.py", *options)
    assert losses(output)[-1] < losses(output)[0] / 2
    assert "41 conversations; left out: {}; changed: {}" in output
    assert (tmp_path / "model" / "model.safetensors").is_file()


def test_the_dpo_example_learns_from_its_own_pairs():
    output = torchrun(2, "examples/dpo.py", "--batch-size=1", "--pack")
    # The model starts out equal to its reference.
    assert losses(output)[0] == pytest.approx(math.log(2), abs=1e-3)
    assert losses(output)[-1] < 0.5
    assert "35 pairs; left out: {}; changed: {}" in output


@pytest.mark.parametrize("page", ["tasks.md", "sample-shapes.md"])
def test_the_snippets_in_the_docs_run(page, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda name: tiny_model())
    snippets = snippets_of(f"docs/{page}")
    assert len(snippets) > 1
    exec("".join(snippets), {})


def test_the_dpo_code_serves_a_model_that_takes_one_row(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    margins = importlib.import_module("dpo").margins
    (snippet,) = (each for each in snippets_of("docs/tasks.md") if "sum_per_side" in each)
    model, results = tiny_model().eval(), []
    for form in Form.POSITIONS, Form.ONE_ROW:
        monkeypatch.setattr("chunkdata.batch.batch.form_for", lambda *_, form=form: form)
        names = {"cd": cd, "model": model, "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"}
        exec(snippet.replace("batch_size=1", "batch_size=2"), names)
        results.append((names["chosen"] - names["rejected"], margins(model, names["batch"])))
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)
