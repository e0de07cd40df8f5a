"""Rows that are tokenized already: their masks, their padding, and the samples packed in them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.chat.renderer import TOKEN_TYPES
from chunkdata.chat.shapes.sample import Sample
from chunkdata.chat.shapes.values import unexpected
from chunkdata.errors import BadSample

ARRAY_TYPES = (list, tuple, np.ndarray, torch.Tensor)
MASK_NAMES = ("completion_mask", "assistant_masks", "loss_mask")
# These say where a row's padding is, and where each of its documents begins.
BOUND_NAMES = ("attention_mask", "position_ids", "seq_lengths", "cu_seqlens", "seq_start_id")
_LARGEST = 2**31 - 1


def read_tokenized(cells: dict[str, Any]) -> tuple[Sample, Any, list[int]]:
    """The sample, and what `read_bounds` says of it. Takes what it uses out of `cells`.

    A token is a target if the labels and all masks say so.
    """
    ids = _integers(cells, "input_ids", 0, _LARGEST)
    if "seq_start_id" in cells and "loss_mask" in cells:
        # NeMo marks the token before each target.
        early = _integers(cells, "loss_mask", 0, 1, len(ids))
        cells["loss_mask"] = np.concatenate([0 * early[:1], early[:-1]])
    masks = [_integers(cells, name, 0, 1, len(ids)) != 0 for name in MASK_NAMES if name in cells]
    if isinstance(cells.get("labels"), ARRAY_TYPES):
        labels = _integers(cells, "labels", IGNORE_INDEX, _LARGEST, len(ids))
        masks.append(labels != IGNORE_INDEX)
        if (masks[-1] & (labels != ids)).any():
            raise BadSample(
                f"labels must equal input_ids wherever they are not {IGNORE_INDEX}. "
                "Save them unshifted: the model shifts them itself."
            )
    real, starts = read_bounds(cells, len(ids))
    sample = Sample(input_ids=ids[real].astype(np.int32, copy=False), format="tokenized")
    if masks:
        sample.loss_mask = np.logical_and.reduce(masks)[real]
    if "token_types" in cells:
        types = _integers(cells, "token_types", 0, max(TOKEN_TYPES.values()), len(ids))
        sample.token_types = types[real].astype(np.uint8, copy=False)
    return sample, real, starts


def read_bounds(cells: dict[str, Any], length: int) -> tuple[Any, list[int]]:
    """An index of the tokens that are no padding, and where among them a later document starts."""
    if cells.keys().isdisjoint(BOUND_NAMES):
        return slice(None), []
    numbers = np.ones(length, np.int64)
    if "attention_mask" in cells:  # Some packers count the documents in it: 1 1 2 2 2 0.
        numbers = _integers(cells, "attention_mask", 0, _LARGEST, length).astype(np.int64)
    real = np.flatnonzero(numbers)
    restarts = np.diff(numbers[real]) != 0
    if "position_ids" in cells:
        positions = _integers(cells, "position_ids", -_LARGEST, _LARGEST, length)[real]
        restarts |= positions[1:] <= positions[:-1]
    for name in ("seq_lengths", "cu_seqlens"):
        if name in cells and np.size(cells[name]) > 1:
            given = _integers(cells, name, 0, _LARGEST)
            ends = np.cumsum(given) if name == "seq_lengths" else given
            if ends[-1] not in (len(real), length):
                raise BadSample(f"{name} covers {ends[-1]} of {length} input_ids. Make them agree.")
            places = real if ends[-1] == length else np.arange(len(real))
            restarts |= np.diff(np.searchsorted(ends, places, "right")) != 0
    if "seq_start_id" in cells:
        firsts = np.sort(_integers(cells, "seq_start_id", 0, length))
        restarts |= np.diff(np.searchsorted(firsts, real, "right")) != 0
    return real, (np.flatnonzero(restarts) + 1).tolist()


def arrays_of(sample: Sample) -> dict[str, Any]:
    arrays = {name: getattr(sample, name) for name in ("input_ids", "loss_mask", "token_types")}
    return {name: array for name, array in arrays.items() if array is not None}


def unpacked(sample: Sample, starts: list[int]) -> list[Sample]:
    parts = {name: np.split(array, starts) for name, array in arrays_of(sample).items()}
    return [
        Sample(**dict(zip(parts, each, strict=True)), format=sample.format)
        for each in zip(*parts.values(), strict=True)
    ]


def _integers(
    cells: dict[str, Any], name: str, low: int, high: int, length: int | None = None
) -> NDArray[Any]:
    value = cells.pop(name)
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except ValueError:  # ragged
        array = np.asarray(None)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iub"):
        raise unexpected(name, "a flat list of whole numbers", value)
    if length is not None and len(array) != length:
        raise BadSample(f"{name} has {len(array)} entries for {length} input_ids. Make them equal.")
    if len(array) and not low <= int(array.min()) <= int(array.max()) <= high:
        raise unexpected(f"all of {name}", f"between {low} and {high}", value)
    return array
