"""Causal attention masks that keep a row's segments apart."""

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_FLEX_BLOCK = 128


def additive_mask(segments: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    visible = (segments[:, :, None] == segments[:, None, :]).tril()
    mask = torch.zeros(visible.shape, dtype=dtype, device=segments.device)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


def flex_mask(segments: torch.Tensor) -> "BlockMask":
    from torch.nn.attention.flex_attention import BlockMask

    length = segments.shape[1]

    def visible(row: Any, head: Any, query: Any, key: Any) -> Any:
        return (query >= key) & (segments[row, query] == segments[row, key])

    def listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        marks = blocks[:, None].int()
        return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()

    # A segment is one stretch of its row. Queries go down these tables, and keys across.
    starts = torch.arange(0, length, _FLEX_BLOCK, device=segments.device)
    ends = starts + _FLEX_BLOCK
    first, last = segments[:, starts], segments[:, ends.clamp(max=length) - 1]
    some = (first[:, :, None] == last[:, None]).tril(-1) | (starts[:, None] == starts)
    full = (last[:, :, None] == first[:, None]).tril(-1) & (ends <= length)[:, None]
    return BlockMask.from_kv_blocks(
        *listed(some & ~full), *listed(full), _FLEX_BLOCK, visible, (length, length)
    )
