"""The one sample type of the chat tasks, and rows that are tokenized already."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.chat.renderer import TOKEN_TYPES
from chunkdata.chat.shapes.messages import Message
from chunkdata.chat.shapes.values import unexpected
from chunkdata.errors import BadSample


@dataclass(slots=True, kw_only=True)
class Sample:
    """A row of any shape. Its conversation is `messages`, then `prompt`, then `response`.

    Attributes:
        text: Text that goes through no chat template. In a pair, the beginning of both sides.
        reasoning: The reasoning before `response`.
        answer: A reference to grade against, of any type.
        chosen, rejected: The messages that follow the prompt on each side of a pair.
        documents: What the answer rests on, for a chat template that takes documents.
        margin: By how much a reward model is to score `chosen` above `rejected`.
        reference_logps: A reference model's log-probabilities of `chosen` and of `rejected`.
        desirable: Whether the answer is a good one, for `Unpaired`.
        weight: Of the sample in the loss. None for 1.
        labels: The user's metadata, untouched.
        loss_mask: For each of `input_ids`, whether it is a target. None for all.
        format: The shape that the row had, such as "sharegpt".
    """

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    reasoning: str | None = None
    answer: Any = None
    messages: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    chosen: list[Message] | None = None
    rejected: list[Message] | None = None
    generation_config: dict[str, Any] | None = None
    documents: Any = field(default=None, metadata={"added": True})
    margin: float | None = field(default=None, metadata={"added": True})
    reference_logps: tuple[float, float] | None = field(default=None, metadata={"added": True})
    desirable: bool | None = field(default=None, metadata={"added": True})
    weight: float | None = field(default=None, metadata={"added": True})
    labels: Any = None
    input_ids: NDArray[np.int32] | None = None
    loss_mask: NDArray[np.bool_] | None = None
    token_types: NDArray[np.uint8] | None = None
    format: str = "sample"
    # Where a task keeps the values of its `fields`.
    carried: Any = field(default=None, repr=False, compare=False, metadata={"added": True})

    def conversation(self) -> list[Message]:
        """All messages in order. Of a pair, only those that both sides share."""
        messages = list(self.messages or ())
        if self.prompt is not None:
            messages.append({"role": "user", "content": self.prompt})
        if self.response is not None:
            reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
            messages.append({"role": "assistant", "content": self.response, **reasoning})
        return messages

    @property
    def is_answered(self) -> bool:
        """Whether the conversation ends with the assistant."""
        if self.response is not None or self.prompt is not None:
            return self.response is not None
        return bool(self.messages and self.messages[-1]["role"] == "assistant")


# Rows that are tokenized already.

MASK_NAMES = ("completion_mask", "assistant_masks", "loss_mask")
# These say where a row's padding is, and where each of its documents begins.
BOUND_NAMES = ("attention_mask", "position_ids", "seq_lengths", "cu_seqlens", "seq_start_id")
_LARGEST = 2**31 - 1


def read_tokenized(fields: dict[str, Any]) -> tuple[Sample, Any, list[int]]:
    """The sample, and what `read_bounds` says of it. Takes what it uses out of `fields`.

    A token is a target if the labels and all masks say so.
    """
    ids = _integers(fields, "input_ids", 0, _LARGEST)
    if "seq_start_id" in fields and "loss_mask" in fields:
        # NeMo marks the token before each target.
        early = _integers(fields, "loss_mask", 0, 1, len(ids))
        fields["loss_mask"] = np.concatenate([0 * early[:1], early[:-1]])
    masks = [_integers(fields, name, 0, 1, len(ids)) != 0 for name in MASK_NAMES if name in fields]
    if isinstance(fields.get("labels"), list | tuple | np.ndarray | torch.Tensor):
        labels = _integers(fields, "labels", IGNORE_INDEX, _LARGEST, len(ids))
        masks.append(labels != IGNORE_INDEX)
        if (masks[-1] & (labels != ids)).any():
            raise BadSample(
                f"labels must equal input_ids wherever they are not {IGNORE_INDEX}. "
                "Save them unshifted: the model shifts them itself."
            )
    real, starts = read_bounds(fields, len(ids))
    sample = Sample(input_ids=ids[real].astype(np.int32, copy=False), format="tokenized")
    if masks:
        sample.loss_mask = np.logical_and.reduce(masks)[real]
    if "token_types" in fields:
        types = _integers(fields, "token_types", 0, max(TOKEN_TYPES.values()), len(ids))
        sample.token_types = types[real].astype(np.uint8, copy=False)
    return sample, real, starts


def read_bounds(fields: dict[str, Any], length: int) -> tuple[Any, list[int]]:
    """An index of the tokens that are no padding, and where among them a later document starts."""
    if fields.keys().isdisjoint(BOUND_NAMES):
        return slice(None), []
    numbers = np.ones(length, np.int64)
    if "attention_mask" in fields:  # Some packers count the documents in it: 1 1 2 2 2 0.
        numbers = _integers(fields, "attention_mask", 0, _LARGEST, length).astype(np.int64)
    real = np.flatnonzero(numbers)
    restarts = np.diff(numbers[real]) != 0
    if "position_ids" in fields:
        positions = _integers(fields, "position_ids", -_LARGEST, _LARGEST, length)[real]
        restarts |= positions[1:] <= positions[:-1]
    for name in ("seq_lengths", "cu_seqlens"):
        if name in fields and np.size(fields[name]) > 1:
            given = _integers(fields, name, 0, _LARGEST)
            ends = np.cumsum(given) if name == "seq_lengths" else given
            if ends[-1] not in (len(real), length):
                raise BadSample(f"{name} covers {ends[-1]} of {length} input_ids. Make them agree.")
            places = real if ends[-1] == length else np.arange(len(real))
            restarts |= np.diff(np.searchsorted(ends, places, "right")) != 0
    if "seq_start_id" in fields:
        firsts = np.sort(_integers(fields, "seq_start_id", 0, length))
        restarts |= np.diff(np.searchsorted(firsts, real, "right")) != 0
    return real, (np.flatnonzero(restarts) + 1).tolist()


def unpacked(sample: Sample, starts: list[int]) -> list[Sample]:
    arrays = {name: getattr(sample, name) for name in ("input_ids", "loss_mask", "token_types")}
    parts = {name: np.split(array, starts) for name, array in arrays.items() if array is not None}
    return [
        Sample(**dict(zip(parts, each, strict=True)), format=sample.format)
        for each in zip(*parts.values(), strict=True)
    ]


def _integers(
    fields: dict[str, Any], name: str, low: int, high: int, length: int | None = None
) -> NDArray[Any]:
    value = fields.pop(name)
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
