"""A model's perplexity on raw text. The number of ranks does not change the result.

torchrun --nproc-per-node=2 examples/evaluate.py "held-out/*.jsonl" --model runs/pretrain/model
"""

import argparse
import math

import torch
import torch.distributed as dist
from common import say, start_ranks, stop_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer

import chunkdata as cd


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", help="files, folders or globs")
    parser.add_argument("--model", default="runs/pretrain/model", help="a folder or hub name")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args()

    device = start_ranks()
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device).eval()
    # "concatenate" cuts a document wherever its row ends, which depends on its neighbours.
    # "best_fit" cuts it only every seq_len tokens, so each token always has the same context.
    task = cd.Pretrain(AutoTokenizer.from_pretrained(args.model), args.seq_len, packing="best_fit")
    loader = cd.load(args.paths, task, batch_size=args.batch_size, shuffle=False)

    # Counted here, since loader.stats adds up all epochs, and a loop may evaluate many times.
    sums = torch.zeros(2, dtype=torch.float64, device=device)
    with torch.no_grad():
        for batch in loader:
            # Sum over targets and divide once: a mean of batch means depends on the batches.
            sums[0] += model(**batch.for_model(model) | {"num_items_in_batch": 1}).loss
            sums[1] += (batch["labels"] != -100).sum()
    dist.all_reduce(sums)
    total, targets = sums.tolist()
    if not targets:
        raise SystemExit("These files have no text to evaluate.")

    say(f"perplexity {math.exp(total / targets):.4f} over {targets:,.0f} targets")


if __name__ == "__main__":
    main()
    stop_ranks()
