"""Token ids that lie in a file as an array, `.npy` or bare: flat, in rows, or by offsets."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.readers.format import Format, count_ranges, damaged, part_range
from chunkdata.readers.formats.boundaries import Boundaries
from chunkdata.readers.ids import IdRuns, count_span_parts, id_piece, span_pieces, with_edges
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Piece
from chunkdata.storage.files import File


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    by_column: bool  # in Fortran order
    dtype: np.dtype[Any]
    start: int  # of the values

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def file_size(self) -> int:
        return self.start + self.size * self.dtype.itemsize


def npy_header(file: File, head: bytes) -> NpyHeader | None:
    """None if the file does not begin with one, whatever its name."""
    if not head.startswith(b"\x93NUMPY"):
        return None
    data = io.BytesIO(head)
    try:
        short = np.lib.format.read_magic(data) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
        return NpyHeader(*read(data), data.tell())
    except (ValueError, SyntaxError, TokenError) as error:
        raise damaged(file.path, f"its .npy header cannot be read ({error})") from error


def read_array(file: File, dtype: str, base: int, start: int, stop: int) -> NDArray[Any]:
    width = np.dtype(dtype).itemsize
    return np.frombuffer(file.read(base + start * width, base + stop * width), dtype)


def longest_whole(limits: Limits) -> int:
    """The bytes of the longest document that is one record. Packing takes four times as many."""
    return max(limits.record_bytes, Limits.record_bytes) // 4


def _long_document(
    file: File, dtype: str, base: int, start: int, stop: int, needs: Needs, *, last: bool
) -> Iterator[Piece]:
    """The document between these tokens, in spans. They count from the byte `base`."""

    def read(low: int, high: int) -> NDArray[Any]:
        return read_array(file, dtype, base, start + low, start + high)

    width = np.dtype(dtype).itemsize
    for piece in span_pieces(read, stop - start, width, file.path, 0, 1, needs):
        starts, lengths = piece.positions, (piece.sizes - RECORD_OVERHEAD) // width
        own = replace(piece, positions=start + starts, last=last and piece.last)
        edges = starts == 0, starts + lengths == stop - start
        yield from with_edges(own, *edges) if len(starts) else [own]


def document_pieces(
    file: File,
    dtype: str,
    base: int,
    offsets: Ints,
    first: int | None,
    needs: Needs,
    limits: Limits | None,
) -> Iterator[Piece]:
    """The documents between these tokens, numbered from `first`, or else named by their start.

    Without `limits`, none is too long for one record.
    """
    width, count = np.dtype(dtype).itemsize, len(offsets) - 1
    size = int(offsets[-1] - offsets[0]) * width
    steps = max(1, round(size / needs.piece_bytes))
    targets = offsets[0] * width + size * np.arange(1, steps) // steps
    longest = longest_whole(limits) if limits else size
    long = set(np.flatnonzero(np.diff(offsets) * width > longest).tolist())
    cuts = {0, *np.searchsorted(offsets * width, targets).tolist(), count}
    for low, high in pairwise(sorted(cuts.union(long, (each + 1 for each in long)))):
        bounds, last = offsets[low : high + 1], high == count
        start, stop = int(bounds[0]), int(bounds[-1])
        if low in long:
            yield from _long_document(file, dtype, base, start, stop, needs, last=last)
            continue
        runs = IdRuns(read_array(file, dtype, base, start, stop), bounds - start, are_spans=False)
        places = ("token", bounds[:-1])
        if first is not None:
            places = ("document", first + np.arange(low, high))
        yield id_piece(runs, file.path, *places, extent=runs.ids.nbytes, last=last)


@dataclass(frozen=True)
class FlatTokensFormat(Format):
    """One long array, in which only EOS tokens or a side file tell documents apart."""

    name = "tokens"

    dtype: str
    header_bytes: int = 0
    boundaries: Boundaries | None = None

    def __repr__(self) -> str:
        """As states hold it for LitData's chunks."""
        return f"TokenStreamFormat(dtype={self.dtype!r}, header_bytes={self.header_bytes})"

    def measure(self, file: File) -> tuple[int, int]:
        itemsize = np.dtype(self.dtype).itemsize
        return (file.size - self.header_bytes) // itemsize, itemsize

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return count_span_parts(*self.measure(file), chunk_bytes)

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        def read(start: int, stop: int) -> NDArray[Any]:
            return read_array(file, self.dtype, self.header_bytes, start, stop)

        tokens, itemsize = self.measure(file)
        pieces = span_pieces(read, tokens, itemsize, file.path, part, parts, needs)
        if self.boundaries is None or needs.eos_token_id is None:
            return pieces
        return self.boundaries.followed(pieces, read, tokens, needs.eos_token_id)


@dataclass(frozen=True)
class TokenRowsFormat(Format):
    """A two-dimensional array, with a document in each row."""

    name = "tokens"

    dtype: str
    header_bytes: int
    rows: int
    width: int
    limits: Limits = field(repr=False)

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return min(self.rows, count_ranges(file.size, chunk_bytes))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        first, end = part_range(self.rows, part, parts)
        row_bytes = self.width * np.dtype(self.dtype).itemsize
        if row_bytes > longest_whole(self.limits):
            for row in range(first, end):
                place = self.header_bytes, row * self.width, (row + 1) * self.width
                yield from _long_document(file, self.dtype, *place, needs, last=row == end - 1)
            return
        step = max(1, needs.piece_bytes // row_bytes)
        for start in range(first, end, step):
            stop = min(start + step, end)
            span = start * self.width, stop * self.width
            ids = read_array(file, self.dtype, self.header_bytes, *span)
            yield id_piece(
                IdRuns(ids, np.arange(stop - start + 1) * self.width, are_spans=False),
                file.path,
                "row",
                np.arange(start, stop),
                extent=ids.nbytes,
                last=stop == end,
            )
