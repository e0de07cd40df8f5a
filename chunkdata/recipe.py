"""Recipes: one YAML file with all that decides what the model sees, and nothing about the hardware.

The whole file is checked before any tokenizer is loaded or any data is listed.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from chunkdata.dataset import ChunkDataset
from chunkdata.errors import ChunkDataError, check_count, suggest
from chunkdata.load import open_dataset
from chunkdata.loader.loader import ChunkLoader
from chunkdata.mixing import CombinedDataset
from chunkdata.readers.files import Options
from chunkdata.readers.filters import Filters
from chunkdata.recipe_yaml import DECIMAL, Node, read_yaml
from chunkdata.storage.listing import list_files
from chunkdata.tasks.preference import Preference
from chunkdata.tasks.pretrain import Pretrain
from chunkdata.tasks.prompts import Prompts
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.sft import SFT
from chunkdata.tokenizing.tokenizer import Tokenizer

TASKS: dict[str, Any] = {
    "pretrain": Pretrain,
    "sft": SFT,
    "preference": Preference,
    "prompts": Prompts,
}
_MOST_STREAMS = 1 << 16
_KEYS = "task", "seed", "streams", "drop_last", "batching_method", "sources", "phases"
_NEVER = {
    **dict.fromkeys(
        ["trust_remote_code", "transform", "collate_fn"],
        "A recipe is data, never code. For {}, build the CombinedDataset in Python.",
    ),
    **dict.fromkeys(
        ["batch_size", "accumulation_steps", "num_workers"],
        "A recipe says nothing about the hardware. Pass {} to load_recipe.",
    ),
}


def _hints(receiver: Callable[..., Any]) -> dict[str, str]:
    parameters = inspect.signature(receiver).parameters.values()
    return {each.name: str(each.annotation) for each in parameters}


_ACCESS = {name: hint for name, hint in _hints(list_files).items() if name != "paths"}
_OF_SOURCE = _ACCESS | _hints(Options)
_OF_SOURCE |= dict.fromkeys(["chunk_bytes", "cache_bytes"], "int | str")
_OF_SOURCE |= {"on_error": "str", "shuffle": "bool", "shuffle_cache": "bool", "seed": "int"}
_OF_SOURCE["filters"] = "Any"


def load_recipe(path: str | os.PathLike[str], *, batch_size: int, **options: Any) -> ChunkLoader:
    """The loader of a recipe.

    Takes the options of `ChunkLoader`, and those for remote files, such as `storage_options`.
    """
    access = {name: options.pop(name) for name in _ACCESS.keys() & options.keys()}
    known = _hints(ChunkLoader).keys() - {"dataset"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(
            f"load_recipe has no option {unknown[0]!r}; what decides the rows goes in the recipe. "
            + suggest(unknown[0], known | _ACCESS.keys())
        )
    path = os.path.expanduser(path)
    root = read_yaml(path)
    top = _entries(root, _KEYS, ("task", "sources"))
    own: dict[str, Any] = {}
    if "streams" in top:
        own["streams"] = top["streams"].whole(1)
        if own["streams"] > _MOST_STREAMS:
            raise top["streams"].expected(f"at most {_MOST_STREAMS}")
    own |= _values(top, {"drop_last": "bool"})
    dataset = _mixture(root, top, os.path.dirname(os.path.abspath(path)), access)
    return ChunkLoader(dataset, batch_size, **own | options)


def _mixture(
    root: Node, top: dict[str, Node], folder: str, access: dict[str, Any]
) -> CombinedDataset:
    seed, tasks = _values(top, {"seed": "int"}), _Tasks(top["task"], folder)
    nodes = top["sources"].entries()
    sources = {name: _Source(node, tasks, folder) for name, node in nodes.items()}
    limits = {name: each.nodes["max_passes"] for name, each in sources.items() if each.is_limited}
    options = seed | _values(top, {"batching_method": "str"})
    if "phases" in top:
        options["phases"] = _phases(top["phases"], nodes)
        options["max_passes"] = {name: node.whole(1) for name, node in limits.items()}
    elif limits:
        raise next(iter(limits.values())).error(
            "max_passes needs phases. Without them, every source is delivered once."
        )
    datasets = {name: source.open(seed, access) for name, source in sources.items()}
    named = {repr(name): node for name, node in nodes.items()}
    with _blaming(top.pop("sources"), named | top):
        return CombinedDataset(datasets, **options)


class _Tasks:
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
        known = [name for each in ([kind] if kind else TASKS.values()) for name in _hints(each)]
        if "name" not in nodes or nodes["name"] is not node:
            _entries(node, {"name", *known}, () if kind else ["name"])
        return kind, {key: each for key, each in nodes.items() if key != "name"}

    def of_source(self, node: Node | None) -> tuple[Any, dict[str, Node]]:
        """A source may name another task, which keeps the tokenizer and `seq_len`."""
        kind, own = self._read(node, self._kind) if node else (self._kind, {})
        shared = self._nodes if kind is self._kind else ("tokenizer", "seq_len")
        return kind, {key: each for key, each in self._nodes.items() if key in shared} | own

    def values(self, kind: Any, nodes: dict[str, Node]) -> dict[str, Any]:
        hints = _hints(kind) | {"tokenizer": "str | None", "renderer": "str | None"}
        values = {"tokenizer": None} | _values(nodes, hints)
        # These may also be names, on the Hub or of a template.
        for key in ("tokenizer", "chat_template"):
            if name := values.get(key):
                path = _beside(self._folder, name)
                if os.path.exists(path) or name.startswith(".") or name.endswith(".jinja"):
                    values[key] = path
        return values

    def make(self, kind: Any, nodes: dict[str, Node]) -> Task:
        values = self.values(kind, nodes)
        if (key := repr((kind, sorted(values.items())))) not in self._made:
            with _blaming(self._node, nodes):
                if (name := values["tokenizer"]) and name not in self._tokenizers:
                    self._tokenizers[name] = Tokenizer.of(name)
                self._made[key] = kind(**values | {"tokenizer": self._tokenizers.get(name)})
        return self._made[key]


class _Source:
    def __init__(self, node: Node, tasks: _Tasks, folder: str) -> None:
        self._tasks = tasks
        if not isinstance(node.content, dict):
            node = replace(node, content={"paths": node})
        self._kind, inherited = tasks.of_source(node.entries().get("task"))
        of_task = _hints(self._kind)
        known = {"paths", "max_passes", "task", *_OF_SOURCE, *of_task}
        self.nodes = _entries(node, known, ["paths"])
        self._of_task = inherited | {k: each for k, each in self.nodes.items() if k in of_task}
        tasks.values(self._kind, self._of_task)  # to check them
        self.is_limited = "max_passes" in self.nodes and not self.nodes["max_passes"].is_nothing
        self._paths = [_beside(folder, each.text()) for each in self.nodes["paths"].items()]
        self._options = _values(self.nodes, _OF_SOURCE | {"disk_cache": "str | None"})
        if "filters" in self.nodes:
            with _blaming(self.nodes["filters"], {}):
                Filters.of(self._options["filters"])  # to check them
        if self._options.get("disk_cache"):
            self._options["disk_cache"] = _beside(folder, self._options["disk_cache"])
        if isinstance(mounts := self._options.get("mounts"), dict):
            self._options["mounts"] = {_beside(folder, key): url for key, url in mounts.items()}

    def open(self, seed: dict[str, Any], access: dict[str, Any]) -> ChunkDataset:
        task = self._tasks.make(self._kind, self._of_task)
        with _blaming(self.nodes["paths"], self.nodes):
            return open_dataset(self._paths, task, **seed | self._options | access)


def _phases(node: Node, sources: dict[str, Node]) -> list[dict[str, Any]]:
    phases: list[dict[str, Any]] = []
    for each in node.items():
        entries = each.entries(("tokens", "weights"), ("tokens", "weights"))
        tokens = entries["tokens"]
        if re.fullmatch(r"[0-9]+\.[0-9]{3}", text := tokens.text()):
            raise tokens.expected("written with no point between its thousands")
        with _blaming(tokens, {}):
            count = check_count("tokens", text)
        phases.append({"tokens": count, "weights": _weights(entries["weights"], sources)})
    used = {name for phase in phases for name, weight in phase["weights"].items() if weight}
    for name, source in sources.items():
        if name not in used:
            raise source.error(
                f"No phase uses the source {name!r}. Give it a weight, or remove it."
            )
    return phases


def _weights(node: Node, sources: dict[str, Node]) -> dict[str, float]:
    weights, in_percent = {}, set()
    for name, each in node.entries(sources, noun="source").items():
        text = each.text()
        if not DECIMAL.fullmatch(number := text.removesuffix("%").strip()):
            raise each.expected("a weight such as 0.8, 4 or 80%")
        weights[name] = float(number) / (100 if text.endswith("%") else 1)
        if weights[name]:
            in_percent.add(text.endswith("%"))
    if not in_percent:
        raise node.error("These weights are all 0. Raise one.")
    # Three times 33% is meant as thirds.
    if True in in_percent and (False in in_percent or abs(sum(weights.values()) - 1) > 0.011):
        raise node.error(
            "Weights in percent must all have the sign, and add up to 100%. Plain numbers need not "
            "add up to anything."
        )
    return weights


def _entries(node: Node, known: Any, needed: Any) -> dict[str, Node]:
    for key, each in node.entries().items():
        if key in _NEVER:
            raise each.error(_NEVER[key].format(key))
    return node.entries(known, needed)


def _values(nodes: Mapping[str, Node], hints: Mapping[str, str]) -> dict[str, Any]:
    return {key: node.value(hints[key]) for key, node in nodes.items() if key in hints}


def _beside(folder: str, path: str) -> str:
    is_url = re.match(r"[A-Za-z][A-Za-z0-9+]+:/", path)
    return path if is_url else os.path.join(folder, os.path.expanduser(path))


@contextmanager
def _blaming(whole: Node, parts: Mapping[str, Node]) -> Iterator[None]:
    """Gives an error the line of the first key that it names."""
    try:
        yield
    except (ValueError, TypeError, ChunkDataError) as error:
        words = re.findall(r"'[^']*'|[\w/]+", str(error))
        node = next((parts[word] for word in words if word in parts), whole)
        raise node.error(str(error)) from error
