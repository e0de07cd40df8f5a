"""Memory is used again, but never while anything can still see it."""

import gc
import random

import numpy as np
import torch

import chunkdata as cd
from chunkdata.arrays import Arena, release_idle

SLAB = (8 << 20,)


def test_a_slab_is_used_again_only_once_its_last_view_is_gone():
    release_idle()
    arena = Arena(least_bytes=1, most_bytes=SLAB[0])
    first = arena.empty(SLAB, np.uint8)
    first[:] = 7
    tensor = torch.from_numpy(first.view(np.int64)[5:9])[1:]
    del first
    held = [arena.empty(SLAB, np.uint8) for _ in range(3)]
    assert not any(each.any() for each in held)
    del tensor
    assert (arena.empty(SLAB, np.uint8) == 7).all()


def test_batches_that_are_kept_never_change():
    tokens = np.arange(1, 6_000_000, dtype=np.int32)
    loader = cd.load(
        cd.TokenArrayReader(tokens), cd.Pretrain(None, 2048, eos_token_id=0), batch_size=8
    )
    rng, kept = random.Random(0), []
    for batch in loader:
        if rng.random() < 0.02:
            tensor = rng.choice(list(batch.values()))
            kept.append((tensor, tensor.clone()))
            gc.collect(0)
    assert len(kept) > 3
    assert all(torch.equal(*pair) for pair in kept)
