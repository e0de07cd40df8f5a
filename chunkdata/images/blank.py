"""A blank image for a rank whose batch has none.

Without one, its vision tower gets no gradient, which fails DDP, and it misses the collectives in
which the other ranks wait under FSDP. Its rows are full, so the image gets no tokens. A hook runs
the tower where a real image would, and adds the sum of none of its features to the embeddings.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from chunkdata.images.processor import Handle

_ARGUMENT = "blank_image"
_FEATURES = "pooler_output", "deepstack_features"


def blank_image_for(model: Module, handle: Handle, device: torch.device) -> dict[str, Any]:
    """The further argument that the model then needs. There is none if it has no such tower."""
    if (holder := _holder_in(model)) is None:
        return {}
    if not getattr(holder, "_takes_blank_image", False):
        holder.register_forward_pre_hook(_before_forward, with_kwargs=True)
        holder._takes_blank_image = True
    wanted = inspect.signature(holder.get_image_features).parameters
    tensors = handle.processor.least.by_image
    return {_ARGUMENT: {name: tensors[name].to(device) for name in tensors if name in wanted}}


@contextmanager
def blank_image_where_none(model: Module, handle: Handle, device: torch.device) -> Iterator[None]:
    """For a trainer that makes the model's arguments itself."""
    further = blank_image_for(model, handle, device)

    def add(holder: Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return (args, kwargs | further) if kwargs.get("pixel_values") is None else None

    holder = _holder_in(model) or model
    with holder.register_forward_pre_hook(add, prepend=True, with_kwargs=True):
        yield


def _holder_in(model: Module) -> Any:
    """The innermost, since adapters and fused losses go around the calls of the outer ones."""
    holders = [each for each in model.modules() if hasattr(type(each), "get_image_features")]
    return holders[-1] if holders else None


def _before_forward(holder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if _ARGUMENT not in kwargs:
        return None
    kwargs = dict(kwargs)
    tensors = kwargs.pop(_ARGUMENT)

    def after_embedding(module: Module, ids: Any, embeddings: torch.Tensor) -> torch.Tensor:
        hook.remove()
        output = holder.get_image_features(**tensors, return_dict=True)
        features = _tensors_in([getattr(output, name, None) for name in _FEATURES])
        return embeddings + sum(each.flatten()[:0].sum().to(embeddings) for each in features)

    hook = holder.get_input_embeddings().register_forward_hook(after_embedding)
    return args, kwargs


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors_in(each)
