"""Which tokens of a batch are trained, whatever its task."""

from collections.abc import Mapping

import torch

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.fields import WEIGHTS
from chunkdata.batch.weights import labels_of


def targets_of(batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The batch's labels, or what they would be: pairs, prompts and weighted rows have none."""
    if "labels" in batch:
        return batch["labels"]
    ids = batch["input_ids"]
    if WEIGHTS in batch:
        return labels_of(ids, batch[WEIGHTS])
    return ids.where(batch.get("completion_mask", torch.zeros_like(ids)) != 0, IGNORE_INDEX)
