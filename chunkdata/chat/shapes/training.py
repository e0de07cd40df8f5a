"""How much an assistant's message is to be trained, in the ways that people mark that."""

from collections.abc import Mapping
from typing import Any

from chunkdata.chat.shapes.values import parsed, read_flag, read_weight, take, unexpected
from chunkdata.errors import BadSample

# A message is trained unless one of these is false. Other values of the first group are refused.
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
TRAINING_KEYS = (
    *_WEIGHT_KEYS,
    *("loss_mask", "step_loss_mask", "loss_weight", "loss_scale", "trainable", "output_with_loss"),
)
_FRACTION_KEYS = ("weight", "loss_weight", "loss_scale")
DETAIL_KEYS = ("train_detail", "train_details", "training_detail", "training_details")


def verdict_of(part: Mapping[str, Any]) -> bool:
    """Whether this part of a message is to be trained."""
    return not any(read_flag(part.get(key)) is False for key in TRAINING_KEYS)


def weight_of(given: dict[str, Any], content: Any, verdicts: set[bool]) -> float:
    """Takes its keys out of `given`. `verdicts` are those of the message's parts."""
    if not given and not verdicts:
        return 1
    weights: list[float] = []
    for key in TRAINING_KEYS:
        if key not in given:
            continue
        weight: float | None = read_flag(given[key])
        if weight is None and key in _FRACTION_KEYS:
            weight = read_weight(given[key])
        if weight is not None:
            weights.append(weight)
            del given[key]
        elif key in _WEIGHT_KEYS and not weights:
            wanted = "a number from 0 up" if key in _FRACTION_KEYS else "0 or 1"
            raise unexpected(f"a message's {key}", wanted, given[key])
    if read_flag(given.pop("masked", None)) or not all(weights):
        return 0
    if details := take(given, *DETAIL_KEYS):
        verdicts = _verdicts(parsed(details, "train_detail"), len(content)) or verdicts
    if len(verdicts) > 1:
        raise BadSample(
            "only a part of this message is to be trained (by train_detail, or by its parts), and "
            "a turn is trained whole or not at all. Give it a weight of 0 or 1 in a transform.",
            "partly_trained",
        )
    return next((weight for weight in weights if weight != 1), 1) if all(verdicts) else 0


def _verdicts(details: Any, length: int) -> set[bool]:
    """Of axolotl's ranges of characters, which include their ends. A gap is not trained."""
    try:
        ranges = sorted((d["begin_offset"], d["end_offset"], bool(d["train"])) for d in details)
        verdicts, reached = set(), 0
        for begin, end, trains in ranges:
            verdicts |= {trains, trains and begin <= reached}
            reached = max(reached, end + 1)
    except (TypeError, KeyError):
        raise unexpected("train_detail", "ranges with offsets and train", details) from None
    return verdicts | {False} if ranges and reached < length else verdicts
