"""Run under torchrun: rank 1 stops, and rank 0 must notice within its timeout."""

import ctypes
import sys
import time

import torch.distributed as dist

import chunkdata as cd
from tests.support.data import ListReader

dist.init_process_group("gloo")
dist.barrier()
for step, _ in enumerate(cd.load(ListReader([5000] * 2), batch_size=1, timeout=4)):
    if step == 3 and dist.get_rank() == 1:
        # With the GIL held, no thread of this process answers.
        (ctypes.PyDLL(None).sleep if sys.argv[1] == "process" else time.sleep)(3600)
