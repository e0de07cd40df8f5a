"""A user's reader under the protocol of ours."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import numpy as np

from chunkdata.errors import ChunkDataError
from chunkdata.readers.base import PieceReader, Reader
from chunkdata.readers.locks import lock_for
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Piece


class CustomReader(PieceReader):
    """A user's reader under the protocol of ours."""

    is_custom = True

    def __init__(self, reader: Reader, chunks: int) -> None:
        super().__init__()
        self.reader, self._chunks = reader, chunks
        self.thread_safe = getattr(reader, "thread_safe", False)
        self.is_one_shot = isinstance(getattr(reader, "samples", None), Iterator)

    def __len__(self) -> int:
        return self._chunks

    @property
    def size(self) -> int:
        return self._chunks

    def fingerprint(self) -> str:
        return str(getattr(self.reader, "fingerprint", str)())

    def name_of(self, index: int) -> str:
        """A chunk's, in origins and errors."""
        return f"{getattr(self.reader, '__name__', type(self.reader).__name__)}, chunk {index}"

    def pieces(self, index: int, needs: Needs) -> Iterator[Piece]:
        source = self.name_of(index)
        samples: Iterator[Any] | None = None
        position, last = 0, False
        while not last:
            try:
                with nullcontext() if self.thread_safe else lock_for(self.reader):
                    if samples is None:
                        result = _check_result(self.reader(index))
                        # A list is in memory already, so it gains nothing by coming in pieces.
                        limit = None if isinstance(result, list | tuple) else needs.piece_samples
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
