"""Checks of arguments, and of the optional dependencies that they call for."""

import importlib
import numbers
import re
from collections.abc import Collection
from types import ModuleType


def check_int(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_bytes(name: str, value: int | str) -> int:
    """A size given as a number of bytes, or as text such as "64MB" or "1.5 GiB"."""
    if not isinstance(value, str):
        return check_int(name, value)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", value.lower())
    if not match:
        raise ValueError(f'{name} must be a number of bytes or a size like "64MB", not {value!r}.')
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return check_int(name, int(float(number) * (1024 if binary else 1000) ** power))


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}, which could not be imported ({error}). "
            f'Install chunkdata with its [{extra}] extra: pip install ".[{extra}]" in its folder.'
        ) from error
