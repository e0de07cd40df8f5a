"""The renderer for any Jinja chat template. The package's docstring shows how it works."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from chunkdata.chat.controls import free_tokens
from chunkdata.chat.encoding import Encoder, Joined, Layout, LayoutRenderer
from chunkdata.chat.jinja.layouts import Layouts
from chunkdata.chat.jinja.sketching import turn_markers
from chunkdata.chat.jinja.template import Template
from chunkdata.chat.renderer import Conversation
from chunkdata.chat.shapes.messages import PlainChat
from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.hashing import digest
from chunkdata.tally import Tally


class JinjaRenderer(LayoutRenderer):
    """`chat_template` is a template, its file, or the name of one of the tokenizer's own.

    `reserved` are further tokens that stay text in a message, such as those of images.
    """

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | os.PathLike[str] | None = None,
        reserved: Iterable[str] = (),
    ) -> None:
        super().__init__(tokenizer)
        self._reserved = frozenset(reserved)
        named = self.tokenizer.chat_templates
        if chat_template is not None:
            self._texts = {"default": _read_template(os.fspath(chat_template), named)}
        elif "default" in named:
            self._texts = {name: named[name] for name in ("default", "tool_use") if name in named}
        else:
            choices = f" (or one of the names {sorted(named)})" if named else ""
            raise ChunkDataError(
                "This tokenizer has no default chat template, so it is unknown how its model reads "
                f"a conversation. Pass chat_template= with a Jinja template{choices}, "
                'renderer="plain" to join prompt and response as they are, or renderer="kimi-k3" '
                "for Kimi-K3."
            )
        self._compile()
        self._check_stop_token()

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value for key, value in vars(self).items() if key not in ("_layouts", "_encoder")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._compile()

    def _compile(self) -> None:
        tokens = self.tokenizer.named_tokens
        templates = {name: Template(text, tokens) for name, text in self._texts.items()}
        self.variables = set[str]().union(*(each.variables for each in templates.values()))
        markers = self._reserved.union(*map(turn_markers, templates.values()))
        free = free_tokens(self.tokenizer, [*self._texts.values(), *markers])
        self._encoder = Encoder(self.tokenizer, markers, free)
        self._layouts = {name: Layouts(each, self._encoder) for name, each in templates.items()}

    def _lay_out(
        self, conversation: Conversation, generation_prompt: bool, tally: Tally
    ) -> tuple[Layout, list[Any]]:
        name = "tool_use" if conversation.tools and "tool_use" in self._layouts else "default"
        try:
            return self._layouts[name].lay_out(conversation, generation_prompt, tally)
        except TypeError as error:
            raise BadSample(
                f"Tools, tool calls and generation_config must hold JSON values ({error}). Convert "
                "them in a transform."
            ) from error

    def render_plain(
        self, chats: Iterable[PlainChat | None], config: Mapping[str, Any] | None, exact: bool
    ) -> tuple[list[int], list[Layout], Joined] | None:
        """The numbers, layouts and ids of those chats that need nothing refused or counted.

        With `exact`, not of those in which the template may rewrite an earlier turn.
        """
        known, tally = self._layouts["default"], Tally()
        try:
            key = known.config_of(config)
        except BadSample:
            return None
        numbers, layouts, values = [], [], []
        for number, chat in enumerate(chats):
            if chat and (layout := known.lay_out_plain(*chat, key, False)):
                if exact and not layout.exact and len(layout.spans) > 1:
                    continue
                numbers.append(number)
                layouts.append(layout)
                values.append(tuple(chat[1]))
        if not numbers:
            return None
        joined = self._encoder.join(layouts, values, tally)
        return None if tally else (numbers, layouts, joined)

    def _check_stop_token(self) -> None:
        with suppress(BadSample):  # each row will be refused, with its position
            stops = self._layouts["default"].grammar("{}").stops(has_calls=False)
            self.stop_tokens = tuple(stop for stop in stops[:2] if stop)
        for stop in self.stop_tokens:
            if stop not in self._encoder.controls:
                raise ChunkDataError(
                    f"The chat template ends turns with {stop!r}, which is no token of this "
                    "tokenizer, so the model would learn to spell it and never stop. Use a "
                    "template made for this tokenizer, or add its markers with add_special_tokens "
                    "and resize the model's embeddings."
                )

    def settings(self) -> dict[str, Any]:
        template = digest([self._texts, self.tokenizer.named_tokens])
        return super().settings() | {"chat_template": f"hash {template}"}


def _read_template(given: str, named: dict[str, str]) -> str:
    if given in named:
        return named[given]
    if "{{" in given or "{%" in given:
        return given
    try:
        with open(os.path.expanduser(given), encoding="utf-8-sig") as file:
            return file.read()
    except OSError as error:
        raise ChunkDataError(
            f"chat_template={given!r} is neither a Jinja template, nor a file that can be read "
            f"({error.strerror}), nor one of the tokenizer's named templates {sorted(named)}."
        ) from error
