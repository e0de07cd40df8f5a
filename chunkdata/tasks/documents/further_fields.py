"""What a pretraining row's other fields say: bounds, masks, a weight, or more that it means."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.fields import NO_VALUES, WEIGHTS, Carried, Field, Values, value_in
from chunkdata.chat.shapes.meanings import SIGNAL_NAMES, WEIGHT_NAMES, is_prose
from chunkdata.chat.shapes.tokenized import BOUND_NAMES, MASK_NAMES, read_bounds
from chunkdata.chat.shapes.values import read_flag, read_weight, scalar
from chunkdata.errors import BadSample, Doubtful

# Beside a text, these hold what a model is to make of it.
ANSWER_NAMES = (
    *("summary", "highlights", "response", "completion", "continuation", "output", "answer"),
    *("solution", "translation", "target"),
)
_CLASS_NAMES = ("output", "answer", "target")  # or else a class, which is one word
_TOKEN_MASKS = (*MASK_NAMES, "label_mask", "labels")
# One that the user's own loss reads, as one of `fields`, no longer has these meanings.
MAY_BE_CARRIED = frozenset({*ANSWER_NAMES, *WEIGHT_NAMES, *SIGNAL_NAMES})
HEEDED_NAMES = frozenset({*MAY_BE_CARRIED, *_TOKEN_MASKS})
FURTHER_NAMES = frozenset({*BOUND_NAMES, *HEEDED_NAMES})

_LISTS = (list, tuple, np.ndarray, torch.Tensor)


class Stored(NamedTuple):
    """The ids of a row, or of one of its documents."""

    ids: NDArray[Any]
    ignored: NDArray[np.bool_] | None  # which are no targets
    width: int  # of the row with its padding; 0 if the row says where its documents are
    values: Values = NO_VALUES


def further_fields(row: Mapping[Any, Any], names: frozenset[str]) -> dict[str, Any]:
    found = {key: scalar(row[name]) for name in row if (key := str(name).lower()) in names}
    return {name: value for name, value in found.items() if not _is_blank(value)}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def goes_with_ids(row: Mapping[Any, Any], fields: dict[str, Any], carried: Carried) -> bool:
    """Whether a row that has both a text and ids says something of each token."""
    if any(_masks_some(name, fields[name]) for name in _TOKEN_MASKS if name in fields):
        return True
    if any(_weighs_tokens(fields[name]) for name in WEIGHT_NAMES if name in fields):
        return True
    values = (value_in(row, each.name) for each in carried.fields if each.per != "sample")
    return any(isinstance(scalar(value), _LISTS) for value in values)


def _weighs_tokens(value: Any) -> bool:
    return isinstance(value, _LISTS) and bool((_array(value) != 1).any())


def _masks_some(name: str, value: Any) -> bool:
    if not isinstance(value, _LISTS):
        return False
    marks = _array(value)
    if name == "labels":
        return bool((marks == IGNORE_INDEX).any())
    return marks.dtype.kind in "biuf" and bool((marks != 1).any())


def _array(value: Any) -> NDArray[Any]:
    try:
        return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except ValueError:  # ragged
        return np.zeros(0)


def _doubt(name: str, cause: str, reason: str) -> Doubtful:
    return Doubtful(
        f"the field {name!r} {cause}. To train without it, pass ignore_fields=[{name!r}].", reason
    )


def refuse_doubtful(fields: dict[str, Any], content: Any) -> None:
    for name, value in fields.items():
        if name in ANSWER_NAMES:
            if isinstance(content, str) and _is_unsaid(name, value, content):
                cause = "would not be trained. Use SFT with columns=, or join it to the text"
                raise _doubt(name, cause, f"ignored_{name}")
        elif name in SIGNAL_NAMES:
            is_signal = isinstance(value, _LISTS) or not math.isnan(_weight(value, math.nan))
            if is_signal and not is_prose(name, value):
                cause = "would not reach the batch. Name it in the task's fields"
                raise _doubt(name, cause, f"ignored_{name}")
        elif isinstance(value, _LISTS):
            if isinstance(content, str) and name in _TOKEN_MASKS and _masks_some(name, value):
                cause = "masks tokens, but the row has no input_ids that it belongs to. Add them"
                raise _doubt(name, cause, f"ignored_{name}")
            if isinstance(content, str) and name in WEIGHT_NAMES and _weighs_tokens(value):
                raise _doubt(name, "has no input_ids to weigh. Add them", f"ignored_{name}")
        elif name in HEEDED_NAMES and name != "labels" and (weight := _weight(value)) != 1:
            if weight <= 0:
                raise _doubt(name, f"is {value!r}, which says not to train this row", "zero_weight")
            if name not in WEIGHT_NAMES or read_weight(weight) is None:
                raise _doubt(name, f"is {value!r}, which would not be applied", f"ignored_{name}")


def read_values(row: Any, fields: dict[str, Any], content: Any, carried: Carried) -> Values:
    """The row's fields and weights. Weights that the task would not apply are a bad sample."""
    tokens = None if isinstance(content, str) else len(content)
    values, product = carried.read(row, tokens), np.ones((), np.float32)
    for name in filter(fields.__contains__, WEIGHT_NAMES):
        if not isinstance(value := fields[name], _LISTS):
            weights = np.array(_weight(value, math.nan if carried.weighs else 1), np.float32)
            if np.isnan(weights):
                raise _doubt(name, f"is {value!r:.80}, which is no number", f"ignored_{name}")
        elif not _weighs_tokens(value):
            continue
        else:
            weights, _ = Field(name, "token", "float32", ()).read(value, tokens)
            if not (np.isfinite(weights) & (weights >= 0)).all():
                raise BadSample(f"all of {name} must be finite and at least 0. Mend the row.")
        if not carried.weighs and ((weights != 0) & (weights != 1)).any():
            raise BadSample(
                f"the field {name!r} weighs this row, and would not be applied. To train so, pass "
                "weighted=True. For a loss of your own, name it in fields=. If it means something "
                f"else, pass ignore_fields=[{name!r}].",
                "ignored_weight",
            )
        product = product * weights.astype(np.float32)
    if (product == 1).all():
        return values
    if product.ndim:
        return values._replace(of_tokens={**values.of_tokens, WEIGHTS: product})
    return values._replace(of_sample={**values.of_sample, WEIGHTS: np.asarray(product)})


def _weight(value: Any, otherwise: float = 1) -> float:
    """`otherwise` for what is no number, such as "3 kg"."""
    flag = read_flag(value)
    try:
        return float(value if flag is None else flag)
    except (TypeError, ValueError):
        return otherwise


def _is_unsaid(name: str, value: Any, text: str) -> bool:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return any(_is_unsaid(name, each, text) for each in value)
    if not isinstance(value, str) or (name in _CLASS_NAMES and len(value.split()) < 2):
        return False
    return value.strip() not in text


def stored_documents(ids: NDArray[Any], fields: dict[str, Any], values: Values) -> list[Stored]:
    masks = [
        _ignored(name, _array(fields[name]), ids)
        for name in _TOKEN_MASKS
        if name in fields and _masks_some(name, fields[name])
    ]
    if WEIGHTS in values.of_tokens and not (weights := values.of_tokens[WEIGHTS]).all():
        masks.append(weights == 0)
    real, starts = read_bounds(fields, len(ids))
    own, values, width = ids[real], values.part(real), 0 if starts else len(ids)
    ignored = np.logical_or.reduce(masks)[real] if masks else None
    spans = map(slice, [0, *starts], [*starts, len(own)])
    return [
        Stored(own[span], None if ignored is None else ignored[span], width, values.part(span))
        for span in spans
    ]


def _ignored(name: str, marks: NDArray[Any], ids: NDArray[Any]) -> NDArray[np.bool_]:
    if marks.shape != ids.shape:
        raise BadSample(f"{name} has {marks.size} entries for {len(ids)} ids. Make them equal.")
    if name != "labels":
        if ((marks != 0) & (marks != 1)).any():
            raise _doubt(name, "holds weights, which would not be applied", f"ignored_{name}")
        return np.asarray(marks == 0)
    ignored: NDArray[np.bool_] = marks == IGNORE_INDEX
    if (ignored | (marks == ids)).all():
        return ignored
    if (ignored[:-1] | (marks[:-1] == ids[1:])).all():  # Each is the next token.
        return np.append(True, ignored[:-1])
    raise _doubt(name, "holds other tokens than input_ids", "ignored_labels")
