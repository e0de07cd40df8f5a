"""Values that a process computes once, and all of its threads share."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar, cast

from chunkdata.storage.files import File

T = TypeVar("T")
_Cell = tuple[threading.Lock, list[T]]  # The list is empty until the value is computed.


class Memo(Generic[T]):
    """A value for each of the keys used last. Another process, forked or not, starts empty.

    With `lru_cache`, all threads that ask together would compute the value: each chunk of a file
    would fetch its footer, and each request would make a client.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        # A forked child leaves its parent's alone: a lock may be held, and even freeing a client
        # may wait for a lost thread.
        self._by_process: dict[int, tuple[threading.Lock, OrderedDict[Hashable, _Cell[T]]]] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        guard, cells = self._by_process.setdefault(os.getpid(), (threading.Lock(), OrderedDict()))
        with guard:
            lock, values = cells.setdefault(key, (threading.Lock(), []))
            cells.move_to_end(key)
            if len(cells) > self._most:
                cells.popitem(last=False)
        with lock:
            if not values:
                values.append(compute())
            return values[0]

    def of(self, file: File, compute: Callable[[], T], given: Hashable = None) -> T:
        """The value for this version of a file. `given` is whatever else it depends on."""
        return self.get((file.identity or file.path, file.size, file.version, given), compute)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._most,)


_shared: Memo[Any] = Memo(256)


def per_process(key: Hashable, make: Callable[[], T]) -> T:
    """For what does not pickle, such as a client, and belongs to an object that does."""
    return cast(T, _shared.get(key, make))
