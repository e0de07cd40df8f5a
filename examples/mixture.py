"""Pretrain on two sources in fixed shares. A source that runs out is reshuffled and repeats.

torchrun --nproc-per-node=2 examples/mixture.py "web/*.jsonl" "code/*.jsonl" --weights 0.8 0.2
"""

import argparse
from itertools import islice

import torch
from common import mean_over_ranks, say, small_llama, start_ranks, stop_ranks
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer

import chunkdata as cd


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", help="a file, folder or glob")
    parser.add_argument("second", help="another")
    parser.add_argument("--weights", type=float, nargs=2, default=[0.8, 0.2], help="of tokens")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    device = start_ranks()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    task = cd.Pretrain(tokenizer, args.seq_len)
    sources = {
        "first": cd.open_dataset(args.first, task),
        "second": cd.open_dataset(args.second, task),
    }
    mixture = cd.CombinedDataset(sources, args.weights, cycle=True)
    model = DistributedDataParallel(small_llama(len(tokenizer)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    with cd.ChunkLoader(mixture, args.batch_size) as loader:
        for batch in islice(loader, args.steps):  # A cycling mixture has no end of its own.
            loss = model(**batch.for_model(model)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if loader.step % 10 == 0:
                say(f"step {loader.step}  loss {mean_over_ranks(loss):.3f}")

    for name, source in loader.stats.sources.items():
        say(f"{name}: {source.share:.1%} of rows, {source.passes + source.progress:.2f} passes")


if __name__ == "__main__":
    main()
    stop_ranks()
