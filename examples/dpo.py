"""Train a small Llama with DPO and DDP on preference pairs.

torchrun --nproc-per-node=2 examples/dpo.py
torchrun --nproc-per-node=2 examples/dpo.py --data "pairs/*.jsonl" --seq-len 2048 --pack

With no --data it makes up pairs that prefer an answer to a refusal.
"""

import argparse
import copy

import torch
from common import mean_over_ranks, say, small_llama, start_ranks, stop_ranks
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer

import chunkdata as cd


def sums():
    return [
        {
            "system": "You add numbers.",
            "prompt": f"What is {a} + {b}?",
            "chosen": f"The sum is {a + b}.",
            "rejected": "I would rather not say.",
        }
        for a in range(5)
        for b in range(7)
    ]


def margins(model, batch):
    """For each pair, the log-probability of the chosen answer less that of the rejected one."""
    # Some models are given the batch as one row.
    logits = model(**batch.for_model(model)).logits.reshape(*batch["input_ids"].shape, -1)[:, :-1]
    targets = batch["input_ids"][:, 1:]
    losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    chosen, rejected = batch.sum_per_side(-losses.view_as(targets))
    return chosen - rejected


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", help="files, folders or globs")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=160)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--pack", action="store_true", help="put several pairs in a row")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--beta", type=float, default=0.1)
    args = parser.parse_args()

    device = start_ranks()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    task = cd.Preference(tokenizer, args.seq_len, pack=args.pack)
    loader = cd.load(args.data or cd.SequenceReader(sums()), task, batch_size=args.batch_size)
    llama = small_llama(len(tokenizer)).to(device)
    reference = copy.deepcopy(llama).requires_grad_(False).eval()
    model = DistributedDataParallel(llama)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for epoch in range(args.epochs):
        loader.dataset.reset(epoch)
        for step, batch in enumerate(loader):
            batch = batch.to(device)
            losses = -logsigmoid(args.beta * (margins(model, batch) - margins(reference, batch)))
            # Filler pairs weigh nothing, and the divisor counts the real pairs of all ranks.
            loss = (losses * batch["pair_weight"]).sum() / batch["num_items_in_batch"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 4 == 0:
                say(f"epoch {epoch}  step {step}  loss {mean_over_ranks(loss):.3f}")

    stats = loader.stats
    say(f"{stats.samples} pairs; left out: {stats.left_out}; changed: {stats.changed}")


if __name__ == "__main__":
    main()
    stop_ranks()
