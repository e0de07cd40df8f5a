"""Remembering what a file has shown."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from chunkdata.storage.files import File

T = TypeVar("T")


class Memo(Generic[T]):
    """A value for each of the latest files, computed once however many threads ask together.

    With `lru_cache`, each chunk that opens at the same time would fetch the same footer again.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._guard = threading.Lock()
        self._entries: dict[Hashable, tuple[threading.Lock, list[T]]] = {}

    def get(self, file: File, compute: Callable[[], T], given: Hashable = None) -> T:
        """`given` is whatever else the value depends on."""
        if self._process != os.getpid():
            self._reset()  # A fork may have copied a lock that was held.
        key = file.identity or file.path, file.size, file.version, given
        with self._guard:
            lock, cell = self._entries[key] = self._entries.pop(key, (threading.Lock(), []))
            if len(self._entries) > self._most:
                del self._entries[next(iter(self._entries))]
        with lock:
            if not cell:
                cell.append(compute())
            return cell[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._most,)
