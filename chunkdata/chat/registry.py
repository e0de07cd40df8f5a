"""The renderer for each value of `renderer=`. "plain" needs no template, and is defined here."""

import os
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from chunkdata.chat.controls import free_tokens
from chunkdata.chat.encoding import CONTROL, FORMAT, Encoder, Fragment, Layout, LayoutRenderer
from chunkdata.chat.jinja.renderer import JinjaRenderer
from chunkdata.chat.k3 import K3Renderer
from chunkdata.chat.renderer import TOKEN_TYPES, Conversation, ConversationRenderer, Span
from chunkdata.errors import BadSample, ChunkDataError, check_choice
from chunkdata.reporting import Tally

_USER, _ASSISTANT = TOKEN_TYPES["user"], TOKEN_TYPES["assistant"]


class PlainRenderer(LayoutRenderer):
    variables: frozenset[str] = frozenset()  # it reads nothing of a `generation_config`

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        bos, eos = self.tokenizer.bos_id, self.tokenizer.eos_id
        if eos is None:
            raise ChunkDataError(
                'renderer="plain" ends each response with EOS, and this tokenizer has none. '
                "Set its eos_token."
            )
        self._encoder = encoder = Encoder(self.tokenizer, (), free_tokens(self.tokenizer))
        start = (
            [Fragment(CONTROL, bos, _USER)] if bos is not None and self.tokenizer.adds_bos else []
        )
        prompt = [*start, Fragment(FORMAT, "{0}", _USER)]
        whole = [
            *prompt,
            Fragment(FORMAT, "{1}", _USER, True),  # a last space that is a token of its own
            Fragment(FORMAT, "{2}", _ASSISTANT, True),
            Fragment(CONTROL, eos, _ASSISTANT),
        ]
        self._prompt = Layout(prompt, [], True, encoder)
        self._whole = Layout(whole, [Span(1, len(whole) - 2, len(whole))], True, encoder)

    def _lay_out(
        self, conversation: Conversation, generation_prompt: bool, tally: Tally
    ) -> tuple[Layout, list[Any]]:
        if surplus := _surplus(conversation, generation_prompt):
            raise BadSample(
                f'renderer="plain" holds one prompt and its response, but this row has {surplus}. '
                "Use a chat template, or mend the row.",
                "chat_template",
            )
        prompt, *responses = (message["content"] for message in conversation.messages)
        if not responses:
            return self._prompt, [prompt]
        space = prompt[len(prompt.rstrip()) :][-16:]
        cuts = self._encoder.seam(space) if space and responses[0][:1].strip() else (0,)
        ends = [0, len(prompt) - cuts[0], len(prompt) - cuts[-1], None]
        text = prompt + responses[0]
        return self._whole, [text[start:stop] for start, stop in pairwise(ends)]


def _surplus(conversation: Conversation, generation_prompt: bool) -> str | None:
    roles = [message["role"] for message in conversation.messages]
    if roles != ["user"] and (generation_prompt or roles != ["user", "assistant"]):
        return f"the messages {', '.join(roles)}"
    for message in conversation.messages:
        if conversation.tools or message.get("tool_calls"):
            return "tools"
        if message.get("reasoning_content"):
            return "reasoning"
        if not isinstance(message["content"], str):
            return "media"
    return None


_FACTORIES: dict[str, Callable[[Any], ConversationRenderer]] = {
    "jinja": JinjaRenderer,
    "plain": PlainRenderer,
    "kimi-k3": K3Renderer,
}
_BUILT_IN = frozenset(_FACTORIES)


def register_renderer(name: str, factory: Callable[[Any], ConversationRenderer]) -> None:
    """Make `renderer=name` mean `factory(tokenizer)`, with the task's own `tokenizer`."""
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in renderer. Choose another name.")
    if not callable(factory):
        raise TypeError(f"factory must be a class or a function of the tokenizer, not {factory!r}.")
    _FACTORIES[name] = factory


def make_renderer(
    tokenizer: Any,
    renderer: str | ConversationRenderer | None = None,
    *,
    chat_template: str | os.PathLike[str] | None = None,
) -> ConversationRenderer:
    """The renderer that a chat task with these arguments would use."""
    if renderer is None or renderer == "jinja":
        return JinjaRenderer(tokenizer, chat_template)
    if chat_template is not None:
        raise ValueError(
            f"renderer={renderer!r} would ignore chat_template=. Give only one of them."
        )
    if isinstance(renderer, str):
        check_choice("renderer", renderer, _FACTORIES)
        renderer = _FACTORIES[renderer](tokenizer)
    if not isinstance(renderer, ConversationRenderer):
        raise TypeError(
            f"A renderer must be an instance of ConversationRenderer, not {renderer!r}."
        )
    return renderer
