"""The package's errors and warnings."""

import importlib
import inspect
import sys
import warnings
from collections.abc import Mapping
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
    # `skip_file_prefixes` does this, but only from Python 3.12 on.
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("chunkdata."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ChunkDataWarning, stacklevel=level)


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


def release_of(package: str) -> tuple[int, ...]:
    """The major and minor version of a package that has been imported."""
    return tuple(map(int, sys.modules[package].__version__.split(".")[:2]))


def differences(first: Mapping[str, Any], second: Mapping[str, Any], names: tuple[str, str]) -> str:
    """Each setting that differs, with both values; empty if none does."""

    def shown(settings: Mapping[str, Any], key: str) -> str:
        return repr(settings[key]) if key in settings else "unset"

    return "; ".join(
        f"{key} is {shown(first, key)} {names[0]} but {shown(second, key)} {names[1]}"
        for key in dict.fromkeys([*first, *second])
        if first.get(key) != second.get(key)
    )
