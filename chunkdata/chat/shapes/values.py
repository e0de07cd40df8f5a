"""Values as tables, NumPy and pandas hand them over, brought back to what JSON would give."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from chunkdata.errors import BadSample

_PLAIN = (str, list, dict, int, bool, type(None))
_WRAPPED = (np.generic, np.ndarray, torch.Tensor)
_LEAST_WEIGHT = 1e-37
_FLAGS = {
    **dict.fromkeys((False, "false", "0", "0.0"), False),
    **dict.fromkeys((True, "true", "1", "1.0"), True),
}


def unexpected(what: str, wanted: str, found: Any) -> BadSample:
    return BadSample(
        f"{what} must be {wanted}, not {repr(found)[:80]}. "
        "Choose another field with columns=, or mend the row with a transform."
    )


def scalar(value: Any) -> Any:
    """Python's own type for a single value, and None for NaN, which marks a missing one."""
    if type(value) not in _PLAIN and isinstance(value, _WRAPPED) and not value.ndim:
        value = value.item()
    return None if type(value) is float and value != value else value


def parsed(value: Any, what: str) -> Any:
    """Tables often hold nested values as JSON text, and pandas holds lists as arrays."""
    if isinstance(value, np.ndarray):
        return _without_arrays(value)
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        if value.lstrip("[ ").startswith("{'"):
            raise printed_by_python(what) from None
        raise unexpected(what, f"valid JSON ({error})", value) from None


def maybe_parsed(value: Any) -> Any:
    """As `parsed`, where text that is no JSON object or list is just text."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parsed(value, "")
    except BadSample:
        return value


def printed_by_python(what: str) -> BadSample:
    return BadSample(
        f"{what} is a Python repr, as pandas' to_csv writes lists, and not valid JSON. Save the "
        "table as JSONL or Parquet, or apply ast.literal_eval in a transform.",
        "python_repr",
    )


def read_text(value: Any, what: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float) and value == value:
        return str(value)
    raise unexpected(what, "text", value)


def read_flag(value: Any) -> bool | None:
    """True or false in any spelling that a table gives them. None for any other value."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return _FLAGS.get(value) if isinstance(value, int | float) else None


def read_weight(value: Any) -> float | None:
    """A number above 0 that float32 holds, in any spelling. None for any other value."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, str | int | float | Decimal | np.number):
            return float(value) if _LEAST_WEIGHT <= float(value) <= 1 / _LEAST_WEIGHT else None
    return None


def present(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the keys that Arrow or pandas added for the sake of other rows."""
    return {
        key: value
        for key, raw in mapping.items()
        if (value := raw if type(raw) in _PLAIN else _without_arrays(raw, deep=False)) is not None
    }


def take(given: dict[str, Any], *keys: str) -> Any:
    """The first of these that says anything. The others are taken to be its copies."""
    first = None
    for key in keys:
        if key in given:
            value = given.pop(key)
            first = first or value or None
    return first


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | np.ndarray):
        return [without_nulls(item) for item in value]
    return value


def texts_in(value: Any) -> Iterator[str]:
    """All the strings in a value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple | np.ndarray):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def _without_arrays(value: Any, *, deep: bool = True) -> Any:
    if isinstance(value, np.ndarray) and value.ndim:
        return [_without_arrays(item) for item in value.tolist()]
    if deep and isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    if deep and isinstance(value, list):
        return [_without_arrays(item) for item in value]
    return scalar(value)
