"""Run under torchrun: several scenarios in one job. Each rank saves what it saw."""

import gc
import os
import sys
import threading
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import chunkdata as cd
from tests.support.data import ListReader, NumberTokenizer
from tests.support.models import tiny_llama
from tests.support.resume import plain

folder = Path(sys.argv[1])
on_gpu = sys.argv[2] == "nccl"
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
results = {}


def packed(path="corpus", **options):
    task = cd.Pretrain(NumberTokenizer(), 16)
    return cd.load(folder / path, task, batch_size=2, cache_bytes=3000, **options)


def error_of(loader):
    try:
        list(loader)
    except cd.ChunkDataError as error:
        return loader.step, str(error)


def gradients():
    model = DistributedDataParallel(tiny_llama().to(device))
    task = cd.Pretrain(NumberTokenizer(), 16, packing="best_fit")
    loader = cd.load(folder / "few.jsonl", task, batch_size=2, accumulation_steps=2)
    found, rows = [], []
    for batch in loader:
        assert batch["input_ids"].is_pinned() == torch.cuda.is_available()
        model(**batch.for_model(model)).loss.backward()
        rows.append(plain(batch))
        if loader.ends_optimizer_step:
            found.append((rows, model.module.lm_head.weight.grad.clone().cpu()))
            model.zero_grad()
            rows = []
    return found


def train_with_join():
    sampler = cd.DistributedChunkSampler(dist.get_world_size(), rank, 4, shuffle=True)
    loader = DataLoader(cd.ChunkDataset(sampler, ListReader([30, 3, 0, 8])), 4)
    model, seen = DistributedDataParallel(torch.nn.Linear(1, 1).to(device)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Join([model]):
        for batch in loader:
            model(batch[:, None].float().to(device)).sum().backward()
            optimizer.step()
            seen.append(batch.tolist())
    return seen, model.module.weight.item()


def main():
    global rank
    early = packed(chunk_bytes=200)  # before the process group, as under a trainer
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(sys.argv[2])
    rank = dist.get_rank()
    results["counted"] = early.estimate_steps(exact=True)
    results["epoch"] = plain(list(early))
    results["one chunk"] = plain(list(packed("corpus/0.jsonl")))
    results["workers"] = plain(list(packed(chunk_bytes=200, num_workers=int(rank == 0))))

    for steps in (1, 5):
        early.dataset.reset(0)
        for _ in islice(early, steps):
            dist.barrier()
    results["state"] = early.state_dict()
    results["threads"] = [each.name for each in threading.enumerate() if "chunkdata" in each.name]

    results["seeds"] = error_of(packed(seed=rank))
    results["bad line"] = error_of(packed("bad.jsonl", chunk_bytes=200, shuffle=False))
    results["alone"] = plain(list(packed(distributed=False))) if rank == 0 else None
    results["gradients"] = gradients()
    results["join"] = train_with_join()
    torch.save(results, folder / f"{rank}.pt")

    # An iterator that is still open when the process group goes, and the process exits.
    results["open"] = iter(cd.load(ListReader([500] * 9), batch_size=1))
    next(results["open"])
    gc.collect()  # A DDP model that outlives its gloo group can deadlock.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
