"""The package's errors and warnings, and the checks of arguments and settings that raise them."""

import difflib
import importlib
import inspect
import numbers
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from types import ModuleType
from typing import Any


class ChunkDataError(RuntimeError):
    """Base of the package's errors about data and state."""


class ChunkDataWarning(UserWarning):
    """Something that training survives, but that its owner should know."""


class CorruptFile(ChunkDataError):
    """A file's own bytes are at fault, so reading it again would fail at the same place."""


class BadSample(ChunkDataError):
    """One sample is unusable. Raised with cause and remedy; the catcher adds file and position."""

    def __init__(self, message: str, reason: str = "bad_record") -> None:
        super().__init__(message)
        self.reason = reason


class Doubtful(BadSample):
    """A sample that would probably train what its owner did not mean.

    It is left out and counted, whatever `on_error` is, and a source of mostly such samples is
    refused (`stream/judging.py`). So the message names the option that keeps them.
    """


def describe_failure(error: BaseException) -> str:
    return str(error) if isinstance(error, ChunkDataError) else f"{type(error).__name__}: {error}"


def warn(message: str) -> None:
    """The warning names the user's line, where the call stack has one."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("chunkdata."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ChunkDataWarning, stacklevel=level)


# Checks of arguments, and of the optional dependencies that they call for.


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


def check_count(name: str, value: object) -> int:
    """A number of tokens, given as 2000000, 2e6 or "2M"; also with K, B and T."""
    text = re.sub(r"[_\s]", "", str(value)).lower()
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e\+?\d{1,2})?)([kmbt]?)", text)
    count = Decimal(match[1]) * 1000 ** " kmbt".index(match[2] or " ") if match else 0
    if not 1 <= count < 2**62 or count != int(count):
        raise ValueError(f"{name} must be a whole number like 2000000, 2e6 or 2M, not {value!r}.")
    return int(count)


def check_keys(owner: str, keys: Iterable[object], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise ValueError(f"{owner} has no {key!r}. {suggest(str(key), known)}")


def suggest(name: str, known: Collection[str]) -> str:
    if close := difflib.get_close_matches(name.lower(), known, 1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {', '.join(map(repr, sorted(known)))}."


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}, which could not be imported ({error}). "
            f'Install chunkdata with its [{extra}] extra: pip install ".[{extra}]" in its folder, '
            f'or pip install "chunkdata[{extra}] @ URL" with the URL of its wheel or repository.'
        ) from error


def differences(first: Mapping[str, Any], second: Mapping[str, Any], names: tuple[str, str]) -> str:
    """Each setting that differs, with both values; empty if none does."""
    return "; ".join(
        f"{key} is {first.get(key)!r} {names[0]} but {second.get(key)!r} {names[1]}"
        for key in dict.fromkeys([*first, *second])
        if first.get(key) != second.get(key)
    )
