"""A user's reader, format or task: the settings that are compared, and one thread at a time."""

import inspect
import os
import threading
import weakref
from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from chunkdata.hashing import digest

_METHODS = (FunctionType, staticmethod, classmethod, property, cached_property, type)
_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_locks_guard = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A forked worker must not inherit a lock that one of our threads holds.
    os.register_at_fork(before=_locks_guard.acquire, after_in_parent=_locks_guard.release)
    os.register_at_fork(after_in_child=_locks.clear)
    os.register_at_fork(after_in_child=_locks_guard.release)


def settings_of(user: object, base: type, without: Collection[str] = ()) -> dict[str, Any]:
    """The public attributes of a user's format or task, as values that a state can hold.

    Those at the default of `base` are left out, so that a later release may add some.
    """
    settings = {}
    for name in dir(user):
        is_method = isinstance(inspect.getattr_static(type(user), name, None), _METHODS)
        if name.startswith("_") or name in without or is_method:
            continue
        try:
            setting = _setting(getattr(user, name))
        except TypeError as error:
            raise TypeError(
                f"{type(user).__name__}.{name} cannot be compared between ranks or on a resume, as "
                f"public attributes are: {error}. Call it _{name}, and keep what identifies it, "
                "such as a name or version, in a public attribute."
            ) from error
        if not hasattr(base, name) or setting != _setting(getattr(base, name)):
            settings[name] = setting
    return settings


def _setting(value: Any) -> Any:
    """Never an object's `repr`, which may hold its address."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or (type(value) in (bool, int, float, str) and value == value):  # no NaN
        return value
    if isinstance(value, set | frozenset):
        value = sorted(map(digest, value))
    return f"hash {digest(value)}"


def lock_for(user_code: object) -> AbstractContextManager[Any]:
    """One lock for each object, however many datasets and loaders share it."""
    with _locks_guard:
        lock: AbstractContextManager[Any] = _locks.setdefault(id(user_code), threading.RLock())
        return lock
