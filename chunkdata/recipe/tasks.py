"""A recipe's tasks."""

import os
from typing import Any

from chunkdata.errors import suggest
from chunkdata.recipe.nodes import Node
from chunkdata.recipe.options import beside, blaming, entries_of, hints_of, values_of
from chunkdata.tasks.preference import Preference
from chunkdata.tasks.pretrain import Pretrain
from chunkdata.tasks.prompts import Prompts
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.sft import SFT
from chunkdata.tasks.unpaired import Unpaired
from chunkdata.tokenizing.tokenizer import Tokenizer

TASKS: dict[str, Any] = {
    "pretrain": Pretrain,
    "sft": SFT,
    "preference": Preference,
    "prompts": Prompts,
    "unpaired": Unpaired,
}


class Tasks:
    """Sources with the same options share a task, and all share a tokenizer."""

    def __init__(self, node: Node, folder: str) -> None:
        self._node, self._folder = node, folder
        self._tokenizers: dict[str, Tokenizer] = {}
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
        known = [name for each in ([kind] if kind else TASKS.values()) for name in hints_of(each)]
        if "name" not in nodes or nodes["name"] is not node:
            entries_of(node, {"name", *known}, () if kind else ["name"])
        return kind, {key: each for key, each in nodes.items() if key != "name"}

    def of_source(self, node: Node | None) -> tuple[Any, dict[str, Node]]:
        """A source may name another task, which keeps the tokenizer and `seq_len`."""
        kind, own = self._read(node, self._kind) if node else (self._kind, {})
        shared = self._nodes if kind is self._kind else ("tokenizer", "seq_len")
        return kind, {key: each for key, each in self._nodes.items() if key in shared} | own

    def values(self, kind: Any, nodes: dict[str, Node]) -> dict[str, Any]:
        hints = hints_of(kind) | {"tokenizer": "str | None", "renderer": "str | None"}
        values = {"tokenizer": None} | values_of(nodes, hints)
        # These may also be names, on the Hub or of a template.
        for key in ("tokenizer", "chat_template"):
            if name := values.get(key):
                path = beside(self._folder, name)
                if os.path.exists(path) or name.startswith(".") or name.endswith(".jinja"):
                    values[key] = path
        return values

    def make(self, kind: Any, nodes: dict[str, Node]) -> Task:
        values = self.values(kind, nodes)
        if (key := repr((kind, sorted(values.items())))) not in self._made:
            with blaming(self._node, nodes):
                if (name := values["tokenizer"]) and name not in self._tokenizers:
                    self._tokenizers[name] = Tokenizer.of(name)
                self._made[key] = kind(**values | {"tokenizer": self._tokenizers.get(name)})
        return self._made[key]
