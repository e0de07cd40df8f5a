"""Pretrain a small Llama with DDP from raw text, and survive being killed.

torchrun --nproc-per-node=2 --max-restarts=3 examples/pretrain.py "data/*.jsonl"

Run it again, on any number of ranks, and it goes on from the last checkpoint.
"""

import argparse
import contextlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from common import mean_over_ranks, say, small_llama, start_ranks, stop_ranks
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer

import chunkdata as cd


def save(parts, path):
    """One file, renamed into place: a kill leaves the old checkpoint or the new, never a mix."""
    if dist.get_rank() != 0:  # The loader's state is the same on every rank.
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", help="files, folders or globs")
    parser.add_argument("--output", type=Path, default="runs/pretrain")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--accumulation-steps", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=50, help="optimizer steps")
    args = parser.parse_args()

    device = start_ranks()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    loader = cd.load(
        args.paths,
        cd.Pretrain(tokenizer, args.seq_len),
        batch_size=args.batch_size,
        accumulation_steps=args.accumulation_steps,
    )
    llama = small_llama(len(tokenizer)).to(device)
    model = DistributedDataParallel(llama)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)

    parts = {"model": llama, "optimizer": optimizer, "warmup": warmup, "loader": loader}
    checkpoint = args.output / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
        say(f"resuming epoch {loader.epoch} after batch {loader.step}")

    step_loss = 0
    for epoch in range(loader.epoch, args.epochs):
        loader.dataset.reset(epoch)
        for batch in loader:
            with contextlib.nullcontext() if loader.ends_optimizer_step else model.no_sync():
                # The loss is already divided by the targets of the whole optimizer step.
                loss = model(**batch.for_model(model)).loss
                loss.backward()
            step_loss += loss.detach()
            if not loader.ends_optimizer_step:
                continue
            optimizer.step()
            optimizer.zero_grad()
            warmup.step()
            step = warmup.last_epoch
            if step % 10 == 0:
                say(f"epoch {epoch}  step {step}  loss {mean_over_ranks(step_loss):.3f}")
            if step % args.save_every == 0:
                save(parts, checkpoint)
            step_loss = 0

    save(parts, checkpoint)
    if dist.get_rank() == 0:
        llama.save_pretrained(args.output / "model")
        tokenizer.save_pretrained(args.output / "model")
    say(f"trained on {loader.stats.tokens:,} tokens; the model is in {args.output / 'model'}")


if __name__ == "__main__":
    main()
    stop_ranks()
