"""Readers of files, and their options. Each file has a format, which divides it into chunks."""

import codecs
import copy
import math
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkdata.errors import ChunkDataError, CorruptFile, check_bytes, check_choice, check_int
from chunkdata.hashing import digest
from chunkdata.readers import listings
from chunkdata.readers.base import PieceReader
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Piece
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File

FORMATS = ("jsonl", "json", "text", "csv", "parquet", "arrow", "tokens", "webdataset", "raw")

# An early check of a record's size allows for separators and headers. An exact one follows.
SLACK_BYTES = 64 << 10


@dataclass(frozen=True)
class Limits:
    record_bytes: int = 128 << 20
    nesting: int = 200

    def check_record(self, size: float, where: str) -> None:
        if size > self.record_bytes:
            raise ChunkDataError(
                f"{where}: a record is longer than {self.record_bytes} bytes. Check the file and "
                "its format; if such records are intended, raise max_record_bytes."
            )


@dataclass(frozen=True)
class Options:
    """The keyword options of `open_reader` that concern formats."""

    format: str | None = None
    document: str | None = None
    dtype: DTypeLike | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    skip_rows: int | None = None
    column_names: Sequence[str] | None = None
    max_record_bytes: int | str = Limits.record_bytes
    max_nesting: int = Limits.nesting

    def __post_init__(self) -> None:
        check_choice("format", self.format, (None, *FORMATS))
        check_choice("document", self.document, (None, "line", "paragraph", "prose", "file"))
        check_choice("quoted", self.quoted, (None, True, False))
        check_bytes("max_record_bytes", self.max_record_bytes)
        check_int("max_nesting", self.max_nesting)
        if self.skip_rows is not None:
            check_int("skip_rows", self.skip_rows, 0)
        if self.delimiter is not None and len(self.delimiter) != 1:
            raise ValueError(f"delimiter must be one character, not {self.delimiter!r}.")
        if isinstance(self.column_names, str):
            raise ValueError(f"column_names must be a list of names, not {self.column_names!r}.")
        if self.column_names is not None:
            object.__setattr__(self, "column_names", tuple(self.column_names))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _integer_type(self.dtype))
        if self.encoding is not None:
            object.__setattr__(self, "encoding", _text_encoding(self.encoding))

    @property
    def limits(self) -> Limits:
        return Limits(check_bytes("max_record_bytes", self.max_record_bytes), self.max_nesting)


def _integer_type(dtype: DTypeLike) -> str:
    try:
        given = np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype)
    except TypeError:
        given = np.dtype(object)
    if given.kind not in "iu":
        raise ValueError(f'dtype must be an integer type such as "uint16", not {dtype!r}.')
    return given.str


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f'encoding must be a name such as "cp1252", not {name!r}.') from None
    return codecs.lookup(name).name.removesuffix("-sig")


# Readers of files: each file has a format, and the format divides it into chunks.

# 64 of the largest chunks fill the default cache. A small corpus gets smaller ones, so that it
# still spreads over many ranks.
_LARGEST_CHUNK = 1_000_000
_SMALLEST_CHUNK = 32_000
_CHUNK_GROWTH = 2000  # 1 MB of data has chunks of 45 kB, and 500 MB has the largest
_FINGERPRINTED_FILES = 8
_FINGERPRINTED_BYTES = 4096
# A listing has hashes of so many files. Every rank reads their ends as it starts.
_HASHED_LOCAL_FILES, _HASHED_REMOTE_FILES = 10_000, 32
# Local files are hashed whole up to this size in all; else by so many blocks each, or by one.
_WHOLLY_HASHED_BYTES, _INNER_BLOCKS, _FEW_FILES = 8 << 20, 15, 128


class Format(ABC):
    """How to read one kind of file. Its `repr` is part of the data's fingerprint."""

    name: ClassVar[str]  # as `format=` has it

    @abstractmethod
    def count_parts(self, file: File, chunk_bytes: int) -> int:
        """How many chunks the file has, from its size or footer alone."""

    @abstractmethod
    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        """The records of one of `parts` chunks, which may be more than `count_parts` gives."""

    def name_for(self, file: File) -> str:
        """Of the format that reads this file, if this one only stands for it."""
        return self.name

    def as_released(self) -> "Format":
        """With the released default of each option that the user left unset. Itself if the same."""
        return self


def count_ranges(size: int, chunk_bytes: int) -> int:
    return max(1, -(-size // chunk_bytes))


def damaged(path: str, cause: str) -> CorruptFile:
    return CorruptFile(f"{path} is cut or corrupt: {cause}. Download or write it again.")


def part_range(size: int, part: int, parts: int) -> tuple[int, int]:
    return size * part // parts, size * (part + 1) // parts


def _stamp(file: File, blocks: int | None) -> str:
    """What shows a rewrite between a file's ends, after how that was taken. 0 blocks are all.

    Times differ between the copies of ranks, and a web server's ETags between its mirrors.
    """
    if not file.is_local:
        has_etag = file.version and not file.path.startswith(("http:", "https:"))
        folder = file.path.rpartition("/")[0]
        return f"{digest(folder)[:8]}:{digest(file.version)[:6]}" if has_etag else ""
    if blocks is None or file.size <= 2 * _FINGERPRINTED_BYTES:
        return ""
    half = _FINGERPRINTED_BYTES // 2
    middles = (max(half, file.size * number // (blocks + 1)) for number in range(1, blocks + 1))
    spans = [(middle - half, middle + half) for middle in middles] or [(0, file.size)]
    return f"{blocks}:{zlib.crc32(b''.join(file.read(*span) for span in spans)):08x}"


class FileReader(PieceReader):
    def __init__(
        self,
        files: Sequence[tuple[File, Format]],
        chunk_bytes: int | str | None = None,
        on_error: str = "raise",
    ) -> None:
        super().__init__(on_error)
        self.files = list(files)
        if chunk_bytes is None:
            chunk_bytes = min(
                max(math.isqrt(self.size * _CHUNK_GROWTH), _SMALLEST_CHUNK), _LARGEST_CHUNK
            )
        self.chunk_bytes = check_bytes("chunk_bytes", chunk_bytes)
        parts = [form.count_parts(file, self.chunk_bytes) for file, form in self.files]
        self._first_chunks = np.cumsum([0, *parts])
        self._lacking: frozenset[int] = frozenset()  # files, in a reader from `as_listed`
        self._known_hashes: dict[int, str] = {}

    def __len__(self) -> int:
        return int(self._first_chunks[-1])

    @cached_property
    def size(self) -> int:
        return sum(file.size for file, _ in self.files)

    def chunk_extents(self) -> NDArray[np.float64]:
        parts = np.diff(self._first_chunks)
        sizes = np.array([file.size for file, _ in self.files], np.float64)
        return np.repeat(sizes / np.maximum(parts, 1), parts)

    def pieces(self, index: int, needs: Needs) -> Iterator[Piece]:
        number = self._file_of(index)
        first, end = self._first_chunks[number : number + 2].tolist()
        file, form = self.files[number]
        return form.pieces(file, index - first, end - first, needs)

    def _file_of(self, index: int) -> int:
        return int(np.searchsorted(self._first_chunks, index, "right")) - 1

    def lacks(self, index: int) -> bool:
        return bool(self._lacking) and self._file_of(index) in self._lacking

    def as_released(self) -> "FileReader":
        formats = {id(form): form for _, form in self.files}
        released = {key: form.as_released() for key, form in formats.items()}
        if all(released[key] is form for key, form in formats.items()):
            return self
        reader = copy.copy(self)
        for cached in ("_entries", "_listing", "_fingerprint"):
            vars(reader).pop(cached, None)
        files = [(file, released[id(form)]) for file, form in self.files]
        FileReader.__init__(reader, files, self.chunk_bytes, self.on_error)
        return reader

    def format_of(self, index: int) -> str:
        file, form = self.files[self._file_of(index)]
        return form.name_for(file)

    def listing(self) -> str:
        return self._listing

    def compare(self, earlier: Sequence[str]) -> listings.Difference:
        return listings.compare(earlier, self._entries, self._hashes, self._hashed)

    def as_listed(self, entries: Sequence[listings.Entry]) -> "FileReader":
        reader = copy.copy(self)
        reader.size = sum(entry.size for entry in entries)
        reader.files = [self.files[entry.number] for entry in entries]
        reader._first_chunks = np.cumsum([0, *(entry.chunks for entry in entries)])
        reader._lacking = frozenset(place for place, entry in enumerate(entries) if not entry.kind)
        return reader

    @cached_property
    def _entries(self) -> list[listings.Entry]:
        formats = {id(form): form for _, form in self.files}
        kinds = {key: digest(repr(form))[:6] for key, form in formats.items()}
        chunks = np.diff(self._first_chunks).tolist()
        return [
            listings.Entry(file.path.replace(os.sep, "/"), file.size, kinds[id(form)], n, "", stamp)
            for (file, form), n, stamp in zip(self.files, chunks, self._stamps, strict=True)
        ]

    @cached_property
    def _stamps(self) -> list[str]:
        files = [file for file, _ in self.files]
        if len(files) > _HASHED_LOCAL_FILES or not any(file.is_local for file in files):
            return [_stamp(file, None) for file in files]
        blocks = _INNER_BLOCKS if len(files) <= _FEW_FILES else 1
        blocks *= self.size > _WHOLLY_HASHED_BYTES
        return overlapped(lambda file: _stamp(file, blocks), files)

    @cached_property
    def _listing(self) -> str:
        self.fingerprint()  # whose files are then read only once
        numbers = range(len(self.files))
        return listings.encode(listings.listed(self._entries, numbers, self._hashes, self._hashed))

    @property
    def _hashed(self) -> int:
        is_local = all(file.is_local for file, _ in self.files)
        return _HASHED_LOCAL_FILES if is_local else _HASHED_REMOTE_FILES

    def _hashes(self, numbers: Sequence[int]) -> list[str]:
        self._read_ends([number for number in numbers if number not in self._known_hashes])
        return [self._known_hashes[number] for number in numbers]

    def _read_ends(self, numbers: Sequence[int]) -> list[bytes]:
        def read(number: int) -> list[bytes]:
            file = self.files[number][0]
            starts = sorted({0, max(0, file.size - _FINGERPRINTED_BYTES)})
            ends = [file.read(start, start + _FINGERPRINTED_BYTES) for start in starts]
            self._known_hashes[number] = digest(ends)[:10]
            return ends

        return [end for ends in overlapped(read, numbers) for end in ends]

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        listing = "\n".join(f"{file.name} {file.size} {form!r}" for file, form in self.files)
        step = count_ranges(len(self.files), _FINGERPRINTED_FILES)
        ends = self._read_ends(range(0, len(self.files), step))
        return (
            f"{len(self.files)} files, {self.size} bytes, chunks of {self.chunk_bytes}, "
            f"hash {digest([listing, ends])}"
        )
