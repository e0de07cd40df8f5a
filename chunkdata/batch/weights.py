"""A batch's targets and their `target_weights`, and the loss that applies those."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy, pad

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.fields import WEIGHTS
from chunkdata.errors import ChunkDataError
from chunkdata.models.inspecting import core_of

UNWEIGHED = (
    "This batch has target_weights, and a model's own loss would train all targets alike. Call "
    "batch.weighted_loss(model). For a loss of your own, take the weights out with "
    'batch.pop("target_weights"), and then call model(**batch.for_model(model)) for the logits.'
)
_ROUTER_FACTORS = "router_aux_loss_coef", "aux_loss_coef"


def target_weights(stored: NDArray[Any] | None, is_target: NDArray[np.bool_]) -> NDArray[Any]:
    """A batch's weights, from those of its payload."""
    if stored is None:
        return is_target.astype(np.float32)
    stored = stored.reshape(is_target.shape)
    return np.where(stored > 0, stored, np.float32(1)) * is_target


def labels_of(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return ids.where(weights > 0, IGNORE_INDEX)


def of_next_tokens(tensor: torch.Tensor) -> torch.Tensor:
    return pad(tensor[:, 1:], (0, 1))


def weighted_sum(logits: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Of the cross-entropy. `ids` and `weights` are those of the token after each position."""
    ids, weights = ids.to(logits.device).flatten(), weights.to(logits.device).flatten()
    scores = logits.flatten(0, -2).float()
    if len(scores) != len(ids):
        raise ValueError(
            f"Expected logits for each of the batch's {len(ids)} positions, not {len(scores)}."
        )
    return (cross_entropy(scores, labels_of(ids, weights), reduction="none") * weights).sum()


def router_loss(model: Any, output: Any, device: torch.device) -> torch.Tensor | float:
    """What a mixture of experts adds to its own loss, when it is given labels."""
    if not isinstance(output, Mapping) or not torch.is_tensor(loss := output.get("aux_loss")):
        return 0.0
    config = getattr(core_of(model), "config", None)
    owners = *model.modules(), getattr(config, "text_config", config)
    given = (getattr(owner, name, None) for owner in owners for name in _ROUTER_FACTORS)
    if (factor := next((each for each in given if each is not None), None)) is None:
        raise ChunkDataError(
            "The model returns an aux_loss, and does not say how much of it to add to a weighted "
            "loss. Set model.router_aux_loss_coef."
        )
    scaled: torch.Tensor = factor * loss.to(device)
    return scaled


def targets_of(batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The batch's labels, or what they would be: pairs, prompts and weighted rows have none."""
    if "labels" in batch:
        return batch["labels"]
    ids = batch["input_ids"]
    if WEIGHTS in batch:
        return labels_of(ids, batch[WEIGHTS])
    return ids.where(batch.get("completion_mask", torch.zeros_like(ids)) != 0, IGNORE_INDEX)
