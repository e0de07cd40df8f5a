"""What was given in place of a reader: rows, or paths and the files that they stand for."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from chunkdata.readers.folders.clutter import MEGATRON_CACHE
from chunkdata.readers.formats.registry import format_by_name
from chunkdata.storage.files import File, Paths, StorageError
from chunkdata.storage.urls import resolve

Find = Callable[[list[str]], list[File]]

_FOR_SAMPLES = "For samples, pass SequenceReader(a list of them), or IterableReader(an iterable)."


def rows_in(data: Any) -> list[Any] | None:
    """A list, tuple or pandas `Series` of dicts, as a list."""
    is_held = isinstance(data, list | tuple) or hasattr(data, "iloc")
    if not is_held or not isinstance(next(iter(data), None), Mapping):
        return None
    return data if isinstance(data, list) else list(data)


def paths_in(paths: Paths) -> list[str]:
    given: Iterable[Any] = [paths] if isinstance(paths, str | os.PathLike) else paths
    found = []
    for path in given:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"This {type(paths).__name__} holds a {type(path).__name__}, which is no path. "
                + _FOR_SAMPLES
            )
        found.append(os.fspath(path))
    if not isinstance(paths, str | os.PathLike):
        _refuse_texts(type(paths).__name__, found)
    return found


def _refuse_texts(kind: str, paths: list[str]) -> None:
    for path in paths:
        if ("\n" in path or "\0" in path) and not os.path.lexists(path):
            raise StorageError(f"This {kind} holds {path[:60]!r}, which is no path. {_FOR_SAMPLES}")


def find_files(paths: list[str], find: Find) -> list[File]:
    """As in Megatron, a prefix stands for its `.bin` and `.idx`."""
    try:
        return _with_prefixes(paths, find)
    except StorageError as error:
        if all(map(_looks_like_path, paths)) or (len(paths) == 1 and " " not in paths[0]):
            raise
        raise StorageError(f"{error} Strings are taken for paths. {_FOR_SAMPLES}") from error


def _looks_like_path(text: str) -> bool:
    return text.startswith(os.sep) or (
        " " not in text and ("/" in text or format_by_name(text) is not None)
    )


def _with_prefixes(paths: list[str], find: Find) -> list[File]:
    try:
        files = find(paths)
        # Training makes a folder with the very name of the prefix, for its cache.
        if not any(MEGATRON_CACHE.fullmatch(file.name) for file in files):
            return files
    except StorageError as error:
        if error.__cause__ or all(map(format_by_name, paths)):  # A failure is no absence.
            raise
    return find([_index_if_prefix(path, find) for path in paths])


def _index_if_prefix(path: str, find: Find) -> str:
    absent = None
    try:
        if not all(MEGATRON_CACHE.fullmatch(file.name) for file in find([path])):
            return path
    except StorageError as error:
        absent = error
    try:
        find([f"{path}.idx"])
    except StorageError:
        if absent:
            raise absent from None
        return path
    return f"{path}.idx"


def as_folders(paths: list[str], mounts: Mapping[Any, str] | None) -> tuple[str, ...]:
    """Each path as a folder. Only the files that a folder has brought along begin with one."""
    return tuple(resolve(path, mounts).replace(os.sep, "/").rstrip("/") + "/" for path in paths)
