"""Models under real FSDP and DDP, then the example of context parallelism. For torchrun."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import chunkdata as cd
from tests.examples.job import run_example, sharing_one_group
from tests.support.models import mean_loss_one_by_one, tiny_llama
from tests.sweep.trials import packed_batch
from tests.tasks.test_models import Own


def check_wrappers(mesh):
    def fsdp1(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    batch, probed = packed_batch(), Own()
    batch.for_model(probed)
    sound = [DistributedDataParallel(Own()), fully_shard(probed, mesh=mesh), fsdp1(tiny_llama())]
    unknown = [fully_shard(Own(), mesh=mesh), fsdp1(Own())]
    if dist.get_rank() == 0:  # The other rank would never answer a collective.
        for model in sound:
            batch.for_model(model)
        for model in unknown:
            with pytest.raises(cd.ChunkDataError, match="sharded over ranks"):
                batch.for_model(model)


def check_half_precision(mesh):
    batch = packed_batch()
    batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    batch["num_items_in_batch"] = torch.tensor(100_000.5)
    model = tiny_llama()
    expected = model(**batch.for_model(model)).loss.item()
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
    assert model(**batch.for_model(model)).loss.item() == pytest.approx(expected, rel=1e-3)


def check_weights(mesh):
    """One step takes all rows, and leaves some batches with filler alone."""
    rows = [{"input_ids": list(range(9 * n, 9 * n + 3 + n)), "weight": n / 4} for n in range(1, 6)]
    counts = [(len(row["input_ids"]) - 1) * row["weight"] for row in rows]
    plain = tiny_llama()
    for row, count in zip(rows, counts, strict=True):
        (mean_loss_one_by_one(plain, [row["input_ids"]]) * count / sum(counts)).backward()
    ddp, fsdp = DistributedDataParallel(tiny_llama()), fully_shard(tiny_llama(), mesh=mesh)
    task = cd.SFT(None, 16, weighted=True)
    with cd.load(cd.SequenceReader(rows), task, batch_size=1, accumulation_steps=3) as loader:
        for batch in loader:
            batch.weighted_loss(ddp).backward()
            batch.weighted_loss(fsdp).backward()
    for ours, sharded, own in zip(*(m.parameters() for m in (ddp, fsdp, plain)), strict=True):
        for found in ours.grad, sharded.grad.full_tensor():
            torch.testing.assert_close(found, own.grad, atol=1e-5, rtol=1e-4)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    check_wrappers(mesh)
    check_half_precision(mesh)
    check_weights(mesh)
    with sharing_one_group():
        run_example("context_parallel.py", *sys.argv[1:])
    dist.destroy_process_group()
