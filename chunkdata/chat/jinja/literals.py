"""The strings that a template searches for, which a stand-in could not show it to act on."""

from collections.abc import Iterator
from typing import NamedTuple

from jinja2 import nodes

_REWRITES = ("split", "rsplit", "partition", "rpartition", "replace")
_SEARCHES = ("find", "rfind", "index", "count")
_TESTS = ("startswith", "endswith", "removeprefix", "removesuffix", *_SEARCHES)


class Literals(NamedTuple):
    """The strings in a template's source, by what it does with them."""

    words: set[str]  # all strings and attribute names
    rewritten: set[str]  # text is cut or changed wherever it holds these
    tested: set[str]  # it matters whether text holds these, or where


def find_literals(tree: nodes.Template) -> Literals:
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
