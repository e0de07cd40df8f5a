"""The package's errors and warnings."""

import inspect
import warnings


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


def describe_failure(error: BaseException) -> str:
    return str(error) if isinstance(error, ChunkDataError) else f"{type(error).__name__}: {error}"


def warn(message: str) -> None:
    """The warning names the user's line, where the call stack has one."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("chunkdata."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ChunkDataWarning, stacklevel=level)
