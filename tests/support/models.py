import torch
from transformers import LlamaConfig, LlamaForCausalLM


def tiny_llama(vocabulary=256, attention="sdpa"):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,  # large, so that a leak between documents shows
        attn_implementation=attention,
    )
    return LlamaForCausalLM(config)


def mean_loss_one_by_one(model, documents):
    """The oracle: each document alone, with no packing and no chunkdata."""
    total = 0
    for ids in map(torch.tensor, documents):
        logits = model(ids[None]).logits[0]
        total += torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum")
    return total / sum(len(ids) - 1 for ids in documents)
