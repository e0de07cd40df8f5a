"""A batch has memory of its own."""

import gc
import random

import numpy as np
import torch

import chunkdata as cd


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
