"""Integers that pandas has made floats, as one null does to a whole column or nested key."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

KeyPath = tuple[Any, ...]  # of keys; lists add nothing to it
_EXACT = 2**53


def is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < _EXACT


def _leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list | np.ndarray):
        for item in value:
            yield from _leaves(item, path)
    else:
        yield path, value


def has_whole_float(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_whole_float, value.values() if isinstance(value, dict) else value))
    return is_whole(value)


def integer_paths(column: Iterable[Any]) -> set[KeyPath]:
    """Where a column's floats are all whole, and have gaps between them."""
    gaps, whole, other = set[KeyPath](), set[KeyPath](), set[KeyPath]()
    for value in column:
        for path, leaf in _leaves(value):
            if is_whole(leaf):
                whole.add(path)
            elif leaf is None or (isinstance(leaf, float) and leaf != leaf):
                gaps.add(path)
            elif isinstance(leaf, float | int):  # Beside real integers, a float is meant.
                other.add(path)
    # An object that is missing leaves a gap in each of its keys.
    return {path for path in whole - other if gaps & {path[:n] for n in range(len(path) + 1)}}


def declared_floats(row: dict[str, Any]) -> set[Any]:
    """The parameters that the row's tools give the type "number"."""
    tools = row.get("tools") or row.get("functions")
    if isinstance(tools, str):
        with suppress(ValueError):
            tools = json.loads(tools)
    typed = ((path, leaf) for path, leaf in _leaves(tools) if path[-1:] == ("type",) and path[1:])
    return {path[-2] for path, leaf in typed if leaf == "number"}


def with_integers(value: Any, paths: set[KeyPath], floats: set[Any], path: KeyPath = ()) -> Any:
    if isinstance(value, dict):
        return {key: with_integers(v, paths, floats, (*path, key)) for key, v in value.items()}
    if isinstance(value, list):
        return [with_integers(item, paths, floats, path) for item in value]
    is_integer = path in paths and is_whole(value) and floats.isdisjoint(path[-1:])
    return int(value) if is_integer else value
