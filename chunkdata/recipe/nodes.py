"""A recipe's values as plain data, each of which knows its line.

YAML's own typing is not used: it reads `no` as False, `010` as 8 and `2e6` as text. A value stays
text until whoever knows what it should be asks for it. `msgspec.convert` could not do that: its
errors have no line, and it reads neither `80%` nor `1_000`.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from chunkdata.arguments import suggest
from chunkdata.errors import ChunkDataError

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

    def value(self, hint: Any) -> Any:
        """As the type annotation `hint` has it. For `Any`, the text decides."""
        members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        # For each type that it allows, that of its items.
        types = {get_origin(each) or each: (Any, *get_args(each))[-1] for each in members}
        if self.is_nothing and types.keys() & {Any, NoneType}:
            return None
        if Any in types or types.keys() >= {int, str}:
            return self._untyped()
        for kind in types.keys() & {Mapping, dict}:
            entries = self.entries() if self.content != {} else {}
            return {key: node.value(types[kind]) for key, node in entries.items()}
        for kind in types.keys() & {Sequence, list}:
            if isinstance(self.content, list):
                return [node.value(types[kind]) for node in self.content]
            return self.value(types[kind])
        if bool in types:
            if not isinstance(self.content, str) or self.content.lower() not in _TRUTHS:
                raise self.expected("true or false")
            return _TRUTHS[self.content.lower()]
        if float in types:
            return self.number()
        return self.whole() if int in types else self.text()

    def _untyped(self) -> Any:
        content = self.content
        if isinstance(content, dict):
            return {key: node.value(Any) for key, node in content.items()}
        if isinstance(content, list):
            return [node.value(Any) for node in content]
        if self.is_quoted:
            return content
        if not _DECIMAL.fullmatch(content.removeprefix("-")):
            return _TRUTHS.get(content.lower(), content)
        return int(content) if _WHOLE.fullmatch(content) else float(content)
