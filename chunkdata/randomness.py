"""Randomness from hashes.

Saved positions refer to shuffled orders, so those must never change. NumPy and torch do not
promise that of their generators; a hash does.
"""

import hashlib
import inspect
import random
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arrays import Ints


def derive(*parts: int | str) -> int:
    """A 63-bit key. Unlike a sum of seeds, different parts never give the same one."""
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
