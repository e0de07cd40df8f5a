"""Training on images under torchrun: FOLDER, and some of wrappers, whole and killed."""

import copy
import os
import signal
import sys
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

import chunkdata as cd
from tests.support.images import FAMILIES, model_of, processor_of

GLOBAL_BATCH, KILLED_AFTER = 2, 2


def sharded(model):
    """Each layer of both towers is a unit of its own, and so is the vision tower."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    # As a unit, LLaVA's tower no longer gives its hidden states.
    tower = [model.get_encoder("image")] * (model.config.model_type != "llava")
    for unit in [*layers, *tower, model]:
        fully_shard(unit, mesh=mesh)
    return model


def check_a_rank_with_only_text(folder, family):
    """Against one process, which takes both rows and has no wrapper."""
    task, plain = cd.SFT(processor_of(family), 200), model_of(family).train()
    if family == "llava":  # It never uses this, with images or without, and DDP would wait for it.
        for name, weight in plain.named_parameters():
            weight.requires_grad_("post_layernorm" not in name)
    wrapped = [DistributedDataParallel(copy.deepcopy(plain)), sharded(copy.deepcopy(plain))]

    def first_steps(batch_size, **options):
        paths = {name: folder / name / "chats.jsonl" for name in ("images", "text")}
        sources = {name: cd.open_dataset(path, task) for name, path in paths.items()}
        mixture = cd.CombinedDataset(sources, [1, 1], cycle=True)
        with cd.ChunkLoader(mixture, batch_size, **options) as loader:
            return list(islice(loader, 2))

    batches, both = first_steps(1), first_steps(2, distributed=False)
    dist.all_gather_object(seen := [None] * 2, [bool(each.images) for each in batches])
    assert all(sorted(step) == [False, True] for step in zip(*seen, strict=True)), seen
    for model in wrapped:
        for batch, whole in zip(batches, both, strict=True):
            plain.zero_grad(), model.zero_grad()
            plain(**whole.for_model(plain)).loss.backward()
            inputs = batch.for_model(model)
            loss = model(**inputs).loss
            loss.backward()
            inputs.pop("blank_image", None)
            torch.testing.assert_close(loss, plain(**inputs).loss)
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                if theirs.grad is not None:
                    grad = (
                        ours.grad.full_tensor() if hasattr(ours.grad, "placements") else ours.grad
                    )
                    torch.testing.assert_close(grad, theirs.grad, atol=1e-5, rtol=1e-3)


def train(folder, mode):
    """Saves after each step, with what all ranks together have trained on."""
    model, path = model_of("qwen2_vl").train(), folder / f"{mode}.pt"
    task, ranks = cd.SFT(processor_of("qwen2_vl"), 128), dist.get_world_size()
    shape = {"batch_size": GLOBAL_BATCH // ranks, "chunk_bytes": 1500}
    loader, steps = cd.load(folder / "mixed/chats.jsonl", task, **shape), []
    if mode == "resumed":
        saved = torch.load(folder / "killed.pt")
        model.load_state_dict(saved["model"]), loader.load_state_dict(saved["loader"])
        steps = saved["steps"]
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.05)
    for batch in loader:
        loss = wrapped(**batch.for_model(wrapped)).loss
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        rows = batch["input_ids"][batch["segment_ids"].any(1)].tolist()
        dist.all_gather_object(parts := [None] * ranks, (rows, loss.item()))
        steps.append(
            (sorted(row for own, _ in parts for row in own), sum(a for _, a in parts) / ranks)
        )
        if dist.get_rank() == 0:
            state = {"model": model.state_dict(), "loader": loader.state_dict()}
            torch.save(state | {"steps": steps}, path)
        dist.barrier()
        if mode == "killed" and len(steps) == KILLED_AFTER:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for mode in sys.argv[2:]:
        for family in FAMILIES if mode == "wrappers" else ():
            check_a_rank_with_only_text(folder, family)
        if mode != "wrappers":
            train(folder, mode)
    dist.destroy_process_group()
