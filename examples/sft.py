"""Fine-tune a small Llama with DDP on packed conversations.

torchrun --nproc-per-node=2 examples/sft.py
torchrun --nproc-per-node=2 examples/sft.py --data "chats/*.jsonl" --seq-len 1024

With no --data it makes up conversations about sums.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from common import mean_over_ranks, say, small_llama, start_ranks, stop_ranks
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer

import chunkdata as cd


def sums():
    return [
        {
            "messages": [
                {"role": "system", "content": "You add numbers."},
                {"role": "user", "content": f"What is {a} + {b}?"},
                {"role": "assistant", "content": f"The sum is {a + b}."},
            ]
        }
        for a in range(10)
        for b in range(10)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", help="files, folders or globs")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--output", type=Path, help="a folder to save the model in")
    args = parser.parse_args()

    device = start_ranks()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    data = args.data or cd.SequenceReader(sums())
    loader = cd.load(data, cd.SFT(tokenizer, args.seq_len), batch_size=args.batch_size)
    llama = small_llama(len(tokenizer)).to(device)
    model = DistributedDataParallel(llama)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for epoch in range(args.epochs):
        loader.dataset.reset(epoch)
        for step, batch in enumerate(loader):
            # The loss is per assistant token, over all ranks.
            loss = model(**batch.for_model(model)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 4 == 0:
                say(f"epoch {epoch}  step {step}  loss {mean_over_ranks(loss):.3f}")

    stats = loader.stats
    say(f"{stats.samples} conversations; left out: {stats.left_out}; changed: {stats.changed}")
    if args.output and dist.get_rank() == 0:
        llama.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
    stop_ranks()
