"""Files of token ids: bare, llm.c, lit-gpt, datatrove, `.npy`, and Megatron `.bin` with `.idx`."""

import io
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.files import Format, Limits, count_ranges, damaged, part_range
from chunkdata.readers.formats.boundaries import Boundaries, boundaries_of
from chunkdata.readers.ids import IdRuns, count_span_parts, id_piece, span_pieces, with_edges
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import RECORD_OVERHEAD, Piece
from chunkdata.storage.files import File

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
NPY_MAGIC = b"\x93NUMPY"
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_OTHERS = {
    20240522: "an evaluation file of llm.c, with multiple-choice questions",
    20240326: "a model of llm.c",
    20240328: "a tokenizer of llm.c",
}
_LITGPT_MAGIC = b"LITPKDS"
_LITGPT_HEADER = struct.Struct("<7sQBQ")
# The tokenizer, the bytes of a token (in newer releases), and the number of tokens.
_DATATROVE_METADATA = re.compile(rb"[^\n]*?(?:\|([248]))?\r?\n(\d{1,18})(?:\s|$)")
_LARGEST_VOCABULARY = 1 << 19
_FEWEST_JUDGED_IDS = 8
_MEGATRON_NAME = re.compile(r"(.+)_([^_]+)_document\.bin")


def _read_array(file: File, dtype: str, base: int, start: int, stop: int) -> NDArray[Any]:
    width = np.dtype(dtype).itemsize
    return np.frombuffer(file.read(base + start * width, base + stop * width), dtype)


def _longest_whole(limits: Limits) -> int:
    """The bytes of the longest document that is one record. Packing takes four times as many."""
    return max(limits.record_bytes, Limits.record_bytes) // 4


def _long_document(
    file: File, dtype: str, base: int, start: int, stop: int, needs: Needs, *, last: bool
) -> Iterator[Piece]:
    """The document between these tokens as a stream. They count from the byte `base`."""

    def read(low: int, high: int) -> NDArray[Any]:
        return _read_array(file, dtype, base, start + low, start + high)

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
    longest = _longest_whole(limits) if limits else size
    long = set(np.flatnonzero(np.diff(offsets) * width > longest).tolist())
    cuts = {0, *np.searchsorted(offsets * width, targets).tolist(), count}
    for low, high in pairwise(sorted(cuts.union(long, (each + 1 for each in long)))):
        bounds, last = offsets[low : high + 1], high == count
        start, stop = int(bounds[0]), int(bounds[-1])
        if low in long:
            yield from _long_document(file, dtype, base, start, stop, needs, last=last)
            continue
        runs = IdRuns(_read_array(file, dtype, base, start, stop), bounds - start, are_spans=False)
        places = ("token", bounds[:-1])
        if first is not None:
            places = ("document", first + np.arange(low, high))
        yield id_piece(runs, file.path, *places, extent=runs.ids.nbytes, last=last)


@dataclass(frozen=True)
class TokenStreamFormat(Format):
    name = "tokens"

    dtype: str
    header_bytes: int = 0
    boundaries: Boundaries | None = field(default=None, repr=False)

    def measure(self, file: File) -> tuple[int, int]:
        itemsize = np.dtype(self.dtype).itemsize
        return (file.size - self.header_bytes) // itemsize, itemsize

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return count_span_parts(*self.measure(file), chunk_bytes)

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        def read(start: int, stop: int) -> NDArray[Any]:
            return _read_array(file, self.dtype, self.header_bytes, start, stop)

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
        if row_bytes > _longest_whole(self.limits):
            for row in range(first, end):
                place = self.header_bytes, row * self.width, (row + 1) * self.width
                yield from _long_document(file, self.dtype, *place, needs, last=row == end - 1)
            return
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
    limits: Limits = field(repr=False)
    grouped: bool = field(default=True, repr=False)  # if not, each sequence is a document
    labels: tuple[File, str] | None = field(default=None, repr=False)  # and their dtype

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return max(1, min(self.documents, count_ranges(file.size, chunk_bytes)))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        first, end = part_range(self.documents, part, parts)
        if first == end:
            return
        width = np.dtype(self.dtype).itemsize
        offsets = self._document_offsets(file, first, end) // width
        if not self.labels:
            yield from document_pieces(file, self.dtype, 0, offsets, first, needs, self.limits)
            return
        lengths = np.diff(offsets)
        where = f"{file.path}, document {first + lengths.argmax()}"
        if lengths.max() * width > _longest_whole(self.limits):
            self.limits.check_record(lengths.max() * width, where)
        for piece in document_pieces(file, self.dtype, 0, offsets, first, needs, None):
            places = offsets[piece.positions[0] - first : piece.positions[-1] - first + 2]
            labels = _read_array(*self.labels, 0, int(places[0]), int(places[-1]))
            ids = (np.frombuffer(bytearray(each), self.dtype) for each in piece.records)
            pairs = zip(ids, np.split(labels.copy(), places[1:-1] - places[0]), strict=True)
            rows = [{"input_ids": own, "labels": marks} for own, marks in pairs]
            yield replace(piece, records=rows, decoder=None)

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


def _megatron_format(file: File, index: File, limits: Limits) -> MegatronFormat:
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
        return MegatronFormat(index, dtype, sequences, max(0, entries - 1), limits)
    warn(
        f"{index.path}: its documents cover only sequences {low} to {high} of {sequences}, so each "
        "sequence is read as a document. To group them, write it with end_document() after each."
    )
    return MegatronFormat(index, dtype, sequences, sequences, limits, grouped=False)


def label_names(name: str) -> list[str]:
    """What GPT-NeoX's scripts call the labels of a Megatron file."""
    match = _MEGATRON_NAME.fullmatch(name)
    if not match or match[2] == "label":
        return []
    return [f"{match[1]}{key}_label_document.bin" for key in (f"_{match[2]}", "")]


def _with_labels(file: File, form: MegatronFormat) -> MegatronFormat:
    labels = next(filter(None, map(file.sibling, label_names(file.name))), None)
    if not labels:
        return form
    if not (index := labels.sibling(_partner(labels.name, ".idx"))):
        raise ChunkDataError(f"{labels.path} has no .idx beside it. Put the pair together.")
    its = _megatron_format(labels, index, form.limits)
    found, wanted = (
        f"{each.size // np.dtype(own.dtype).itemsize} tokens in {own.documents} documents"
        for each, own in ((labels, its), (file, form))
    )
    if found != wanted:
        raise ChunkDataError(
            f"{labels.path} has labels for {found}, but {file.name} has {wanted}. Write both "
            "again. If these are not its labels, move them to another folder."
        )
    return replace(form, labels=(labels, its.dtype))


def npy_header(file: File, stream: io.BytesIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether it is in Fortran order, and the type."""
    try:
        short = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
        return read(stream)
    except (ValueError, SyntaxError, TokenError) as error:
        raise damaged(file.path, f"its .npy header cannot be read ({error})") from error


def _npy_format(file: File, head: bytes, limits: Limits) -> Format:
    stream = io.BytesIO(head)
    shape, by_column, dtype = npy_header(file, stream)
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        raise ChunkDataError(
            f"{file.path} holds {dtype} of shape {shape}{' in Fortran order' * by_column}. Token "
            "files hold integers in C order: one long stream, or a document in each row."
        )
    count = math.prod(shape)
    if file.size != stream.tell() + count * dtype.itemsize:
        raise damaged(file.path, f"{file.size} bytes do not fit its header's {count} tokens")
    if len(shape) == 1 or not count:
        return TokenStreamFormat(dtype.str, stream.tell(), boundaries_of(file))
    return TokenRowsFormat(dtype.str, stream.tell(), shape[0], shape[1], limits)


def _litgpt_format(file: File, head: bytes) -> Format:
    _, version, code, tokens = _LITGPT_HEADER.unpack_from(head.ljust(_LITGPT_HEADER.size, b"\0"))
    if version != 1 or code not in MEGATRON_DTYPES:
        raise damaged(file.path, "its LITPKDS header is not that of integer tokens in version 1")
    return _after_header(file, MEGATRON_DTYPES[code], _LITGPT_HEADER.size, tokens)


def _after_header(file: File, dtype: str, header_bytes: int, tokens: int) -> Format:
    if file.size != header_bytes + tokens * np.dtype(dtype).itemsize:
        raise damaged(file.path, f"{file.size} bytes do not fit its header's {tokens} tokens")
    return TokenStreamFormat(dtype, header_bytes)


def _datatrove_width(file: File) -> int | None:
    metadata = file.sibling(f"{file.name}.metadata") if file.name.endswith(".ds") else None
    if not metadata or not (match := _DATATROVE_METADATA.match(metadata.read(0, 4096))):
        return None
    tokens = int(match[2])
    width = int(match[1]) if match[1] else 4 if file.size == 4 * tokens else 2
    if file.size < tokens * width or file.size % width:
        raise damaged(
            file.path, f"{file.size} bytes do not fit the {tokens} tokens of its metadata"
        )
    return width


def _refuse_wider_ids(file: File, head: bytes, given: np.dtype[Any]) -> None:
    """Wide ids that are read as narrow ones give each token, and then zeros or nearly so."""
    for width in 8, 4:
        count = len(head) // width
        if width <= given.itemsize or file.size % width or count < _FEWEST_JUDGED_IDS:
            continue
        wide = np.frombuffer(head, f"<u{width}", count)
        parts = wide.view(f"<u{given.itemsize}").reshape(count, -1)
        if wide.max() < _LARGEST_VOCABULARY and (parts[:, 0] > parts[:, 1:].max()).mean() > 0.5:
            raise ChunkDataError(
                f"{file.path} read as {given} begins {parts.ravel()[:8].tolist()} and goes on so, "
                f'which shows ids of {width} bytes. Pass dtype="{wide.dtype}". If these really '
                "are its ids, save them with numpy.save, which records their type."
            )


def token_format(file: File, head: bytes, dtype: DTypeLike | None, limits: Limits) -> Format:
    """`head` is the start of the file."""
    if head.startswith(NPY_MAGIC):
        return _npy_format(file, head, limits)
    if head.startswith(_LITGPT_MAGIC):
        return _litgpt_format(file, head)
    if index := file.sibling(_partner(file.name, ".idx")):
        return _with_labels(file, _megatron_format(file, index, limits))
    magic, version, tokens = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if stored := _LLMC_DTYPES.get((magic, version)):
        return _after_header(file, stored, _LLMC_HEADER_BYTES, tokens)
    if magic in _LLMC_OTHERS and version < 16:
        raise ChunkDataError(
            f"{file.path} is {_LLMC_OTHERS[magic]}, and no stream of tokens. Choose the training "
            "files with a glob."
        )
    if width := _datatrove_width(file):
        fits = dtype is not None and np.dtype(dtype).itemsize == width
        return TokenStreamFormat(
            np.dtype(dtype).str if fits else f"<u{width}", 0, boundaries_of(file)
        )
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
    _refuse_wider_ids(file, head, given)
    return TokenStreamFormat(given.str, 0, boundaries_of(file))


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
