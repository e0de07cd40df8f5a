"""A plain loop under FSDP2, on a mesh of 2 data-parallel by 2 other ranks, for torchrun."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.integrations.training import RATE, finish_job, make_loader, make_model, recording

RESUMES = (1, 2)


def train(folder, mesh, resume=None):
    model, group = make_model(), mesh.get_group("data")
    loader = make_loader(folder, group=group, accumulation_steps=4)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["data"])
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    parts = {"model": model, "loader": loader}
    if resume:
        dcp.load(parts, checkpoint_id=folder / str(resume))
    with recording(model, group) as run:
        for epoch in range(loader.epoch, 2):
            loader.dataset.reset(epoch)
            for batch in loader:
                model.set_requires_gradient_sync(loader.ends_optimizer_step)
                model(**batch.for_model(model)).loss.backward()
                if loader.ends_optimizer_step:
                    optimizer.step()
                    optimizer.zero_grad()
                    if not resume and len(run.steps) in RESUMES:
                        dcp.save(parts, checkpoint_id=folder / str(len(run.steps)))
    run.weights = {name: value.full_tensor() for name, value in run.weights.items()}
    run.notes["steps by rank"] = [None] * dist.get_world_size()
    dist.all_gather_object(run.notes["steps by rank"], run.steps)
    return run


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    finish_job(folder, {resume: train(folder, mesh, resume) for resume in (None, *RESUMES)})
