"""The snippets of docs/trainers.md and of the guides that use TRL run as they stand."""

import re

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.integrations.training import VOCABULARY, make_model, write_corpus
from tests.support.docs import blocks_of, follow, set_up_for_guides, snippets_of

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

    names = {"__name__": "snippet", "model": model, "tokenizer": tokenizer}
    exec(LOADERS + snippet, names)

    if "dcp.load" in snippet:
        assert (names["resumed"].epoch, names["resumed"].stats) == (1, names["loader"].stats)
    after = model.state_dict()["lm_head.weight"]
    assert not torch.equal(before, getattr(after, "full_tensor", after.detach)().cpu())


@pytest.mark.parametrize(
    ("guide", "samples"), [("fine-tune", [24]), ("post-training", [9, 9, 9, 5])]
)
def test_a_guide_trains_and_shows_what_differs_from_stock_trl(
    guide, samples, tmp_path, monkeypatch
):
    set_up_for_guides(tmp_path, monkeypatch)
    page, names, trained = f"docs/{guide}.md", {"__name__": "snippet"}, []
    for block in follow(page, names):
        if "\ntrainer.train()" in block:
            trained.append((names["loader"].stats.samples, names["trainer"].state.epoch))
    assert trained == [(count, 1) for count in samples]
    if guide == "fine-tune":
        both = map(AutoModelForCausalLM.from_pretrained, [names["base"], "runs/sft-model"])
        assert not torch.equal(*(each.model.layers[0].mlp.up_proj.weight for each in both))

    (diff,) = (text for language, text in blocks_of(page) if language == "diff")
    assert set(re.findall(r"^[ +](.*)", diff, re.MULTILINE)) <= set(
        snippets_of(page)[0].splitlines()
    )
    exec("\n".join(re.findall(r"^[ -](.*)", diff, re.MULTILINE)), names)
    assert type(names["trainer"]).__module__.startswith("trl.")
