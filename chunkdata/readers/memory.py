"""Data that is in memory already, as a sequence or an array, or that can be walked only once."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arguments import check_bytes, check_int
from chunkdata.errors import ChunkDataError
from chunkdata.hashing import best_digest, digest
from chunkdata.readers.base import ChunkDataReader, PieceReader
from chunkdata.readers.ids import count_span_parts, span_pieces
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Piece


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class SequenceReader(ChunkDataReader):
    """A list, or anything else with a length and an index, in chunks of `chunk_size` samples."""

    def __init__(self, samples: Indexable, *, chunk_size: int | None = None) -> None:
        if not (isinstance(samples, Mapping) and 0 in samples):
            _refuse_columns(samples)
        self.samples = samples
        if chunk_size is None:
            chunk_size = min(max(len(samples) // 256, 1), 128)
        self.chunk_size = check_int("chunk_size", chunk_size)

    def __len__(self) -> int:
        return -(-len(self.samples) // self.chunk_size)

    def __call__(self, index: int) -> list[Any]:
        start = range(0, len(self.samples), self.chunk_size)[index]
        stop = min(start + self.chunk_size, len(self.samples))
        return [self.samples[number] for number in range(start, stop)]

    def fingerprint(self) -> str:
        count = len(self.samples)
        # Indexing anything else may be costly or random, as with a torch Dataset.
        stored = isinstance(self.samples, list | tuple | np.ndarray | torch.Tensor)
        chosen = [self.samples[n] for n in range(0, count, max(1, count // 64))] if stored else []
        found = best_digest(list(map(_hashed, chosen)))
        return f"{count} samples, chunks of {self.chunk_size}, hash {found}"


def _hashed(sample: Any) -> Any:
    """Saved states hold the hash of a `Sample` as it was before fields were added to it."""
    if not dataclasses.is_dataclass(sample):
        return sample
    values = ((each, getattr(sample, each.name)) for each in dataclasses.fields(sample))
    return [value for each, value in values if value is not None or "added" not in each.metadata]


class TokenArrayReader(PieceReader):
    """One long tensor or array of token ids, read like a bare token file."""

    def __init__(
        self, tokens: torch.Tensor | NDArray[Any], *, chunk_bytes: int | str = 1_000_000
    ) -> None:
        super().__init__()
        self.tokens = tokens.cpu().numpy() if isinstance(tokens, torch.Tensor) else tokens
        if self.tokens.ndim != 1 or self.tokens.dtype.kind not in "iu":
            raise ValueError(
                f"tokens must be one dimension of integers, not {self.tokens.dtype} of shape "
                f"{self.tokens.shape}. For one document a row, use SequenceReader."
            )
        self._shape = len(self.tokens), self.tokens.itemsize
        self._parts = count_span_parts(*self._shape, check_bytes("chunk_bytes", chunk_bytes))

    def __len__(self) -> int:
        return self._parts

    @property
    def size(self) -> int:
        return int(self.tokens.nbytes)

    def fingerprint(self) -> str:
        sampled = np.asarray(self.tokens[:: max(1, len(self.tokens) // 4096)])
        return f"{len(self.tokens)} tokens, {len(self)} chunks, hash {digest(sampled)}"

    def pieces(self, index: int, needs: Needs) -> Iterator[Piece]:
        def read(start: int, stop: int) -> NDArray[Any]:
            return np.asarray(self.tokens[start:stop])

        return span_pieces(read, *self._shape, "tokens in memory", index, self._parts, needs)


class IterableReader(ChunkDataReader):
    """Any iterable as one chunk. A generator or other one-shot iterator lasts for one epoch."""

    def __init__(self, samples: Iterable[Any]) -> None:
        _refuse_columns(samples)
        self.samples = samples
        self._used = False

    def __len__(self) -> int:
        return 1

    def __call__(self, index: int) -> Iterator[Any]:
        if self._used and isinstance(self.samples, Iterator):
            raise ChunkDataError(
                "This IterableReader wraps a one-shot iterator that has been read, so it cannot be "
                "reset. Subclass ChunkDataReader and make a new iterator in __call__."
            )
        self._used = True
        return iter(self.samples)


def _refuse_columns(samples: object) -> None:
    """Walking any of these gives names, columns or letters, which would pass for samples."""
    kind = type(samples).__name__
    if isinstance(samples, str) and ("://" in samples or os.path.exists(samples)):
        raise ValueError(f"A str gives its letters. Give the path {samples!r} to load as it is.")
    if isinstance(samples, Mapping) and samples:
        raise ValueError(
            f"A {kind} gives its keys, such as {list(islice(samples, 5))}, and not samples. Choose "
            "one split, or for columns make a list with a dict for each row."
        )
    if hasattr(samples, "columns") and hasattr(samples, "shape"):
        raise ValueError(
            f"A {kind} gives its columns, and not its rows. load and open_reader take a pandas "
            "DataFrame or a pyarrow Table as it is."
        )
