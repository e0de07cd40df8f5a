"""What the examples share: starting and stopping ranks, and a model small enough for a laptop."""

import gc
import os

import torch
import torch.distributed as dist


def start_ranks():
    """Start the process group, with or without torchrun, and return this rank's device."""
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    store, rank, ranks = dist.HashStore(), 0, 1
    if "RANK" in os.environ:
        store, rank, ranks = next(dist.rendezvous("env://"))
    if os.environ.get("GROUP_WORLD_SIZE") == "1":
        # torchrun keeps its store over a restart, with the dead ranks' addresses in it. Each
        # attempt gets keys of its own. (Several machines may count their attempts differently.)
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    return device


def stop_ranks():
    """Call it once the DDP model is out of scope: one that outlives a gloo group can deadlock."""
    gc.collect()
    dist.destroy_process_group()


def say(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def mean_over_ranks(loss):
    """A rank's loss is its part of the step's; their mean is the loss per target."""
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def small_llama(vocab_size, width=64):
    from transformers import LlamaConfig, LlamaForCausalLM  # slow, and not every example needs it

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)
