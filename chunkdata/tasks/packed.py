"""From packed rows to tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.common.arrays import IGNORE_INDEX, Ints
from chunkdata.tasks.batch import Batch
from chunkdata.tasks.packing import IGNORE, PAD, START, TYPE_SHIFT, Flags, pad_tail
from chunkdata.tasks.rows import Rows


def expand(
    ids: NDArray[Any], flags: Flags, *, attention_mask: bool = False, token_types: bool = False
) -> dict[str, Ints]:
    """The tensors of any number of rows, as arrays. Every row must begin with START."""
    length = ids.shape[1]
    labels = ids.astype(np.int64)
    marked = np.flatnonzero(flags != 0)
    marks = flags.reshape(-1)[marked]
    labels.reshape(-1)[marked[(marks & IGNORE) != 0]] = IGNORE_INDEX

    starts = marked[(marks & START) != 0]
    lengths = np.diff(starts, append=ids.size)
    columns = starts % length
    order = np.arange(len(starts))
    numbers = order - np.maximum.accumulate(np.where(columns == 0, order, 0)) + 1
    numbers[(flags.reshape(-1)[starts] & PAD) != 0] = 0
    # Memory traffic decides the speed here, so each wide array is written once and never read.
    narrow = np.min_scalar_type(length)
    positions = np.repeat(columns.astype(narrow), lengths).reshape(ids.shape)
    np.subtract(np.arange(length, dtype=narrow), positions, out=positions)
    arrays = {
        "input_ids": ids.astype(np.int64),
        "labels": labels,
        "position_ids": positions.astype(np.int64),
        "segment_ids": np.repeat(numbers, lengths).reshape(ids.shape),
    }
    if attention_mask:
        arrays["attention_mask"] = ((flags & PAD) == 0).astype(np.int64)
    if token_types:
        arrays["token_types"] = (flags >> TYPE_SHIFT).astype(np.int64)
    return arrays


def with_filler(
    rows: Rows, sizes: Sequence[int], batch_size: int, pad_id: int
) -> tuple[NDArray[Any], Flags]:
    """The columns "ids" and "flags", with rows of padding after each batch that is short."""
    ids, flags = rows.columns["ids"], rows.columns["flags"]
    if len(rows) == len(sizes) * batch_size:
        return ids, flags
    real = (np.arange(batch_size) < np.array(sizes)[:, None]).reshape(-1)
    all_ids = np.empty((len(real), ids.shape[1]), np.int32)
    all_flags = np.empty(all_ids.shape, np.uint8)
    pad_tail(all_ids, all_flags, 0, pad_id)
    all_ids[real], all_flags[real] = ids, flags
    return all_ids, all_flags


def cut_batches(arrays: dict[str, Ints], batch_size: int) -> list[Batch]:
    return [
        Batch({name: torch.from_numpy(a[start : start + batch_size]) for name, a in arrays.items()})
        for start in range(0, len(arrays["input_ids"]), batch_size)
    ]


def cut_items(arrays: dict[str, Ints]) -> list[dict[str, torch.Tensor]]:
    return [
        {name: torch.from_numpy(array[row]) for name, array in arrays.items()}
        for row in range(len(arrays["input_ids"]))
    ]


def stack_items(items: list[dict[str, torch.Tensor]]) -> Batch:
    """With no lockstep, `num_items_in_batch` can count only this batch's targets."""
    batch = Batch({name: torch.stack([item[name] for item in items]) for name in items[0]})
    batch["num_items_in_batch"] = (batch["labels"] != IGNORE_INDEX).sum().clamp(min=1).float()
    return batch
