"""Conversations, a real chat tokenizer and a tiny real model for the tests of the chat tasks."""

import functools

import torch

import chunkdata as cd
from chunkdata.tokenizing.tokenizer import Tokenizer
from tests.support.chat import SMOL

STOP = "<|im_end|>"


@functools.cache
def reference_tokenizer(name=SMOL):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@functools.cache
def tokenizer(name=SMOL):
    """Made once, since wrapping a tokenizer takes a second."""
    return Tokenizer(reference_tokenizer(name))


def chat(*texts, system=None):
    """Messages that alternate between the user and the assistant."""
    messages = [{"role": "system", "content": system}] if system else []
    return messages + [
        {"role": ("user", "assistant")[number % 2], "content": text}
        for number, text in enumerate(texts)
    ]


def reference_ids(messages, **options):
    return reference_tokenizer().apply_chat_template(messages, return_dict=False, **options)


def decode(ids):
    return reference_tokenizer().decode(ids)


def runs(ids, mask):
    """The text of each stretch of a row where the mask is set."""
    stretches, inside = [], False
    for token, chosen in zip(ids.tolist(), mask.tolist(), strict=True):
        if chosen and not inside:
            stretches.append([])
        if inside := chosen:
            stretches[-1].append(token)
    return list(map(decode, stretches))


def targets(batch):
    return [text for row in batch["labels"] for text in runs(row, row != -100)]


def segments(batch):
    """The ids of each document of a batch."""
    return [
        ids[numbers == number].tolist()
        for ids, numbers in zip(batch["input_ids"], batch["segment_ids"], strict=True)
        for number in range(1, int(numbers.max()) + 1)
    ]


def load_all(rows, task, batch_size=64, **options):
    """The batches of rows, in order, and the loader's stats."""
    source = cd.SequenceReader(rows) if isinstance(rows, list) else rows
    with cd.load(source, task, batch_size=batch_size, shuffle=False, **options) as loader:
        return list(loader), loader.stats


def one_batch(rows, task, batch_size=None, **options):
    (batch,), stats = load_all(rows, task, batch_size or len(rows), **options)
    return batch, stats


def tiny_model(kind="llama", attention="sdpa"):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind,
        vocab_size=tokenizer().vocabulary_size,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        # Large weights, so that a leak between documents shows.
        initializer_range=0.5,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=None,
    )
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
