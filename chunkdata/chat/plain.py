"""The renderer that needs no template: a prompt, its response and EOS."""

from itertools import pairwise
from typing import Any

from chunkdata.chat.controls import free_tokens
from chunkdata.chat.encoding import CONTROL, FORMAT, Encoder, Fragment, Layout, LayoutRenderer
from chunkdata.chat.renderer import TOKEN_TYPES, Conversation, Span
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.tally import Tally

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
