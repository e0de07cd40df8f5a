"""The reader of files. Each has a format, which divides it into chunks."""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from chunkdata.arguments import check_bytes
from chunkdata.readers.base import PieceReader
from chunkdata.readers.fingerprints import Fingerprints
from chunkdata.readers.format import Format
from chunkdata.readers.listings import Difference, ListedFile
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Piece
from chunkdata.storage.files import File

# 64 of the largest chunks fill the default cache. A small corpus gets smaller ones, so that it
# still spreads over many ranks.
_LARGEST_CHUNK = 1_000_000
_SMALLEST_CHUNK = 32_000
_CHUNK_GROWTH = 2000  # 1 MB of data has chunks of 45 kB, and 500 MB has the largest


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
        self._fingerprints = Fingerprints(self.files, parts, self.chunk_bytes)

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
        return self._pieces_of(*self.files[number], index - first, end - first, needs)

    def _pieces_of(
        self, file: File, form: Format, part: int, parts: int, needs: Needs
    ) -> Iterator[Piece]:
        return form.pieces(file, part, parts, needs)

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
        files = [(file, released[id(form)]) for file, form in self.files]
        FileReader.__init__(reader, files, self.chunk_bytes, self.on_error)
        return reader

    def path_of(self, index: int) -> str:
        return self.files[self._file_of(index)][0].path

    def format_of(self, index: int) -> str:
        file, form = self.files[self._file_of(index)]
        return form.of(file).name

    def fingerprint(self) -> str:
        return self._fingerprints.of_all

    def listing(self) -> str:
        return self._fingerprints.listing

    def compare(self, earlier: Sequence[str]) -> Difference:
        return self._fingerprints.compare(earlier)

    def as_listed(self, entries: Sequence[ListedFile]) -> "FileReader":
        reader = copy.copy(self)
        reader.size = sum(entry.size for entry in entries)
        reader.files = [self.files[entry.number] for entry in entries]
        reader._first_chunks = np.cumsum([0, *(entry.chunks for entry in entries)])
        reader._lacking = frozenset(place for place, entry in enumerate(entries) if not entry.kind)
        return reader
