"""Rows that are tokenized already."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.chat.renderer import TOKEN_TYPES
from chunkdata.chat.shapes.messages import unexpected
from chunkdata.chat.shapes.sample import Sample
from chunkdata.common.arrays import IGNORE_INDEX
from chunkdata.errors import BadSample

MASK_NAMES = ("completion_mask", "assistant_masks", "loss_mask")


def read_tokenized(fields: dict[str, Any]) -> Sample:
    """A token is a target if the labels and all masks say so. Takes the labels from `fields`."""
    ids = _integers(fields, "input_ids", 0, 2**31 - 1)
    if np.size(fields.get("seq_lengths", ())) > 1:
        raise BadSample(
            "this row is packed already (it has seq_lengths), and its conversations would see each "
            "other. Save one conversation a row."
        )
    masks = [_integers(fields, name, 0, 1, len(ids)) != 0 for name in MASK_NAMES if name in fields]
    if isinstance(fields.get("labels"), list | tuple | np.ndarray | torch.Tensor):
        labels = _integers(fields, "labels", IGNORE_INDEX, 2**31 - 1, len(ids))
        masks.append(labels != IGNORE_INDEX)
        if (masks[-1] & (labels != ids)).any():
            raise BadSample(
                f"labels must equal input_ids wherever they are not {IGNORE_INDEX}. "
                "Save them unshifted: the model shifts them itself."
            )
        del fields["labels"]
    real: Any = slice(None)
    if "attention_mask" in fields:
        real = _integers(fields, "attention_mask", 0, 1, len(ids)) != 0
    sample = Sample(input_ids=ids[real].astype(np.int32, copy=False), format="tokenized")
    if masks:
        sample.loss_mask = np.logical_and.reduce(masks)[real]
    if "token_types" in fields:
        types = _integers(fields, "token_types", 0, max(TOKEN_TYPES.values()), len(ids))
        sample.token_types = types[real].astype(np.uint8, copy=False)
    return sample


def _integers(
    fields: dict[str, Any], name: str, low: int, high: int, length: int | None = None
) -> NDArray[Any]:
    value = fields[name]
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
