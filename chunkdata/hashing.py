"""Hashes of values that are equal in every process and release."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import torch

from chunkdata.arrays import ListArray


def digest(value: Any, *, outline: bool = False) -> str:
    """Hash plain data, arrays and tensors by content; raise TypeError for other objects.

    An `outline` leaves out what augmentation changes (floats, the contents of arrays) and takes
    other objects by their type.
    """
    hasher = hashlib.blake2b(digest_size=8)
    for part in _parts(value, outline):
        hasher.update(b"%d:" % len(part))
        hasher.update(part)
    return hasher.hexdigest()


def best_digest(value: Any) -> str:
    """By content where all of it can be hashed, and else by outline."""
    try:
        return digest(value)
    except TypeError:
        return digest(value, outline=True)


def _parts(value: Any, outline: bool) -> Iterator[bytes]:
    if isinstance(value, np.generic | ListArray):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.path.basename(value)
    if isinstance(value, str):
        yield b"s" + value.encode("utf-8", "surrogatepass")
    elif isinstance(value, bytes | bytearray):
        yield b"b" + bytes(value)
    elif value is None or isinstance(value, int) or (isinstance(value, float) and not outline):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield b"{%d" % len(value)
        for key in sorted(value, key=str):
            yield from _parts(key, outline)
            yield from _parts(value[key], outline)
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _parts(item, outline)
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, f.name) for f in dataclasses.fields(value)], outline)
    elif outline:
        yield type(value).__name__.encode()
    elif isinstance(value, date | time | timedelta | Decimal | UUID):
        yield str(value).encode()
    elif isinstance(value, torch.Tensor):
        yield value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield from _parts(value.tolist(), outline) if value.dtype.hasobject else [value.tobytes()]
    else:
        raise TypeError(f"a {type(value).__name__} has no stable hash")
