"""Megatron's `.bin` with its `.idx`, and GPT-NeoX's labels beside them."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.format import Format, count_ranges, damaged, part_range
from chunkdata.readers.formats.token_arrays import document_pieces, longest_whole, read_array
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import Piece
from chunkdata.storage.files import File

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MEGATRON_NAME = re.compile(r"(.+)_([^_]+)_document\.bin")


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
        if lengths.max() * width > longest_whole(self.limits):
            self.limits.check_record(lengths.max() * width, where)
        for piece in document_pieces(file, self.dtype, 0, offsets, first, needs, None):
            places = offsets[piece.positions[0] - first : piece.positions[-1] - first + 2]
            labels = read_array(*self.labels, 0, int(places[0]), int(places[-1]))
            ids = (np.frombuffer(bytearray(each), self.dtype) for each in piece.records)
            pairs = zip(ids, np.split(labels.copy(), places[1:-1] - places[0]), strict=True)
            rows = [{"input_ids": own, "labels": marks} for own, marks in pairs]
            yield replace(piece, records=rows, decoder=None)

    def _document_offsets(self, file: File, first: int, end: int) -> NDArray[np.int64]:
        pointers_at = MEGATRON_HEADER.size + 4 * self.sequences
        numbers_at, numbers = pointers_at + 8 * self.sequences, np.arange(first, end + 1)
        if self.grouped:
            numbers = read_array(self.index, "<i8", numbers_at, first, end + 1)
        low, high = int(numbers[0]), int(numbers[-1])
        if low < 0 or high > self.sequences or (np.diff(numbers) < 0).any():
            raise damaged(self.index.path, f"documents {first} to {end} are out of order")
        pointers = read_array(self.index, "<i8", pointers_at, low, min(high + 1, self.sequences))
        offsets: NDArray[np.int64] = np.append(pointers, file.size)[numbers - low]
        misaligned = (offsets % np.dtype(self.dtype).itemsize).any()
        if misaligned or (np.diff(offsets, prepend=0, append=file.size) < 0).any():
            raise damaged(self.index.path, f"documents {first} to {end} have impossible offsets")
        return offsets


def megatron_format(file: File, limits: Limits) -> MegatronFormat | None:
    """None if no index lies beside the file."""
    index = file.sibling(_partner(file.name, ".idx"))
    return _with_labels(file, _indexed_format(file, index, limits)) if index else None


def _indexed_format(file: File, index: File, limits: Limits) -> MegatronFormat:
    head = index.read(0, MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, entries = MEGATRON_HEADER.unpack(head)
    if magic != MEGATRON_MAGIC or version != 1 or code not in MEGATRON_DTYPES:
        raise damaged(index.path, "it does not start like a Megatron index of integer tokens")
    if index.size < MEGATRON_HEADER.size + 12 * sequences + 8 * entries:
        raise damaged(index.path, f"it is too short for its {sequences} sequences")
    dtype, expected = MEGATRON_DTYPES[code], 0
    if sequences:
        last = sequences - 1, sequences
        length = read_array(index, "<i4", MEGATRON_HEADER.size, *last)[0]
        pointer = read_array(index, "<i8", MEGATRON_HEADER.size + 4 * sequences, *last)[0]
        expected = int(pointer) + int(length) * np.dtype(dtype).itemsize
    if file.size != expected:
        raise damaged(file.path, f"it has {file.size} bytes, and its index describes {expected}")
    numbers_at = MEGATRON_HEADER.size + 12 * sequences
    low, high = (
        int(read_array(index, "<i8", numbers_at, entry, entry + 1)[0]) if entries else 0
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
    its = _indexed_format(labels, index, form.limits)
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
