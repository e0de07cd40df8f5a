"""Run under torchrun: each layout trains a whole epoch, and more steps of a run that is resized.

Starting a process takes longer than that, so the first of the same ones form each layout's group.
"""

import os
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import chunkdata as cd
from tests.support.data import NumberTokenizer

STREAMS, VOCABULARY = (None, 2, 64), 31
# Ranks, batch size, accumulation, and the optimizer steps that it adds to the resized run.
LAYOUTS = (2, 5, 3, 5), (1, 30, 1, 4), (5, 2, 3, 8), (3, 10, 1, 1000)
MOST_RANKS = max(ranks for ranks, *_ in LAYOUTS)


def train(loader, path, batches=None):
    """A bigram model, from the checkpoint at `path` if there is one."""
    run = {"steps": [], "losses": [], "logits": torch.zeros(VOCABULARY, VOCABULARY)}
    if path.exists():
        run = torch.load(path)
        loader.load_state_dict(run["loader"])
    logits, rows, loss_sum = run["logits"].requires_grad_(), [], 0
    for batch in islice(loader, batches):
        ids, labels = batch["input_ids"], batch["labels"]
        targets = labels.where(labels < 0, labels % VOCABULARY)[:, 1:].flatten()
        loss = cross_entropy(logits[ids[:, :-1].flatten() % VOCABULARY], targets, reduction="sum")
        loss = loss / batch["num_items_in_batch"]
        loss.backward()
        loss_sum += loss.item()
        rows += ids[batch["segment_ids"].any(1)].tolist()
        if loader.ends_optimizer_step:
            parts = [None] * dist.get_world_size()
            dist.all_gather_object(parts, (rows, loss_sum, logits.grad))
            all_rows, losses, gradients = zip(*parts, strict=True)
            logits.data -= 20 * sum(gradients) / len(parts)  # the mean, as in DDP
            run["steps"].append(sorted(row for each in all_rows for row in each))
            run["losses"].append(sum(losses) / len(parts))
            logits.grad, rows, loss_sum = None, [], 0
    if dist.get_rank() == 0:
        torch.save(run | {"loader": loader.state_dict()}, path)


def run_layout(folder, rank, ranks, batch_size, accumulation, steps):
    store = (folder / f"{ranks}.store").as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    for streams in STREAMS:
        for name, batches in (dist.get_world_size(), None), ("resized", steps * accumulation):
            with cd.load(
                folder / "data",
                cd.Pretrain(NumberTokenizer(), 16),
                batch_size=batch_size,
                accumulation_steps=accumulation,
                streams=streams,
                chunk_bytes=400,
                cache_bytes="8kB",
            ) as loader:
                train(loader, folder / f"{streams}-{name}.pt", batches)
    dist.destroy_process_group()


if __name__ == "__main__":
    for layout in LAYOUTS:
        if (rank := int(os.environ["RANK"])) < layout[0]:
            run_layout(Path(sys.argv[1]), rank, *layout)
