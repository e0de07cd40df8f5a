"""What a renderer does: from a conversation to ids, and to the spans that the model generates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkdata.errors import BadSample
from chunkdata.tally import Tally
from chunkdata.tokenizing.tokenizer import Tokenizer

T = TypeVar("T")

TOKEN_TYPES = {"system": 0, "developer": 0, "user": 1, "assistant": 2, "tool": 3}
"""For each role, the number that its tokens have in `token_types`."""


@dataclass(frozen=True)
class Conversation:
    """Messages in OpenAI's shape, with no null keys.

    Each has a `role` from TOKEN_TYPES and a `content` string, which may be empty (a list of typed
    parts only if it holds media). It may have `reasoning_content`, `name`, `tool_call_id`, and
    `tool_calls`: `[{"type": "function", "function": {"name": ..., "arguments": {...}}}]`, each with
    its `id` if the data had one.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    generation_config: dict[str, Any] | None = None


class Span(NamedTuple):
    """`ids[start:stop]` is what the model generates for the assistant message at `message`."""

    message: int
    start: int
    stop: int


@dataclass(frozen=True)
class Rendered:
    """A conversation's ids, a `Span` for each assistant message, and each token's type."""

    ids: NDArray[np.int32]
    spans: Sequence[Span]
    token_types: NDArray[np.uint8]
    # False if a turn, or the prompt before it, stands here otherwise than at serving time.
    exact: bool = True
    lost_reasoning: Collection[int] = ()  # the messages whose reasoning is not in the ids
    images: Sequence[tuple[int, Any]] = ()  # where the tokens of each begin, and its reference


class ConversationRenderer(ABC):
    """Turns a conversation into token ids, and says which of them the model generates.

    A subclass must be thread-safe, must pickle, and must give the same result every time.
    """

    stop_tokens: tuple[str, ...] = ()  # those that it ends answers with, beside EOS

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = Tokenizer.of(tokenizer, background=True)

    @abstractmethod
    def render(self, conversation: Conversation, *, generation_prompt: bool = False) -> Rendered:
        """Raises BadSample for a conversation that it cannot render whole and mask rightly.

        With `generation_prompt`, the ids end with the opening of the next assistant turn.
        """

    def render_all(
        self,
        conversations: Sequence[Conversation],
        tally: Tally,
        *,
        generation_prompt: bool = False,
    ) -> list[Rendered | BadSample]:
        """What tasks call. The built-in renderers tokenize all conversations at once."""
        render = partial(self.render, generation_prompt=generation_prompt)
        return render_together(conversations, render, list)

    def settings(self) -> dict[str, Any]:
        """Whatever decides the result, as JSON values. It is checked on a resume."""
        return {"renderer": type(self).__name__}


def render_together(
    conversations: Sequence[Conversation],
    prepare: Callable[[Conversation], T],
    finish: Callable[[list[T]], Sequence[Rendered | BadSample]],
) -> list[Rendered | BadSample]:
    """Prepares each, and finishes all in one call. A refusal takes its conversation's place."""
    prepared, refused = [], {}
    for number, conversation in enumerate(conversations):
        try:
            prepared.append(prepare(conversation))
        except BadSample as error:
            refused[number] = error
    results = list(finish(prepared))
    for number, refusal in refused.items():
        results.insert(number, refusal)
    return results
