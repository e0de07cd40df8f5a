"""The one sample type of the chat tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.chat.shapes.messages import Message
from chunkdata.chat.shapes.values import texts_in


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


def messages_of(sample: Sample) -> list[Message]:
    """With those of both sides of a pair, but without `prompt` and `response`."""
    return [*(sample.messages or ()), *(sample.chosen or ()), *(sample.rejected or ())]


def texts_of(sample: Sample) -> Iterator[str]:
    """All that it says. Of a pair's sides, only the chosen one."""
    return texts_in([sample.text, sample.conversation(), sample.chosen])
