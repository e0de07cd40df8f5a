"""Takes 100 MB of tensors from a worker, says so, and waits to be killed."""

import time

import torch

import chunkdata as cd


def reader(index):
    return [torch.full((1 << 18,), index, dtype=torch.int32)] * 2


if __name__ == "__main__":
    loader = cd.load(reader, batch_size=2, num_chunks=1000, num_workers=1, cache_samples=8)
    for _ in loader:
        if loader.step == 50:
            print("running", flush=True)
            time.sleep(3600)
