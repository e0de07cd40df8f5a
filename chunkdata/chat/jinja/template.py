"""A chat template that renders conversations, or refuses them with the cause."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes

from chunkdata.chat.jinja.images import with_frames
from chunkdata.chat.jinja.sandbox import Overrun, new_sandbox, run, with_limits
from chunkdata.errors import BadSample, ChunkDataError

_REMEDY = "Mend the row, or use the tokenizer or chat_template= of a model made for such data."

_REWRITES = ("split", "rsplit", "partition", "rpartition", "replace")
_SEARCHES = ("find", "rfind", "index", "count")
_TESTS = ("startswith", "endswith", "removeprefix", "removesuffix", *_SEARCHES)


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
            self.literals = _find_literals(tree)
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


class Literals(NamedTuple):
    """The strings in a template's source, by what it does with them. No stand-in shows that."""

    words: set[str]  # all strings and attribute names
    rewritten: set[str]  # text is cut or changed wherever it holds these
    tested: set[str]  # it matters whether text holds these, or where


def _find_literals(tree: nodes.Template) -> Literals:
    assigned: dict[str, list[str]] = {}
    for statement in tree.find_all(nodes.Assign):
        if isinstance(statement.target, nodes.Name) and isinstance(statement.node, nodes.Const):
            assigned.setdefault(statement.target.name, []).extend(_strings(statement.node))

    def values(node: nodes.Node) -> list[str]:
        if isinstance(node, nodes.Name):
            return assigned.get(node.name, [])
        is_literal = isinstance(node, nodes.Const | nodes.Tuple | nodes.List)
        return list(_strings(node)) if is_literal else []

    rewritten, tested = set[str](), set[str]()
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.args:
            if call.node.attr in _REWRITES:
                rewritten.update(values(call.args[0]))
            elif call.node.attr in _TESTS:
                tested.update(values(call.args[0]))
    for applied in tree.find_all(nodes.Filter):
        if applied.name == "replace" and applied.args:
            rewritten.update(values(applied.args[0]))
    for test in tree.find_all(nodes.Compare):
        left, right = test.expr, test.ops[0].expr
        if test.ops[0].op in ("in", "notin"):
            # Not the keys in tests like `"tool_calls" in message`.
            is_text = "content" in repr(right) or "text" in repr(right)
            tested.update(text for text in values(left) if is_text or not text.isidentifier())
        # A name, an attribute or a key called content, but not the constant in `"content" in m`.
        is_content = "'content'" in repr(left) and not isinstance(left, nodes.Const)
        if is_content and "type" not in repr(left):
            tested.update(values(right))
    words = {*_strings(tree), *(node.attr for node in tree.find_all(nodes.Getattr))}
    return Literals(words, rewritten - {""}, tested - {""})


def _strings(node: nodes.Node) -> Iterator[str]:
    for constant in [node, *node.find_all(nodes.Const)]:
        if isinstance(constant, nodes.Const) and isinstance(constant.value, str):
            yield constant.value
