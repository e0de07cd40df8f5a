"""The snippets of docs/trainers.md and docs/post-training.md run as they stand, on one rank."""

import re

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.integrations.training import VOCABULARY, make_model, write_corpus
from tests.integrations.trl_job import make_tokenizer
from tests.support.docs import snippets_of
from tests.support.torchrun import ROOT

LOADERS, *SNIPPETS = snippets_of("docs/trainers.md")


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_a_snippet_trains_the_model(snippet, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "val"):
        (tmp_path / name).mkdir()
        write_corpus(tmp_path / name)
    if "init_device_mesh" in snippet:
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = make_model()
    before = model.lm_head.weight.detach().clone()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")

    exec(LOADERS + snippet, {"__name__": "snippet", "model": model, "tokenizer": tokenizer})

    after = model.state_dict()["lm_head.weight"]
    assert not torch.equal(before, getattr(after, "full_tensor", after.detach)().cpu())


def test_the_post_training_page_runs_and_shows_what_differs_from_stock_trl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The page's model is a hub name, so a small one in a folder of that name takes its place.
    name, model = "HuggingFaceTB/SmolLM2-135M-Instruct", make_model()
    make_tokenizer().save_pretrained(name)
    model.save_pretrained(name)
    data, *runs = snippets_of("docs/post-training.md")
    names = {"__name__": "snippet"}
    exec(data, names)
    for run in runs:
        exec(run, names)
        assert names["loader"].stats.samples == 9 and names["trainer"].state.epoch == 1
    tuned = model.from_pretrained("runs/sft-model")
    assert not torch.equal(*(each.model.layers[0].mlp.up_proj.weight for each in (model, tuned)))

    page = (ROOT / "docs/post-training.md").read_text("utf-8")
    diffs = re.findall(r"```diff\n(.*?)```", page, re.DOTALL)
    for diff, run in zip(diffs, runs[:2], strict=True):
        assert set(re.findall(r"^[ +](.*)", diff, re.MULTILINE)) <= set(run.splitlines())
        exec("\n".join(re.findall(r"^[ -](.*)", diff, re.MULTILINE)), names)
        assert type(names["trainer"]).__module__.startswith("trl.")
