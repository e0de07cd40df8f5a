"""One format that stands for all of a reader's files, so that few are opened at the start."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import BytesIO
from typing import Any, BinaryIO, cast

from chunkdata.readers.detection import detect
from chunkdata.readers.format import Format
from chunkdata.readers.formats.layouts import TextLayouts
from chunkdata.readers.formats.parquet import ParquetFormat
from chunkdata.readers.formats.registry import FORMATS, format_by_name, split_name
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import FormatOptions
from chunkdata.readers.pieces import Piece
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File
from chunkdata.storage.memo import Memo

# Of more files than this, one is opened for each kind of name.
FEW_FILES = 32
_SAMPLED_SUFFIXES = 8
_REMEMBERED_FILES = 1 << 16
_SMALL_FILE_BYTES = 2 << 20
# Fingerprints name the options that differ from the released defaults.
_SPELLED = {None: "detected", "line": None}


class DetectedFormat(Format):
    """It detects the format of each file once.

    Every rank builds the reader on its own. So only a few files are looked at then, and the
    chunks of many follow from names and sizes. If a file turns out not to split as its name
    suggested, its first chunk is all of it and the others are empty.
    """

    def __init__(self, files: Sequence[File], options: FormatOptions) -> None:
        self._options = options
        self._formats: Memo[Format] = Memo(_REMEMBERED_FILES)
        self._few = len(files) <= FEW_FILES
        self._layouts = TextLayouts([file for file in files if self._may_be_text(file)])
        if not self._few:
            # One file of each kind shows most mistakes before training starts.
            kinds = {split_name(file.name): file for file in reversed(files)}
            files = list(kinds.values())[-_SAMPLED_SUFFIXES:]
        overlapped(self._prepare, [file for file in files if not file.is_local])
        for file in files:
            self._prepare(file)

    def __repr__(self) -> str:
        # Limits do not change what a position means.
        document = self._options.document
        given = (vars(self._options) | {"document": _SPELLED.get(document, document)}).items()
        changed = ((name, value) for name, value in given if value != getattr(FormatOptions, name))
        return repr({name: value for name, value in changed if not name.startswith("max_")})

    def _may_be_text(self, file: File) -> bool:
        kind = self._options.format or format_by_name(file.name)
        return kind == "text" or (kind is None and self._options.dtype is None)

    def as_released(self) -> "DetectedFormat":
        if self._options.document:
            return self
        released = copy.copy(self)
        released._options = replace(self._options, document="line")
        return released

    def for_each(self, files: Sequence[File]) -> list[Format]:
        """What stands for each. Only that of a text file says how its documents are found."""
        others = self.as_released()
        return [self if self._may_be_text(file) else others for file in files]

    def of(self, file: File) -> Format:
        return self._formats.of(file, lambda: detect(file, self._options))

    def _prepare(self, file: File) -> None:
        if isinstance(form := self.of(file), ParquetFormat):
            form.count_parts(file, 1)  # reads the footer, while other threads read theirs

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        if self._few:
            return self.of(file).count_parts(file, chunk_bytes)
        kind = self._options.format or format_by_name(file.name)
        return FORMATS[kind or "text"].guess_parts(file, chunk_bytes, self._options)

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        fetched = parts == 1 and file.size <= _SMALL_FILE_BYTES
        file = cast(File, _Fetched(file)) if fetched else file
        form = self.of(file)
        if needs.documents and self._options.document is None:
            form = self._layouts.format_of(file, self.of, may_ask=not needs.is_transformed)
        for piece in form.pieces(file, part, parts, needs):
            piece.held += file.size * fetched
            yield piece


class _Fetched:
    """Stands in for a small file, so that detecting and reading it take one request together."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._data = file.read(0, file.size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, start: int, stop: int) -> bytes:
        return self._data[start:stop]

    def open(self) -> BinaryIO:
        return BytesIO(self._data)
