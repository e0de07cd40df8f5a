"""The reader that users subclass, the protocol of ours, and the adapter between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arguments import check_choice
from chunkdata.errors import BadSample, ChunkDataError, warn
from chunkdata.readers.listings import Difference, ListedFile
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import reject
from chunkdata.readers.pieces import Piece
from chunkdata.readers.user_code import lock_for
from chunkdata.tally import Tally

Reader = Callable[[int], Iterable[Any]]


class ChunkDataReader(ABC):
    """Reads one chunk of a data set: a file, a section of a file, or anything else.

    Only `__call__` is required. A subclass may add `__len__` (the number of chunks), and
    `fingerprint()` (a string that changes when the data does, checked on a resume). It is called
    from one thread at a time unless it sets `thread_safe = True`. The iterators of several chunks
    are open at once and take turns, so each needs its own file handle or cursor.
    """

    thread_safe: bool = False

    @abstractmethod
    def __call__(self, index: int) -> Iterable[Any]:
        """The samples of chunk `index`, the same each time: a list, or an iterator if many."""


class PieceReader(ChunkDataReader):
    """A built-in reader: it knows its records' bytes and origins, and leaves parsing for later."""

    # Whether it adapts the user's code, whose samples can be counted but not weighed. So its unit,
    # of pieces and caches, is samples and not bytes, and its `size` counts chunks.
    is_custom = False
    is_one_shot = False

    def __init__(self, on_error: str = "raise") -> None:
        check_choice("on_error", on_error, ("raise", "skip"))
        self.on_error = on_error

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def size(self) -> int:
        """Stored bytes: the sum of the `extent` of all pieces."""

    @property
    def concurrency(self) -> int:
        """How many reads are worth having under way at once."""
        return 1

    def in_unit(self, *, bytes: int, samples: int) -> int:
        """The amount that applies to this reader."""
        return samples if self.is_custom else bytes

    def in_pieces_of(self, size: int, needs: Needs) -> Needs:
        """For a size in this reader's unit."""
        if self.is_custom:
            return replace(needs, piece_samples=size)
        return replace(needs, piece_bytes=size)

    def chunk_extents(self) -> NDArray[np.float64]:
        """About how much of `size` each chunk covers."""
        return np.full(len(self), self.size / max(1, len(self)))

    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the data and its division into chunks, but not its folder."""

    @abstractmethod
    def pieces(self, index: int, needs: Needs) -> Iterator[Piece]:
        """Chunk `index` in pieces of about `needs.piece_bytes`. Called from any thread.

        Pieces decide the order of a run, so their bounds and sizes must follow from the data alone.
        Saved positions count records, which must be the same whatever the `needs` for size.
        """

    def listing(self) -> str:
        """Its files, as a state names them. Empty if it reads none."""
        return ""

    def as_listed(self, entries: Sequence[ListedFile]) -> "PieceReader":
        """With the chunks of a listing that `compare` has seen. It lacks those of removed files."""
        raise NotImplementedError

    def compare(self, earlier: Sequence[str]) -> Difference:
        raise NotImplementedError

    def lacks(self, index: int) -> bool:
        return False

    def as_released(self) -> "PieceReader":
        """With the released default of each option that the user left unset. Itself if the same."""
        return self

    def path_of(self, index: int) -> str:
        """Of a chunk's file. Empty if it has none."""
        return ""

    def format_of(self, index: int) -> str:
        """The name of a chunk's format. Empty if it is of no file."""
        return ""

    def refuse_one_shot(self) -> None:
        if self.is_one_shot:
            raise ChunkDataError(
                "Counting would use up this one-shot iterator. Set the steps yourself."
            )

    def __call__(self, index: int) -> Iterable[Any]:
        if not 0 <= index < len(self):
            raise IndexError(f"There is no chunk {index}: this reader has {len(self)}.")
        pieces = self.pieces(index, Needs())
        first = next(pieces, Piece.empty())
        samples = self._samples(index, first, pieces)
        return list(samples) if first.last else samples

    def _samples(self, index: int, first: Piece, rest: Iterator[Piece]) -> Iterator[Any]:
        tally = Tally()
        piece: Piece | None = first
        while piece is not None:
            tally.add(piece.tally)
            for number, record in enumerate(piece.records):
                try:
                    yield piece.decoder.decode(record, tally) if piece.decoder else record
                except BadSample as error:
                    reject(error, piece.origin(number), self.on_error, tally)
            piece = next(rest, None)
        if tally.examples or tally.changed:
            warn(f"Chunk {index}: {tally.describe()}")


def as_piece_reader(reader: object) -> PieceReader | None:
    """None for a custom reader, which a subclass of ours with its own `__call__` is too."""
    if isinstance(reader, PieceReader) and type(reader).__call__ is PieceReader.__call__:
        return reader
    return None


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
