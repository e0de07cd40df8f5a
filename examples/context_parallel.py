"""Train on rows too long for one GPU: each rank takes some columns of every row.

torchrun --nproc-per-node=4 examples/context_parallel.py "data/*.jsonl" --context-ranks=2

The attention here gathers all keys and values, which is the simplest kind that is right.
"""

import argparse

import torch
import torch.distributed as dist
from common import mean_over_ranks, say, small_llama, start_ranks, stop_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel
from transformers import AttentionInterface, AutoTokenizer

import chunkdata as cd


class Gather(torch.autograd.Function):
    """All ranks' columns, in the order of the ranks."""

    @staticmethod
    def forward(context, tensor, axis, group):
        context.axis, context.group = axis, group
        parts = [tensor.new_empty(tensor.shape) for _ in range(group.size())]
        dist.all_gather(parts, tensor.contiguous(), group)
        return torch.cat(parts, axis)

    @staticmethod
    def backward(context, gradient):
        group, total = context.group, gradient.contiguous().clone()
        dist.all_reduce(total, group=group)
        return total.chunk(group.size(), context.axis)[group.rank()], None, None


def attention(module, query, key, value, mask, *, position_ids, segment_ids, group, scaling, **_):
    """A token sees the earlier ones of its own document, whichever rank holds them."""
    key, value = (Gather.apply(each, 2, group) for each in (key, value))
    same = segment_ids[:, :, None] == Gather.apply(segment_ids, 1, group)[:, None]
    earlier = position_ids[:, :, None] >= Gather.apply(position_ids, 1, group)[:, None]
    visible = (same & earlier)[:, None]
    output = scaled_dot_product_attention(query, key, value, visible, scale=scaling)
    return output.transpose(1, 2), None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", help="files, folders or globs")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--context-ranks", type=int, default=2, help="ranks that share each row")
    args = parser.parse_args()

    device, size = start_ranks(), args.context_ranks
    shape = dist.get_world_size() // size, size
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "context"))
    group = mesh.get_group("context")
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    # Ranks that share rows get the same batches.
    task = cd.Pretrain(tokenizer, args.seq_len)
    loader = cd.load(args.paths, task, batch_size=args.batch_size, group=mesh.get_group("data"))

    AttentionInterface.register("gathering", attention)
    llama = small_llama(len(tokenizer)).to(device)
    llama.set_attn_implementation("gathering")
    llama.isolates_documents = True  # An attention that communicates cannot be probed.
    model = DistributedDataParallel(llama)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for step, batch in enumerate(loader):
        shard = batch.shard_sequence(group.rank(), size, balanced=True).to(device)
        output = model(**shard.for_model(model), segment_ids=shard["segment_ids"], group=group)
        # The shards' losses add up to the batch's, but DDP averages over them.
        loss = output.loss * size
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}  loss {mean_over_ranks(loss):.5f}")


if __name__ == "__main__":
    main()
    stop_ranks()
