"""Reading the chunks of any reader, ours or the user's, piece by piece."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from chunkdata.errors import ChunkDataError
from chunkdata.readers.base import as_piece_reader
from chunkdata.readers.pieces import Needs, Piece
from chunkdata.readers.subset import CustomSubset

Reader = Callable[[int], Iterable[Any]]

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


@dataclass
class OpenChunks:
    """Holds the chunks that are being read, in whichever process reads them."""

    reader: Reader
    needs: Needs

    def __post_init__(self) -> None:
        self._open: dict[int, Iterator[Piece]] = {}

    def next_piece(self, ticket: int, index: int, piece_size: int) -> Piece:
        """The next piece of chunk `index`. A `ticket` stands for one reading of it."""
        pieces = self._open.pop(ticket, None) or self.pieces(index, piece_size)
        piece = next(pieces, None) or Piece.empty()
        if not piece.last:
            self._open[ticket] = pieces
        return piece

    def pieces(self, index: int, piece_size: int) -> Iterator[Piece]:
        if isinstance(self.reader, CustomSubset):
            whole = OpenChunks(self.reader.whole, self.needs)
            return map(self.reader.sieve.apply, whole.pieces(index, piece_size))
        if (ours := as_piece_reader(self.reader)) is not None:
            return iter(ours.pieces(index, replace(self.needs, piece_bytes=piece_size)))
        return self._custom_pieces(index, piece_size)

    def _custom_pieces(self, index: int, piece_size: int) -> Iterator[Piece]:
        name = getattr(self.reader, "__name__", type(self.reader).__name__)
        source = f"{name}, chunk {index}"
        safe = getattr(self.reader, "thread_safe", False)
        samples: Iterator[Any] | None = None
        position, last = 0, False
        while not last:
            try:
                with nullcontext() if safe else lock_for(self.reader):
                    if samples is None:
                        result = _check_result(self.reader(index))
                        # A list is in memory already, so it gains nothing by coming in pieces.
                        limit = None if isinstance(result, list | tuple) else piece_size
                        samples = iter(result)
                    records = list(islice(samples, limit))
            except Exception as error:
                raise ChunkDataError(
                    f"{source}: reading failed with {type(error).__name__}: {error}"
                ) from error
            last = limit is None or len(records) < limit
            positions = np.arange(position, position + len(records))
            position += len(records)
            sizes = np.ones(len(records), np.int64)
            yield Piece(records, sizes, source, "sample", positions, extent=last, last=last)


def _check_result(result: Any) -> Iterable[Any]:
    if result is None or isinstance(result, str | bytes | Mapping):
        raise TypeError(
            f"the reader returned {type(result).__name__}. Return a list or iterator of samples."
        )
    if hasattr(result, "columns") and hasattr(result, "shape"):
        raise TypeError(
            f"the reader returned a {type(result).__name__}, which iterates over its columns. "
            'Return its rows, as from to_dict("records"), to_dicts() or to_pylist().'
        )
    samples: Iterable[Any] = result
    return samples
