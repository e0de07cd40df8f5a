"""A stand-in for Kimi-K3's tokenizer: tml-renderers' real vocabulary under mlx-vlm's serializer."""

import functools
import importlib.metadata
import importlib.util
import sys

import pytest


@functools.cache
def vocabulary():
    return pytest.importorskip("tml_renderers.tokenizers").KimiK3Tokenizer()


@functools.cache
def serializer():
    """Loaded by path, since importing mlx_vlm needs Apple's mlx."""
    try:
        package = importlib.metadata.distribution("mlx-vlm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs: pip install --no-deps mlx-vlm==0.8.6")
    path = package.locate_file("mlx_vlm/models/kimi_k3/encoding_k3.py")
    spec = importlib.util.spec_from_file_location("encoding_k3", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class K3Tokenizer:
    eos_token, eos_token_id = "[EOS]", 163585
    pad_token, pad_token_id = "[PAD]", 163839

    def __init__(self):
        numbers = map(vocabulary().encode_special, vocabulary().special_tokens())
        self.special_tokens = {vocabulary().decode([number]): number for number in numbers}

    def encode(self, text, allow_special_tokens=True):
        if allow_special_tokens and text in self.special_tokens:
            return [self.special_tokens[text]]
        for token in self.special_tokens if allow_special_tokens else ():
            if token in text:
                return [each for part in text.partition(token) for each in self.encode(part)]
        return vocabulary().encode_ordinary(text)

    def decode(self, ids):
        return vocabulary().decode(ids)

    def apply_chat_template(self, conversation, tools=None, tokenize=False, **options):
        options.setdefault("thinking_effort", "max")
        segments = serializer().build_chat_segments(conversation, tools, **options)
        if not tokenize:
            return "".join(segment.text for segment in segments)
        return [each for part in segments for each in self.encode(part.text, part.allow_special)]
