"""From packed rows to tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.common.arrays import IGNORE_INDEX, Ints
from chunkdata.common.buffers import Arena
from chunkdata.tasks.batch import Batch
from chunkdata.tasks.packing import IGNORE, PAD, START, TYPE_SHIFT, Flags, pad_tail
from chunkdata.tasks.rows import Rows

# Small ones stay apart, so that keeping one does not keep a whole slab.
_tensors = Arena(least_bytes=512 << 10, most_bytes=4 << 20)


def expand(
    ids: NDArray[Any], flags: Flags, *, attention_mask: bool = False, token_types: bool = False
) -> dict[str, Ints]:
    """The tensors of any number of rows, as arrays. Every row must begin with START."""
    length = ids.shape[1]
    marked = np.flatnonzero(flags != 0)
    marks = flags.reshape(-1)[marked]
    starts = marked[(marks & START) != 0]
    lengths = np.diff(starts, append=ids.size)
    columns = starts % length
    order = np.arange(len(starts))
    numbers = order - np.maximum.accumulate(np.where(columns == 0, order, 0)) + 1
    numbers[(flags.reshape(-1)[starts] & PAD) != 0] = 0

    # Memory traffic decides the speed, so all is worked out in narrow types and widened once.
    narrow = np.min_scalar_type(length)
    positions = np.repeat(columns.astype(narrow), lengths).reshape(ids.shape)
    np.subtract(np.arange(length, dtype=narrow), positions, out=positions)
    values = {
        "input_ids": ids,
        "labels": ids,
        "position_ids": positions,
        "segment_ids": np.repeat(numbers.astype(narrow), lengths).reshape(ids.shape),
    }
    if attention_mask:
        values["attention_mask"] = (flags & PAD) == 0
    if token_types:
        values["token_types"] = flags >> TYPE_SHIFT
    arrays = {name: _tensors.copy(each, np.int64) for name, each in values.items()}
    arrays["labels"].reshape(-1)[marked[(marks & IGNORE) != 0]] = IGNORE_INDEX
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
    stacked = {name: each.reshape(-1, batch_size, each.shape[1]) for name, each in arrays.items()}
    return list(map(Batch, cut_items(stacked)))


def cut_items(arrays: dict[str, Ints]) -> list[dict[str, torch.Tensor]]:
    """Each tensor has a storage of its own, so that saving one does not save its neighbours."""
    columns = [map(torch.from_numpy, array) for array in arrays.values()]
    return [dict(zip(arrays, tensors, strict=True)) for tensors in zip(*columns, strict=True)]


def stack_items(items: list[dict[str, torch.Tensor]]) -> Batch:
    """With no lockstep, `num_items_in_batch` can count only this batch's targets."""
    batch = Batch({name: torch.stack([item[name] for item in items]) for name in items[0]})
    batch["num_items_in_batch"] = (batch["labels"] != IGNORE_INDEX).sum().clamp(min=1).float()
    return batch
