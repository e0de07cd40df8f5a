"""The renderer for each value of `renderer=`."""

import os
from collections.abc import Callable
from typing import Any

from chunkdata.arguments import check_choice
from chunkdata.chat.jinja.renderer import JinjaRenderer
from chunkdata.chat.k3 import K3Renderer
from chunkdata.chat.plain import PlainRenderer
from chunkdata.chat.renderer import ConversationRenderer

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
