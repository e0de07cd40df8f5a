"""What a packed batch with images needs beyond a form of text: positions in a grid, or masks."""

import inspect
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.nn import Module

from chunkdata.images.processor import is_by_token
from chunkdata.images.reference import Placed
from chunkdata.models.forms import Form, arrange, move

_MARKS = "token_type_ids", "mm_token_type_ids"  # 1 on the tokens that hold an image's features


def arrange_images(
    inputs: dict[str, Any],
    form: Form,
    core: Any,
    host_positions: torch.Tensor,
    images: Sequence[Placed],
) -> dict[str, Any]:
    """As `arrange`. `core` is the transformers model, with no wrapper."""
    ids, arranged = inputs["input_ids"], arrange(inputs, form, host_positions)
    if Form.GRID in form:
        positions = _grid_positions(inputs, grid_maker(core), host_positions, images)
        arranged["position_ids"] = move(positions, ids.device).view(4, *arranged["input_ids"].shape)
    if Form.MASKS in form:
        arranged["attention_mask"] = _masks(inputs, core)
    for name, value in inputs.items() if Form.ONE_ROW in form else ():
        if name != "position_ids" and torch.is_tensor(value) and is_by_token(name, value, ids):
            arranged[name] = value.flatten(0, 1)[None]
    return arranged


def grid_maker(core: Module) -> Any:
    """The model's own way to place tokens in time, height and width, if it has one."""
    owners = (each for each in core.modules() if hasattr(type(each), "get_rope_index"))
    return next((each.get_rope_index for each in owners), None)


def _grid_positions(
    inputs: dict[str, Any], make: Any, positions: torch.Tensor, images: Sequence[Placed]
) -> torch.Tensor:
    """`[4, tokens]`: the positions that part conversations, and the three axes of each alone."""
    flat, wanted = positions.flatten().cpu(), inspect.signature(make).parameters
    bounds = [*(flat == 0).nonzero().flatten().tolist(), len(flat)]
    places = [row * positions.shape[1] + column for row, column, _ in images]
    counts = Counter(place - int(flat[place]) for place in places)  # by a conversation's start
    by_token = {
        name: inputs[name].cpu().view(1, -1)
        for name in ("input_ids", *_MARKS)
        if name in wanted and name in inputs
    }
    grids = iter(inputs["image_grid_thw"].cpu().split([*counts.values()]))
    axes = flat.repeat(4, 1)
    for start, stop in (ends for ends in pairwise(bounds) if ends[0] in counts):
        own = {name: tensor[:, start:stop] for name, tensor in by_token.items()}
        axes[1:, start:stop] = make(**own, image_grid_thw=next(grids))[0][-3:, 0]
    return axes


def _masks(inputs: dict[str, Any], core: Any) -> dict[str, torch.Tensor]:
    """For each kind of layer. A token sees the past of its conversation, and all of its image.

    Given positions that restart, transformers' own masks let text see the tokens after it.
    """
    is_image = next(inputs[name] for name in _MARKS if name in inputs) == 1
    conversations = (inputs["position_ids"] == 0).cumsum(1)
    columns = torch.arange(is_image.shape[1], device=is_image.device)
    # Of each token, the last that it sees: the end of its image, or itself.
    texts = columns.where(~is_image, len(columns))
    reach = torch.maximum(texts.flip(1).cummin(1).values.flip(1) - 1, columns)
    full = (conversations[:, :, None] == conversations[:, None]) & (columns <= reach[:, :, None])
    masks, text = {"full_attention": full}, core.config.get_text_config()
    if window := getattr(text, "sliding_window", None):
        masks["sliding_attention"] = full & (columns > columns[:, None] - window)
    if text._attn_implementation == "eager":  # which adds its mask
        zero = torch.zeros((), dtype=core.dtype, device=full.device)
        masks = {
            name: zero.where(each, torch.finfo(zero.dtype).min) for name, each in masks.items()
        }
    return {name: mask[:, None] for name, mask in masks.items()}
