"""Stock chat templates, tokenizers that know their markers, and conversations to try on them."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from chunkdata.chat.registry import make_renderer
from chunkdata.chat.renderer import Conversation
from chunkdata.tokenizing.tokenizer import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
STOCK = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
_MARKER = re.compile(r"<[|｜/]?[\w▁]+[|｜]?>|\[/?[A-Z_]{3,}\]|<\|\"\|>")


def template(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def universal_tokenizer():
    """A small real vocabulary, with the markers of all the stock templates as special tokens."""
    import transformers

    texts = [template(name) for name in STOCK]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([*texts, "a\n\n\nb \n\n" * 500], trainer)
    markers = {tag for text in texts for tag in _MARKER.findall(text)}
    inner.add_special_tokens(sorted(markers - {"<required>", "</required>"}))  # written from a key
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<|bos|>", eos_token="<|eos|>"
    )


@cache
def sentencepiece(style, **token_options):
    """A Llama-like tokenizer, which adds BOS and puts a space before texts."""
    import transformers

    inner = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    corpus = ["Hello there you are user assistant [INST] [/INST] Fine Again Sure Be brief"] * 9
    inner.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(show_progress=False))
    spec = json.loads(inner.to_str())
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    inner = tokenizers.Tokenizer.from_str(json.dumps(spec | {"pre_tokenizer": None}))
    if style == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(steps)
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    markers = ["<|user|>", "<|assistant|>", "<|system|>", "<|end|>", "<|im_start|>", "<|im_end|>"]
    inner.add_special_tokens(["<s>", "</s>"])
    inner.add_special_tokens([AddedToken(m, normalized=False, **token_options) for m in markers])
    inner.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", inner.token_to_id("<s>"))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>"
    )


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def chat(*texts, **options):
    """User and assistant in turn. A dict stands for itself."""
    roles = ("user", "assistant")
    messages = [t if isinstance(t, dict) else say(roles[n % 2], t) for n, t in enumerate(texts)]
    return Conversation(messages, **options)


def call(name, arguments, identifier="call00001"):
    return {
        "type": "function",
        "function": {"name": name, "arguments": arguments},
        "id": identifier,
    }


def tool(name="weather", description="Tells the weather."):
    properties = {"city": {"type": "string", "description": "Where."}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def tool_chat(city='Zürich "old"', name="weather", description="Tells the weather.", result="Sun"):
    return chat(
        "Question one?",
        say("assistant", "", tool_calls=[call(name, {"city": city, "days": 2})]),
        say("tool", result, name=name, tool_call_id="call00001"),
        "Answer two.",
        tools=[tool(name, description)],
    )


def trained(renderer, rendered):
    """The text of each span."""
    return [renderer.tokenizer.decode(rendered.ids[a:b]) for _, a, b in rendered.spans]


def mask(rendered):
    result = np.zeros(len(rendered.ids), bool)
    for _, start, stop in rendered.spans:
        result[start:stop] = True
    return result


@cache
def stock_renderer(name):
    return make_renderer(_wrapped_universal_tokenizer(), chat_template=template(name))


@cache
def _wrapped_universal_tokenizer():
    return Tokenizer(universal_tokenizer())
