"""From a recipe's keys to the options of Python's constructors, and from errors back to lines."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from chunkdata.errors import ChunkDataError
from chunkdata.recipe.nodes import Node

_NEVER = {
    **dict.fromkeys(
        ["trust_remote_code", "transform", "collate_fn"],
        "A recipe is data, never code. For {}, build the CombinedDataset in Python.",
    ),
    **dict.fromkeys(
        ["batch_size", "accumulation_steps", "num_workers"],
        "A recipe says nothing about the hardware. Pass {} to load_recipe. A phase may have a "
        "global_batch.",
    ),
}


def hints_of(receiver: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(receiver, eval_str=True).parameters.values()
    return {each.name: each.annotation for each in parameters}


def entries_of(node: Node, known: Any, needed: Any) -> dict[str, Node]:
    for key, each in node.entries().items():
        if key in _NEVER:
            raise each.error(_NEVER[key].format(key))
    return node.entries(known, needed)


def values_of(nodes: Mapping[str, Node], hints: Mapping[str, Any]) -> dict[str, Any]:
    return {key: node.value(hints[key]) for key, node in nodes.items() if key in hints}


def beside(folder: str, path: str) -> str:
    is_url = re.match(r"[A-Za-z][A-Za-z0-9+]+:/", path)
    return path if is_url else os.path.join(folder, os.path.expanduser(path))


@contextmanager
def blaming(whole: Node, parts: Mapping[str, Node]) -> Iterator[None]:
    """Gives an error the line of the first key that it names, or else that of the whole.

    Constructors know nothing of recipes, so only their words can tell. Nothing but the line
    depends on them.
    """
    try:
        yield
    except (ValueError, TypeError, ChunkDataError) as error:
        words = re.findall(r"Phase \d+'s \w+|'[^']*'|[\w/]+", str(error))
        node = next((parts[word] for word in words if word in parts), whole)
        raise node.error(str(error)) from error
