"""The memory of a sample that is no record of ours: a custom reader's, or a transform's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_WEIGHED_ITEMS = 8


def weight_of(value: Any, depth: int = 6) -> int:
    """About the bytes that a sample holds. Equal in every Python, since blocks end by it."""
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if value is None or isinstance(value, int | float) or not depth:
        return 4
    if isinstance(value, Mapping):
        return sum([weight_of(each, depth - 1) for each in value.values()])
    if isinstance(value, list | tuple):
        some = value[:: len(value) // _WEIGHED_ITEMS + 1]
        return sum([weight_of(each, depth - 1) for each in some]) * len(value) // max(1, len(some))
    if isinstance(size := getattr(value, "nbytes", None), int | np.integer):
        return int(size)
    if hasattr(value, "getbands"):  # a PIL image, whose pixels no attribute shows
        return int(value.width * value.height * len(value.getbands()))
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return 16 + weight_of(getattr(value, "__dict__", slots), depth - 1)
