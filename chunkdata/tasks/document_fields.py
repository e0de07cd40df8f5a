"""What a pretraining row's other fields say: bounds, masks, a weight, or more that it means."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.chat.shapes.sample import BOUND_NAMES, MASK_NAMES, read_bounds
from chunkdata.chat.shapes.values import read_flag, scalar
from chunkdata.errors import BadSample, Doubtful

# Beside a text, these hold what a model is to make of it.
ANSWER_NAMES = (
    *("summary", "highlights", "response", "completion", "continuation", "output", "answer"),
    *("solution", "translation", "target"),
)
_CLASS_NAMES = ("output", "answer", "target")  # or else a class, which is one word
_TOKEN_MASKS = (*MASK_NAMES, "label_mask", "labels")
_WEIGHT_NAMES = ("weight", "sample_weight", "loss_weight")
HEEDED_NAMES = frozenset({*ANSWER_NAMES, *_TOKEN_MASKS, *_WEIGHT_NAMES})
FURTHER_NAMES = frozenset({*BOUND_NAMES, *HEEDED_NAMES})

_LISTS = (list, tuple, np.ndarray, torch.Tensor)


class Stored(NamedTuple):
    """The ids of a row, or of one of its documents."""

    ids: NDArray[Any]
    ignored: NDArray[np.bool_] | None  # which are no targets
    width: int  # of the row with its padding; 0 if the row says where its documents are


def further_fields(row: Mapping[Any, Any], names: frozenset[str]) -> dict[str, Any]:
    found = {key: scalar(row[name]) for name in row if (key := str(name).lower()) in names}
    return {name: value for name, value in found.items() if not _is_blank(value)}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def has_token_mask(fields: dict[str, Any]) -> bool:
    return any(_masks_some(name, fields[name]) for name in _TOKEN_MASKS if name in fields)


def _masks_some(name: str, value: Any) -> bool:
    mark = IGNORE_INDEX if name == "labels" else 0
    return isinstance(value, _LISTS) and bool((_array(value) == mark).any())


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
        elif isinstance(value, _LISTS):
            if isinstance(content, str) and name in _TOKEN_MASKS and _masks_some(name, value):
                cause = "masks tokens, but the row has no input_ids that it belongs to. Add them"
                raise _doubt(name, cause, f"ignored_{name}")
            if name in _WEIGHT_NAMES and (_array(value) != 1).any():
                raise _doubt(name, "would not be applied. Give a loss_mask", f"ignored_{name}")
        elif name in HEEDED_NAMES and name != "labels" and (weight := _weight(value)) != 1:
            if weight <= 0:
                raise _doubt(name, f"is {value!r}, which says not to train this row", "zero_weight")
            cause = f"is {value!r}, which would not be applied. Weigh sources in a mixture"
            raise _doubt(name, cause, f"ignored_{name}")


def _weight(value: Any) -> float:
    """1 for what is no weight of a sample, such as "3 kg"."""
    flag = read_flag(value)
    try:
        return float(value if flag is None else flag)
    except (TypeError, ValueError):
        return 1


def _is_unsaid(name: str, value: Any, text: str) -> bool:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return any(_is_unsaid(name, each, text) for each in value)
    if not isinstance(value, str) or (name in _CLASS_NAMES and len(value.split()) < 2):
        return False
    return value.strip() not in text


def stored_documents(ids: NDArray[Any], fields: dict[str, Any]) -> list[Stored]:
    masks = [
        _ignored(name, _array(fields[name]), ids)
        for name in _TOKEN_MASKS
        if name in fields and _masks_some(name, fields[name])
    ]
    real, starts = read_bounds(fields, len(ids))
    parts = np.split(ids[real], starts)
    if not masks:
        return [Stored(part, None, 0 if starts else len(ids)) for part in parts]
    pairs = zip(parts, np.split(np.logical_or.reduce(masks)[real], starts), strict=True)
    return [Stored(*pair, 0 if starts else len(ids)) for pair in pairs]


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
