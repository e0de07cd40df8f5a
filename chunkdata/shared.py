"""A number that a process shares with the workers of its stock DataLoaders, and nobody else."""

import os
import weakref
from typing import Any

import torch
from torch.utils.data import get_worker_info

_all: weakref.WeakSet["SharedInt"] = weakref.WeakSet()


class SharedInt:
    """Persistent workers see it change. Ranks that inherit it, by fork or spawn, get their own."""

    def __init__(self, value: int = 0) -> None:
        self.__setstate__({"cell": torch.tensor([value]), "owner": os.getpid()})

    def __getstate__(self) -> dict[str, Any]:
        self._claim()
        return {"cell": self._cell, "owner": self._owner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._cell, self._owner = state["cell"].share_memory_(), state["owner"]
        self._view = self._cell.numpy()
        _all.add(self)

    def _claim(self) -> None:
        if self._owner != os.getpid() and get_worker_info() is None:
            self.__setstate__({"cell": self._cell.clone(), "owner": os.getpid()})

    def get(self) -> int:
        self._claim()
        return int(self._view[0])

    def set(self, value: int) -> None:
        self._claim()
        self._view[0] = value


def _claim_all() -> None:
    for number in list(_all):
        number.get()


if hasattr(os, "register_at_fork"):
    # A rank must have its own cell before it forks workers, or they would watch its parent's.
    os.register_at_fork(before=_claim_all)
