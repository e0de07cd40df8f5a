"""Packed logits beside those of each document alone, which is the oracle."""

import contextlib

import numpy as np
import torch

import chunkdata as cd
from chunkdata.models.forms import Form, arrange
from tests.sweep.kernels import scan_kernels

LENGTHS = [[13, 30, 1, 6], [27, 23]]
_random = np.random.default_rng(0)
DOCUMENTS = [torch.tensor(_random.integers(10, 200, size)) for row in LENGTHS for size in row]


def packed_batch():
    positions = torch.cat([torch.arange(len(each)) for each in DOCUMENTS]).view(2, -1)
    ids = torch.cat(DOCUMENTS).view(2, -1)
    return cd.Batch(input_ids=ids, position_ids=positions, segment_ids=(positions == 0).cumsum(1))


@torch.no_grad()
def logits_alone(model):
    return torch.cat([model(input_ids=ids[None], use_cache=False).logits[0] for ids in DOCUMENTS])


@torch.no_grad()
def is_right(model, inputs, alone):
    packed = model(**inputs).logits.flatten(0, 1)
    return bool((packed - alone).abs().max() < 1e-3 * alone.std())


def inputs_in(form):
    batch = packed_batch()
    inputs = {name: batch[name] for name in ("input_ids", "position_ids")}
    return arrange(inputs, form, batch["position_ids"]) | {"use_cache": False}


def first_right_form(model, forms, alone=None):
    """None if every form leaks."""
    alone = logits_alone(model) if alone is None else alone
    for form in forms:
        kernels = scan_kernels(model) if Form.SEQ_IDX in form else contextlib.nullcontext()
        with contextlib.suppress(Exception), kernels:
            if is_right(model, inputs_in(form), alone):
                return form
    return None


def outcome_of_for_model(model, alone=None):
    try:
        inputs = packed_batch().for_model(model)
    except cd.ChunkDataError:
        return "refused"
    alone = logits_alone(model) if alone is None else alone
    return "equal" if is_right(model, inputs, alone) else "WRONG"


def outcome_without_kernels(model, form):
    """A sharded hybrid cannot be probed, so transformers itself must notice a missing kernel."""
    try:
        return "equal" if is_right(model, inputs_in(form), logits_alone(model)) else "WRONG"
    except ValueError:
        return "raises"
