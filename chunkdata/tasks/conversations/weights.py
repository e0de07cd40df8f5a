"""A conversation's weights: its row's, its messages' and its tokens', which are multiplied."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.batch.fields import WEIGHTS, Field, Values
from chunkdata.chat.renderer import Span
from chunkdata.chat.shapes.meanings import WEIGHT_MEANINGS, Cells
from chunkdata.chat.shapes.messages import Message
from chunkdata.chat.shapes.sample import Sample
from chunkdata.chat.shapes.values import read_weight, unexpected
from chunkdata.errors import BadSample

_LISTS = (list, tuple, np.ndarray, torch.Tensor)
_LEAST = np.finfo(np.float32).tiny  # A product must not round to 0, which stands for 1.


def _token_weights(rest: Cells) -> dict[str, NDArray[np.float32]]:
    """Takes the lists of weights out of a tokenized row's other fields."""
    found = {}
    for meaning in WEIGHT_MEANINGS if rest.stored is not None else ():
        value, name = rest.get(meaning), rest.names.get(meaning, "")
        if isinstance(value, _LISTS):
            weights, _ = Field(name, "token", "float32", ()).read(rest.pop(meaning), rest.stored)
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise unexpected(f"all of {name}", "finite and at least 0", value)
            found[meaning] = weights[rest.real].astype(np.float32)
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
    uneven = [meaning for meaning, weights in lists.items() if (weights[targets] != 1).any()]
    if uneven or sample.weight not in (None, 1):
        named = [each for each in WEIGHT_MEANINGS if each in rest.names]
        meaning = (uneven or named or ["weight"])[0]
        raise BadSample(
            f"the field {rest.names.get(meaning, meaning)!r} weighs this row, and would not be "
            f"applied. {remedy}. For a loss of your own, name it in fields=. If it means something "
            f'else, pass columns={{"{meaning}": None}}.',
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
