"""Keeping a user's reader, task or transform to one thread at a time."""

import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any

_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_locks_guard = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A forked worker must not inherit a lock that one of our threads holds.
    os.register_at_fork(before=_locks_guard.acquire, after_in_parent=_locks_guard.release)
    os.register_at_fork(after_in_child=_locks.clear)
    os.register_at_fork(after_in_child=_locks_guard.release)


def lock_for(user_code: object) -> AbstractContextManager[Any]:
    """One lock for each object, however many datasets and loaders share it."""
    with _locks_guard:
        lock: AbstractContextManager[Any] = _locks.setdefault(id(user_code), threading.RLock())
        return lock
