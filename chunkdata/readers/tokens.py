"""Files of token ids: bare, llm.c, `.npy`, and Megatron `.bin` with `.idx`."""

import io
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.files import Format, count_ranges, damaged, part_range
from chunkdata.readers.ids import IdRuns, count_span_parts, id_piece, span_pieces
from chunkdata.readers.pieces import Needs, Piece
from chunkdata.storage.files import File

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
NPY_MAGIC = b"\x93NUMPY"
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}


def _read_array(file: File, dtype: str, base: int, start: int, stop: int) -> NDArray[Any]:
    width = np.dtype(dtype).itemsize
    return np.frombuffer(file.read(base + start * width, base + stop * width), dtype)


@dataclass(frozen=True)
class TokenStreamFormat(Format):
    name = "tokens"

    dtype: str
    header_bytes: int = 0

    def _measure(self, file: File) -> tuple[int, int]:
        itemsize = np.dtype(self.dtype).itemsize
        return (file.size - self.header_bytes) // itemsize, itemsize

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return count_span_parts(*self._measure(file), chunk_bytes)

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        def read(start: int, stop: int) -> NDArray[Any]:
            return _read_array(file, self.dtype, self.header_bytes, start, stop)

        return span_pieces(read, *self._measure(file), file.path, part, parts, needs)


@dataclass(frozen=True)
class TokenRowsFormat(Format):
    """A two-dimensional array, with a document in each row."""

    name = "tokens"

    dtype: str
    header_bytes: int
    rows: int
    width: int

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return min(self.rows, count_ranges(file.size, chunk_bytes))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        first, end = part_range(self.rows, part, parts)
        row_bytes = self.width * np.dtype(self.dtype).itemsize
        step = max(1, needs.piece_bytes // row_bytes)
        for start in range(first, end, step):
            stop = min(start + step, end)
            span = start * self.width, stop * self.width
            ids = _read_array(file, self.dtype, self.header_bytes, *span)
            yield id_piece(
                IdRuns(ids, np.arange(stop - start + 1) * self.width, are_spans=False),
                file.path,
                "row",
                np.arange(start, stop),
                extent=ids.nbytes,
                last=stop == end,
            )


@dataclass(frozen=True)
class MegatronFormat(Format):
    """A chunk is a range of documents; only that range of the index is read."""

    name = "tokens"

    index: File = field(repr=False)
    dtype: str
    sequences: int
    documents: int
    grouped: bool = field(default=True, repr=False)  # if not, each sequence is a document

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return max(1, min(self.documents, count_ranges(file.size, chunk_bytes)))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        first, end = part_range(self.documents, part, parts)
        if first == end:
            return
        offsets = self._document_offsets(file, first, end)
        count = max(1, round(int(offsets[-1] - offsets[0]) / needs.piece_bytes))
        targets = offsets[0] + (offsets[-1] - offsets[0]) * np.arange(1, count) // count
        cuts = sorted({0, *np.searchsorted(offsets, targets).tolist(), end - first})
        for low, high in pairwise(cuts):
            bounds = offsets[low : high + 1]
            ids = np.frombuffer(file.read(int(bounds[0]), int(bounds[-1])), self.dtype)
            yield id_piece(
                IdRuns(ids, (bounds - bounds[0]) // ids.itemsize, are_spans=False),
                file.path,
                "document",
                first + np.arange(low, high),
                extent=ids.nbytes,
                last=high == end - first,
            )

    def _document_offsets(self, file: File, first: int, end: int) -> NDArray[np.int64]:
        pointers_at = MEGATRON_HEADER.size + 4 * self.sequences
        numbers_at, numbers = pointers_at + 8 * self.sequences, np.arange(first, end + 1)
        if self.grouped:
            numbers = _read_array(self.index, "<i8", numbers_at, first, end + 1)
        low, high = int(numbers[0]), int(numbers[-1])
        if low < 0 or high > self.sequences or (np.diff(numbers) < 0).any():
            raise damaged(self.index.path, f"documents {first} to {end} are out of order")
        pointers = _read_array(self.index, "<i8", pointers_at, low, min(high + 1, self.sequences))
        offsets: NDArray[np.int64] = np.append(pointers, file.size)[numbers - low]
        misaligned = (offsets % np.dtype(self.dtype).itemsize).any()
        if misaligned or (np.diff(offsets, prepend=0, append=file.size) < 0).any():
            raise damaged(self.index.path, f"documents {first} to {end} have impossible offsets")
        return offsets


def _megatron_format(file: File, index: File) -> MegatronFormat:
    head = index.read(0, MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, entries = MEGATRON_HEADER.unpack(head)
    if magic != MEGATRON_MAGIC or version != 1 or code not in MEGATRON_DTYPES:
        raise damaged(index.path, "it does not start like a Megatron index of integer tokens")
    if index.size < MEGATRON_HEADER.size + 12 * sequences + 8 * entries:
        raise damaged(index.path, f"it is too short for its {sequences} sequences")
    dtype, expected = MEGATRON_DTYPES[code], 0
    if sequences:
        last = sequences - 1, sequences
        length = _read_array(index, "<i4", MEGATRON_HEADER.size, *last)[0]
        pointer = _read_array(index, "<i8", MEGATRON_HEADER.size + 4 * sequences, *last)[0]
        expected = int(pointer) + int(length) * np.dtype(dtype).itemsize
    if file.size != expected:
        raise damaged(file.path, f"it has {file.size} bytes, and its index describes {expected}")
    numbers_at = MEGATRON_HEADER.size + 12 * sequences
    low, high = (
        int(_read_array(index, "<i8", numbers_at, entry, entry + 1)[0]) if entries else 0
        for entry in (0, entries - 1)
    )
    if low <= 0 and high >= sequences:
        return MegatronFormat(index, dtype, sequences, max(0, entries - 1))
    warn(
        f"{index.path}: its documents cover only sequences {low} to {high} of {sequences}, so each "
        "sequence is read as a document. To group them, write it with end_document() after each."
    )
    return MegatronFormat(index, dtype, sequences, sequences, grouped=False)


def _npy_format(file: File, head: bytes) -> Format:
    stream = io.BytesIO(head)
    try:
        short = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except (ValueError, SyntaxError, TokenError) as error:
        raise damaged(file.path, f"its .npy header cannot be read ({error})") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        raise ChunkDataError(
            f"{file.path} holds {dtype} of shape {shape}{' in Fortran order' * by_column}. Token "
            "files hold integers in C order: one long stream, or a document in each row."
        )
    count = math.prod(shape)
    if file.size != stream.tell() + count * dtype.itemsize:
        raise damaged(file.path, f"{file.size} bytes do not fit its header's {count} tokens")
    if len(shape) == 1 or not count:
        return TokenStreamFormat(dtype.str, stream.tell())
    return TokenRowsFormat(dtype.str, stream.tell(), *shape)


def token_format(file: File, head: bytes, dtype: DTypeLike | None) -> Format:
    """`head` is the start of the file."""
    if head.startswith(NPY_MAGIC):
        return _npy_format(file, head)
    if index := file.sibling(_partner(file.name, ".idx")):
        return _megatron_format(file, index)
    magic, version, tokens = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if stored := _LLMC_DTYPES.get((magic, version)):
        if file.size != _LLMC_HEADER_BYTES + tokens * np.dtype(stored).itemsize:
            raise damaged(file.path, f"{file.size} bytes do not fit its header's {tokens} tokens")
        return TokenStreamFormat(stored, _LLMC_HEADER_BYTES)
    if dtype is None:
        raise ChunkDataError(
            f"{file.path} has no header and no .idx beside it, so the width of its tokens is "
            'unknown. Pass dtype="uint16" (as nanoGPT writes) or dtype="uint32".'
        )
    given = np.dtype(dtype)
    if file.size % given.itemsize:
        raise ChunkDataError(
            f"{file.path} has {file.size} bytes, which is no whole number of {given} tokens. "
            "Check dtype, and that the file is complete."
        )
    return TokenStreamFormat(given.str)


def _partner(path: str, suffix: str) -> str:
    stem, _, own = path.rpartition(".")
    return (stem or own) + (suffix.upper() if own.isupper() else suffix)


def without_indexes(files: list[File]) -> list[File]:
    """Each `.idx` stands for its `.bin`."""
    listed = {file.path for file in files}
    found = []
    for file in files:
        if not file.name.lower().endswith(".idx"):
            found.append(file)
        elif _partner(file.path, ".bin") not in listed:
            if data := file.sibling(_partner(file.name, ".bin")):
                found.append(data)
            elif file.named or file.read(0, len(MEGATRON_MAGIC)) == MEGATRON_MAGIC:
                raise ChunkDataError(f"{file.path} has no .bin beside it. Put the pair together.")
    return found
