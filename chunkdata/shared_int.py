"""A number that a process shares with the workers of its stock DataLoaders, and nobody else."""

import mmap
import os
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

_all: weakref.WeakSet["SharedInt"] = weakref.WeakSet()


class SharedInt:
    """Persistent workers see it change. Ranks that inherit it, by fork or spawn, get their own."""

    def __init__(self, value: int = 0, cell: torch.Tensor | None = None, owner: int = 0) -> None:
        self._owner, self._cell, self._is_mapped = owner or os.getpid(), cell, False
        # Forked and spawned workers look at different memory.
        self._views = [np.array([value]) if cell is None else cell.numpy()]
        _all.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedInt, (self.get(),)

    def share_by_fork(self) -> None:
        """Anonymous memory takes no file descriptor."""
        value = self.get()
        if not self._is_mapped and self._owner == os.getpid():
            self._views.append(np.frombuffer(mmap.mmap(-1, 8), np.int64))
            self._is_mapped = True
            self.set(value)

    def share_by_spawn(self) -> tuple[Any, ...]:
        value = self.get()
        if self._cell is None:
            self._cell = torch.tensor([value])
            self._cell.untyped_storage().share_memory_()
            self._views.append(self._cell.numpy())
        return SharedInt, (value, self._cell, self._owner)

    def _claim(self) -> None:
        if self._owner != os.getpid() and get_worker_info() is None:
            self._views, self._owner = [self._views[-1].copy()], os.getpid()
            self._cell, self._is_mapped = None, False

    def get(self) -> int:
        self._claim()
        return int(self._views[-1][0])

    def set(self, value: int) -> None:
        self._claim()
        for view in self._views:
            view[0] = value


def _share_all() -> None:
    for number in list(_all):
        number.share_by_fork()


ForkingPickler.register(SharedInt, SharedInt.share_by_spawn)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_all)
