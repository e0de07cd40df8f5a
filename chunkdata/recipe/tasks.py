"""A recipe's tasks."""

import os
from functools import cache
from typing import Any

from chunkdata.arguments import suggest
from chunkdata.images.processor import load_processor
from chunkdata.recipe.nodes import Node
from chunkdata.recipe.options import beside, blaming, entries_of, hints_of, values_of
from chunkdata.tasks.protocol import TASKS, Task
from chunkdata.tokenizing.tokenizer import Tokenizer


def keys_of(kind: Any) -> dict[str, Any]:
    """A task's options, with their types in a recipe."""
    return hints_of(kind) | dict.fromkeys(("tokenizer", "processor", "renderer"), str | None)


class RecipeTasks:
    """Sources with the same options share a task, and all share a tokenizer or a processor."""

    def __init__(self, node: Node, folder: str) -> None:
        self._node, self._folder = node, folder
        self._tokenizer, self._processor = cache(Tokenizer.of), cache(load_processor)
        self._made: dict[str, Task] = {}
        self._kind, self._nodes = self._read(node, None)
        node.entries(needed=["seq_len"])
        self.values(self._kind, self._nodes)  # to check them

    def _read(self, node: Node, default: Any) -> tuple[Any, dict[str, Node]]:
        nodes = {"name": node} if isinstance(node.content, str) else node.entries()
        kind = default
        if "name" in nodes:
            name = nodes["name"].text()
            if not (kind := TASKS.get(name.lower())):
                raise nodes["name"].error(f"There is no task {name!r}. {suggest(name, TASKS)}")
        known = [name for each in ([kind] if kind else TASKS.values()) for name in keys_of(each)]
        if "name" not in nodes or nodes["name"] is not node:
            entries_of(node, {"name", *known}, () if kind else ["name"])
        return kind, {key: each for key, each in nodes.items() if key != "name"}

    def of_source(self, node: Node | None) -> tuple[Any, dict[str, Node]]:
        """A source may name another task, which keeps the tokenizer or processor and `seq_len`."""
        kind, own = self._read(node, self._kind) if node else (self._kind, {})
        shared = self._nodes if kind is self._kind else ("tokenizer", "processor", "seq_len")
        return kind, {key: each for key, each in self._nodes.items() if key in shared} | own

    def values(self, kind: Any, nodes: dict[str, Node]) -> dict[str, Any]:
        values = {"tokenizer": None} | values_of(nodes, keys_of(kind))
        if values["tokenizer"] and values.get("processor"):
            raise nodes["tokenizer"].error("The processor has its own tokenizer. Leave this out.")
        if root := values.get("image_root"):
            values["image_root"] = beside(self._folder, root)
        # These may also be names, on the Hub or of a template.
        for key in ("tokenizer", "processor", "chat_template"):
            if name := values.get(key):
                path = beside(self._folder, name)
                if os.path.exists(path) or name.startswith(".") or name.endswith(".jinja"):
                    values[key] = path
        return values

    def make(self, kind: Any, nodes: dict[str, Node]) -> Task:
        values = self.values(kind, nodes)
        if (key := repr((kind, sorted(values.items())))) not in self._made:
            with blaming(self._node, nodes):
                if name := values.pop("processor", None):
                    values["tokenizer"] = self._processor(name)
                elif name := values["tokenizer"]:
                    values["tokenizer"] = self._tokenizer(name)
                self._made[key] = kind(**values)
        return self._made[key]
