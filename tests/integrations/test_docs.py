"""The snippets of docs/trainers.md run as they stand, on one rank."""

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.integrations.training import VOCABULARY, make_model, write_corpus
from tests.support.docs import snippets_of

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
