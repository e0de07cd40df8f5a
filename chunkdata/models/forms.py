"""The forms that a packed batch may take on its way into a model."""

import enum
from typing import Any

import torch


class Form(enum.Flag):
    POSITIONS = 0  # `position_ids` that restart, which every form has
    AXES = enum.auto()  # positions as [4, batch, length]: text, time, height and width
    BOUNDS = enum.auto()  # `cu_seq_lens_q` and its like
    ONE_ROW = enum.auto()  # the batch as [1, batch * length]
    SEQ_IDX = enum.auto()  # each token's document number, for convolutions and scans
    GRID = enum.auto()  # the axes are those that the model gives each conversation with images
    MASKS = enum.auto()  # one for each kind of layer, in which an image's tokens see each other
    RECURRENT = BOUNDS | ONE_ROW | SEQ_IDX


def arrange(inputs: dict[str, Any], form: Form, host_positions: torch.Tensor) -> dict[str, Any]:
    """A model's keyword arguments, put in that form."""
    inputs = dict(inputs)
    if Form.ONE_ROW in form:
        for name in inputs.keys() & {"input_ids", "labels", "position_ids"}:
            inputs[name] = inputs[name].reshape(1, -1)
    positions = inputs["position_ids"]
    if Form.BOUNDS in form:
        inputs |= segment_bounds(host_positions, positions.device)
    if Form.SEQ_IDX in form:
        inputs["seq_idx"] = (positions == 0).cumsum(1, dtype=torch.int32) - 1
    if Form.AXES in form:
        inputs["position_ids"] = positions.expand(4, -1, -1).contiguous()
    return inputs


def segment_bounds(host_positions: torch.Tensor, device: torch.device) -> dict[str, Any]:
    """They are worked out on the host, since their number would have to be waited for on a GPU."""
    starts = (host_positions.flatten() == 0).nonzero().flatten()
    bounds = torch.cat([starts, starts.new_tensor([host_positions.numel()])]).to(torch.int32)
    longest = int(bounds.diff().max())
    bounds = move(bounds, device)
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")
