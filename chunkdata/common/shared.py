"""A number that a process shares with the workers of its stock DataLoaders, and nobody else."""

import os
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

_all: weakref.WeakSet["SharedInt"] = weakref.WeakSet()


class SharedInt:
    """Persistent workers see it change. Ranks that inherit it, by fork or spawn, get their own."""

    def __init__(self, value: int = 0) -> None:
        self._cell: torch.Tensor | None = None
        self._view = np.array([value])
        self._owner = os.getpid()
        _all.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"cell": self.share(), "owner": self._owner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._cell, self._owner = state["cell"].share_memory_(), state["owner"]
        self._view = state["cell"].numpy()
        _all.add(self)

    def share(self) -> torch.Tensor | None:
        """Only once workers may start, since each cell takes a file descriptor."""
        value = self.get()
        if self._cell is None:
            self.__setstate__({"cell": torch.tensor([value]), "owner": os.getpid()})
        return self._cell

    def _claim(self) -> None:
        if self._owner != os.getpid() and get_worker_info() is None:
            self._view, self._cell, self._owner = self._view.copy(), None, os.getpid()

    def get(self) -> int:
        self._claim()
        return int(self._view[0])

    def set(self, value: int) -> None:
        self._claim()
        self._view[0] = value


def _share_all() -> None:
    for number in list(_all):
        number.share()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_all)
