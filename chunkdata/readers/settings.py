"""The settings of a user's format or task, which are compared between ranks and on a resume."""

import inspect
from collections.abc import Collection
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from chunkdata.hashing import digest

_METHODS = (FunctionType, staticmethod, classmethod, property, cached_property, type)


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
