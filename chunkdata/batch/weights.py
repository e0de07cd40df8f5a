"""Weights in the loss: a row's, its messages' and its tokens', which are multiplied."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy, pad

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.fields import WEIGHTS, Field, Values
from chunkdata.chat.renderer import Span
from chunkdata.chat.shapes.meanings import WEIGHT_MEANINGS, Cells
from chunkdata.chat.shapes.messages import Message
from chunkdata.chat.shapes.sample import Sample
from chunkdata.chat.shapes.values import read_weight, unexpected
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.models.isolation import core_of

UNWEIGHED = (
    "This batch has target_weights, and a model's own loss would train all targets alike. Call "
    "batch.weighted_loss(model). For a loss of your own, take the weights out with "
    'batch.pop("target_weights"), and then call model(**batch.for_model(model)) for the logits.'
)
_LISTS = (list, tuple, np.ndarray, torch.Tensor)
_ROUTER_FACTORS = "router_aux_loss_coef", "aux_loss_coef"
_LEAST = np.finfo(np.float32).tiny  # A product must not round to 0, which stands for 1.


def _token_weights(rest: Cells) -> dict[str, NDArray[np.float32]]:
    """Takes the lists of weights out of a tokenized row's other fields."""
    found = {}
    for field in WEIGHT_MEANINGS if rest.stored is not None else ():
        value, name = rest.get(field), rest.names.get(field, "")
        if isinstance(value, _LISTS):
            weights, _ = Field(name, "token", "float32", ()).read(rest.pop(field), rest.stored)
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise unexpected(f"all of {name}", "finite and at least 0", value)
            found[field] = weights[rest.real].astype(np.float32)
    return found


def refuse_weights(sample: Sample, rest: Cells, can_weigh: bool) -> None:
    """For a task that would train all targets alike."""
    remedy = "To train so, pass weighted=True" if can_weigh else "This task cannot weigh"
    for messages in sample.messages, sample.chosen, sample.rejected:
        for message in messages or ():
            if message.get("weight"):
                raise BadSample(
                    f"a message has the weight {message['weight']}, which would not be applied. "
                    f"{remedy}. Otherwise make it 0 or 1 in a transform.",
                    "ignored_weight",
                )
    if not rest and sample.weight is None:  # nearly all rows
        return
    targets = slice(None) if sample.loss_mask is None else sample.loss_mask
    lists = _token_weights(rest)
    uneven = [field for field, weights in lists.items() if (weights[targets] != 1).any()]
    if uneven or sample.weight not in (None, 1):
        field = (uneven or [each for each in WEIGHT_MEANINGS if each in rest.names] or ["weight"])[
            0
        ]
        raise BadSample(
            f"the field {rest.names.get(field, field)!r} weighs this row, and would not be "
            f"applied. {remedy}. For a loss of your own, name it in fields=. If it means something "
            f'else, pass columns={{"{field}": None}}.',
            "ignored_weight",
        )


def with_weights(values: Values, sample: Sample, rest: Cells) -> Values:
    """Adds the row's weights. A token that has the weight 0 becomes no target."""
    if (own := read_weight(1 if sample.weight is None else sample.weight)) is None:
        raise unexpected("a sample's weight", "a number above 0", sample.weight)
    if sample.input_ids is None:
        return values._replace(of_sample={**values.of_sample, WEIGHTS: np.array(own, np.float32)})
    weights = np.full(len(sample.input_ids), own, np.float32)
    for each in _token_weights(rest).values():
        weights *= each
    sample.loss_mask = (weights > 0) & (True if sample.loss_mask is None else sample.loss_mask)
    return values._replace(of_tokens={**values.of_tokens, WEIGHTS: weights})


def with_turn_weights(
    values: Values, length: int, spans: Sequence[Span], messages: Sequence[Message]
) -> Values:
    """For a conversation that is rendered: the row's weight, times that of each token's turn."""
    of_sample = dict(values.of_sample)
    weights = np.full(length, of_sample.pop(WEIGHTS), np.float32)
    for message, start, stop in spans:
        weights[start:stop] *= messages[message].get("weight", 1)
    return Values({**values.of_tokens, WEIGHTS: weights.clip(_LEAST)}, of_sample)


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
