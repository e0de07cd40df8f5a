"""A YAML file as plain data whose every value knows its line.

YAML's own typing is not used: it reads `no` as False, `010` as 8 and `2e6` as text. A value stays
text until whoever knows what it should be asks for it.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import yaml

from chunkdata.arguments import suggest
from chunkdata.errors import ChunkDataError

_MOST_BYTES = 1 << 20
_MOST_EXPANDED = 4 * _MOST_BYTES
_MOST_VALUES = 50_000
_DEEPEST = 20
_NOTHING = ("", "~", "null", "none")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?[0-9](_?[0-9]){0,18}")
_DECIMAL = re.compile(r"([0-9](_?[0-9])*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


class YamlError(ChunkDataError, ValueError):
    """Its message begins with the file and the line."""


@dataclass(frozen=True)
class Node:
    file: str
    line: int
    content: "str | list[Node] | dict[str, Node]" = ""
    name: str = "The file"  # its key
    is_quoted: bool = False
    size: int = 1  # in characters, with aliases written out
    depth: int = 0

    def error(self, message: str) -> YamlError:
        return YamlError(f"{self.file}, line {self.line}: {message}")

    def expected(self, what: str) -> YamlError:
        found = "a list" if isinstance(self.content, list) else "keys with values"
        if isinstance(self.content, str):
            found = repr(self.content[:60]) if self.content else "empty"
        return self.error(f"{self.name} must be {what}, not {found}.")

    @property
    def is_nothing(self) -> bool:
        text = self.content
        return isinstance(text, str) and not self.is_quoted and text.lower() in _NOTHING

    def entries(
        self, known: Collection[str] | None = None, needed: Collection[str] = (), noun: str = "key"
    ) -> dict[str, "Node"]:
        if not isinstance(self.content, dict) or not self.content:
            raise self.expected("keys with values")
        for key, node in self.content.items():
            if known is not None and key not in known:
                raise node.error(f"There is no {noun} {key[:60]!r}. {suggest(key[:60], known)}")
        for key in needed:
            if key not in self.content:
                raise self.error(f"{self.name} lacks {key!r}. Add it.")
        return dict(self.content)

    def items(self) -> list["Node"]:
        """A single value stands for a list of it."""
        if self.content == []:
            raise self.error(f"{self.name} is an empty list. Fill it.")
        nodes = self.content if isinstance(self.content, list) else [self]
        return [replace(node, name=f"An entry of {self.name}") for node in nodes]

    def text(self) -> str:
        if not isinstance(self.content, str) or not self.content:
            raise self.expected("text")
        return self.content

    def whole(self, least: int = 0) -> int:
        text = self.content if isinstance(self.content, str) else ""
        if not _WHOLE.fullmatch(text) or int(text) < least:
            raise self.expected(f"a whole number of at least {least}, written out in digits")
        return int(text)

    def number(self, what: str = "a number such as 0.5") -> float:
        """Not negative, and perhaps in percent."""
        text = self.content if isinstance(self.content, str) else ""
        if not _DECIMAL.fullmatch(digits := text.removesuffix("%").strip()):
            raise self.expected(what)
        return float(digits) / (100 if text.endswith("%") else 1)

    def value(self, hint: str) -> Any:
        """As the type annotation `hint` has it. For `Any`, the text decides."""
        content, is_open = self.content, "Any" in hint or "int | str" in hint
        if self.is_nothing and ("None" in hint or "Any" in hint):
            return None
        if mapping := re.search(r"Mapping\[[^,]*, (.*)\]", hint):
            entries = self.entries() if content != {} else {}
            return {key: node.value(mapping[1]) for key, node in entries.items()}
        if isinstance(content, dict) and is_open:
            return {key: node.value(hint) for key, node in content.items()}
        if isinstance(content, list) and (is_open or "Sequence" in hint):
            return [node.value(hint) for node in content]
        if is_open:
            text = self.text() if content else ""
            if self.is_quoted:
                return text
            if not _DECIMAL.fullmatch(text.removeprefix("-")):
                return _TRUTHS.get(text.lower(), text)
            return int(text) if _WHOLE.fullmatch(text) else float(text)
        if "bool" in hint:
            if not isinstance(content, str) or content.lower() not in _TRUTHS:
                raise self.expected("true or false")
            return _TRUTHS[content.lower()]
        if "float" in hint:
            return self.number()
        return self.whole() if "int" in hint else self.text()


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
        mark = start if "scanning" in str(error.context) else error.problem_mark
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
