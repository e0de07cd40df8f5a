"""From a YAML file to nodes, within limits.

This walks the parser's events, since `yaml.compose` cannot keep those limits: it parses all of a
file before its values can be counted, which takes over 10 s for 1 MiB, and recurses without bound.
It also refuses an anchor that is set twice, which YAML allows.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml

from chunkdata.recipe.nodes import Node, YamlError

_MOST_BYTES = 1 << 20
_MOST_EXPANDED = 4 * _MOST_BYTES
_MOST_VALUES = 50_000
_DEEPEST = 20


def read_yaml(path: str) -> Node:
    with open(path, "rb") as stream:
        data = stream.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise YamlError(
            f"{path} is larger than {_MOST_BYTES:,} bytes. If it is the right file, name data by "
            "folder or glob."
        )
    try:
        events, documents = _events(path, data), []
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                documents.append(_node(path, next(events), events, {}, 0))
    except yaml.MarkedYAMLError as error:
        start = error.context_mark or error.problem_mark
        # A token that never ends is at fault where it begins.
        mark = start if isinstance(error, yaml.scanner.ScannerError) else error.problem_mark
        raise Node(path, mark.line + 1).error(
            f"This is not valid YAML: {error.problem}, {error.context or 'here'} from line "
            f"{start.line + 1}. Indent with spaces, close every bracket, and put quotes around "
            "text with any of *{}[],: in it."
        ) from None
    except yaml.reader.ReaderError as error:
        raise Node(path, data.count(b"\n", 0, error.position) + 1).error(
            f"This is not text in UTF-8 ({error.reason}). Save it as that."
        ) from None
    first, *others = [each for each in documents if not each.is_nothing] or [Node(path, 1)]
    if others:
        raise others[0].error("A second document begins here. Remove it, or the --- above it.")
    return first


def _events(file: str, data: bytes) -> Iterator[Any]:
    """A parser's events construct nothing, so no tag can run anything."""
    for number, event in enumerate(yaml.parse(data, yaml.SafeLoader)):
        if number > _MOST_VALUES:
            raise Node(file, event.start_mark.line + 1).error(
                f"The file has more than {_MOST_VALUES:,} keys and values. Name data by folder or "
                "glob."
            )
        yield event


def _node(file: str, event: Any, events: Iterator[Any], anchors: dict[str, Node], at: int) -> Node:
    node = Node(file, event.start_mark.line + 1)
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise node.error(f"No &{event.anchor} is complete above. If it is a glob, quote it.")
        return anchors[event.anchor]
    if event.tag not in (None, "tag:yaml.org,2002:str"):
        raise node.error(f"This file holds data, never code, so it takes no tag: {event.tag}.")
    if isinstance(event, yaml.ScalarEvent):
        is_quoted = bool(event.style or event.tag)
        node = replace(node, content=event.value, is_quoted=is_quoted, size=len(event.value) + 8)
    else:
        inner = []
        while at < _DEEPEST and not isinstance(each := next(events), yaml.CollectionEndEvent):
            inner.append(_node(file, each, events, anchors, at + 1))
        size, depth = sum(n.size for n in inner) + 8, max((n.depth for n in inner), default=0) + 1
        if at + depth > _DEEPEST or size > _MOST_EXPANDED:
            raise node.error(
                f"With its aliases written out, this nests deeper than {_DEEPEST} levels or is "
                f"longer than {_MOST_EXPANDED:,} characters. Simplify it."
            )
        is_mapping = isinstance(event, yaml.MappingStartEvent)
        content = _paired(inner) if is_mapping else inner
        node = replace(node, content=content, size=size, depth=depth)
    if event.anchor:
        anchors[event.anchor] = node
    return node


def _paired(nodes: list[Node]) -> dict[str, Node]:
    merged: dict[str, Node] = {}
    own: dict[str, Node] = {}
    for key, value in zip(nodes[::2], nodes[1::2], strict=True):
        name = replace(key, name="A key").text()
        if value.content == "" and re.match(r"[0-9]|\w+:\S", name):
            raise key.error(
                f"{name[:60]!r} is read as a key with no value. Put a space after each colon, and "
                "no comma in a number: write 0.8 and 1_000_000."
            )
        if name in own:
            raise key.error(f"{name!r} is given on line {own[name].line} already. Keep one.")
        own[name] = replace(value, name=name, line=key.line)
    for other in own.pop("<<").items() if "<<" in own else ():
        merged = other.entries() | merged
    return merged | own
