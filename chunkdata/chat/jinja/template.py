"""A chat template that renders conversations, or refuses them with the cause."""

from typing import Any

import jinja2
from jinja2 import nodes

from chunkdata.chat.jinja.images import with_frames
from chunkdata.chat.jinja.literals import find_literals
from chunkdata.chat.jinja.sandbox import Overrun, new_sandbox, run, with_limits
from chunkdata.errors import BadSample, ChunkDataError

_REMEDY = "Mend the row, or use the tokenizer or chat_template= of a model made for such data."


class Rejection(BadSample):
    """The template has called `raise_exception`, so its own message says what is wrong."""


def refusal(cause: str, kind: type[BadSample] = BadSample) -> BadSample:
    return kind(f"The chat template {cause}. {_REMEDY}", "chat_template")


class Template:
    def __init__(self, text: str, named_tokens: dict[str, str]) -> None:
        self.named_tokens, sandbox = named_tokens, new_sandbox()
        try:
            tree = sandbox.parse(text)
            self.variables = {name.name for name in tree.find_all(nodes.Name)}
            self.literals = find_literals(tree)
            self._compiled = with_limits(sandbox, tree)
        except jinja2.TemplateSyntaxError as error:
            raise ChunkDataError(
                f"The chat template is not valid Jinja: {error.message} (line {error.lineno}). "
                "Mend it, or pass another as chat_template=."
            ) from error

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None,
        config: dict[str, Any],
        generation_prompt: bool,
    ) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": generation_prompt}
        try:
            output = run(self._compiled, {"documents": None} | self.named_tokens | config | given)
        except Overrun:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            cause = f"rejects this conversation ({type(error).__name__}: {error})"
            is_meant = type(error) is jinja2.TemplateError  # Jinja itself raises subclasses
            raise refusal(cause, Rejection if is_meant else BadSample) from None
        return with_frames(output, messages)
