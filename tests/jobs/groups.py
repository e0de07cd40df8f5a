"""Run under torchrun as two nodes of 2 processes: a data-parallel size of 2, then a resize."""

import json
import sys
from itertools import islice
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import chunkdata as cd
from tests.support.data import ListReader


def numbers(**options):
    return cd.load(ListReader([40, 3, 0, 18]), batch_size=3, collate_fn=list, **options)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
on_mesh, on_all = numbers(group=mesh.get_group("data")), numbers()
first = list(islice(on_mesh, 4))
on_all.load_state_dict(on_mesh.state_dict())
Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps([first, list(on_all)]))
dist.destroy_process_group()
