"""Hashes that are equal in every process and release: of values, and for all randomness."""

import dataclasses
import hashlib
import inspect
import os
import random
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arrays import Ints, ListArray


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


# Randomness from hashes.
#
# Saved positions refer to shuffled orders, so those must never change. NumPy and torch do not
# promise that of their generators; a hash does.


def derive(*parts: int | str) -> int:
    """A 63-bit key. Unlike a sum of seeds, different parts never share a stream."""
    text = "\0".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") >> 1


def scramble(values: NDArray[Any], key: int | NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64 of each value: a bijection, so distinct values never tie."""
    x = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(key, np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: NDArray[np.uint64] = x ^ (x >> np.uint64(31))
    return mixed


def permutation(size: int, key: int) -> Ints:
    return np.argsort(scramble(np.arange(size), key))


class Rngs:
    """Seeded generators for a transform: `rngs.random`, `rngs.numpy` and `rngs.torch`.

    `rngs["numpy"]` works too, as in LitData. They give the same numbers again after a resume.
    """

    def __init__(self, *parts: int | str) -> None:
        self._parts = parts

    def __getitem__(self, name: str) -> Any:
        if name not in ("random", "numpy", "torch"):
            raise KeyError(name)
        return getattr(self, name)

    @cached_property
    def random(self) -> random.Random:
        return random.Random(derive(*self._parts, "random"))

    @cached_property
    def numpy(self) -> np.random.Generator:
        return np.random.default_rng(derive(*self._parts, "numpy"))

    @cached_property
    def torch(self) -> torch.Generator:
        return torch.Generator().manual_seed(derive(*self._parts, "torch"))


def takes_rngs(function: Callable[..., Any]) -> bool:
    try:
        return "rngs" in inspect.signature(function).parameters
    except ValueError:  # built-ins may have no signature
        return False
