"""The guide and the example, with SmolVLM's processor and a tiny model behind its name."""

import re

import pytest
import torch
import transformers

from tests.examples.job import run_example
from tests.support.docs import follow
from tests.support.images import SMOLVLM


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    layers = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config.vision_config.update(layers | {"num_attention_heads": 1})
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config.text_config.update(layers | heads)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig.from_pretrained(SMOLVLM)
    kind = transformers.AutoModelForImageTextToText
    monkeypatch.setattr(kind, "from_pretrained", lambda name, dtype: model)
    monkeypatch.chdir(tmp_path)
    return model


def test_the_guide_prints_what_it_shows(model):
    before = model.model.connector.modality_projection.proj.weight.clone()
    assert len(list(follow("docs/vision.md", {}))) == 9
    assert not torch.equal(before, model.model.connector.modality_projection.proj.weight)


def test_the_example_learns_what_only_the_images_tell(capsys):
    run_example("vision.py", "--signs=240", "--learning-rate=0.01")
    before, after = map(int, re.findall(r"(\d+) of 12 new", out := capsys.readouterr().out))
    assert before == 0 and after >= 10, out  # Without looking it could get 4.
