"""The snippets of the pages on chat tasks, and the code that examples/dpo.py shares with them."""

import importlib
from pathlib import Path

import pytest
import torch

import chunkdata as cd
from chunkdata.models.forms import Form
from tests.support.conversations import tiny_model
from tests.support.docs import snippets_of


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
