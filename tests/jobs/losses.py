"""Run under torchrun on 4 processes: LossBySource under several divisions of the work."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import chunkdata as cd
from tests.loader.test_losses import losses_of, mixture


def measure(loader, cut=lambda batch: batch, **options):
    losses = cd.LossBySource(loader, **options)
    assert losses.compute() == {}
    for batch in map(cut, loader):
        losses.update(batch, losses_of(batch))
    return losses.compute()


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
data, peer = mesh.get_group("data"), mesh.get_local_rank("model")
results = {
    "all": measure(mixture(2)),
    "only filler": measure(mixture(64)),
    "shards": measure(mixture(2, group=data), lambda batch: batch.shard_sequence(peer, 2)),
    "shards of all data": measure(
        mixture(2, distributed=False),
        lambda batch: batch.shard_sequence(peer, 2, balanced=True),
        group=mesh.get_group("model"),
    ),
}
# As in a pipeline, where only the last stage has a loss.
batches = list(loader := mixture(3, group=data))
if peer:
    losses = cd.LossBySource(loader)
    for batch in batches:
        losses.update(batch, losses_of(batch))
    results["one group"] = losses.compute()
if not dist.get_rank():
    results["alone"] = measure(mixture(2, distributed=False))
Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
