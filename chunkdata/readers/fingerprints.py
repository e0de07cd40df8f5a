"""What tells a reader's files from others: a fingerprint of all, and a listing of each."""

import os
import zlib
from collections.abc import Sequence
from functools import cached_property

from chunkdata.hashing import digest
from chunkdata.readers import listings
from chunkdata.readers.format import Format, count_ranges
from chunkdata.readers.listings import ListedFile
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import File

_FINGERPRINTED_FILES = 8
_FINGERPRINTED_BYTES = 4096
# A listing has hashes of so many files. Every rank reads their ends as it starts.
_HASHED_LOCAL_FILES, _HASHED_REMOTE_FILES = 10_000, 32
# Local files are hashed whole up to this size in all; else by so many blocks each, or by one.
_WHOLLY_HASHED_BYTES, _INNER_BLOCKS, _FEW_FILES = 8 << 20, 15, 128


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


class Fingerprints:
    """Nothing is read until it is asked for, and no file's ends are read twice."""

    def __init__(
        self, files: list[tuple[File, Format]], chunks: list[int], chunk_bytes: int
    ) -> None:
        self._files, self._chunk_bytes = files, chunk_bytes
        self._chunks = list(map(int, chunks))  # for JSON
        self._known_hashes: dict[int, str] = {}

    @cached_property
    def of_all(self) -> str:
        names = "\n".join(f"{file.name} {file.size} {form!r}" for file, form in self._files)
        step = count_ranges(len(self._files), _FINGERPRINTED_FILES)
        ends = self._read_ends(range(0, len(self._files), step))
        return (
            f"{len(self._files)} files, {self._size} bytes, chunks of {self._chunk_bytes}, "
            f"hash {digest([names, ends])}"
        )

    @cached_property
    def listing(self) -> str:
        _ = self.of_all  # whose files are then read only once
        numbers = range(len(self._files))
        return listings.encode(listings.listed(self._entries, numbers, self._hashes, self._hashed))

    def compare(self, earlier: Sequence[str]) -> listings.Difference:
        return listings.compare(earlier, self._entries, self._hashes, self._hashed)

    @property
    def _size(self) -> int:
        return sum(file.size for file, _ in self._files)

    @cached_property
    def _entries(self) -> list[ListedFile]:
        formats = {id(form): form for _, form in self._files}
        kinds = {key: digest(repr(form))[:6] for key, form in formats.items()}
        return [
            ListedFile(file.path.replace(os.sep, "/"), file.size, kinds[id(form)], n, "", stamp)
            for (file, form), n, stamp in zip(
                self._files, self._chunks, self._stamps(), strict=True
            )
        ]

    def _stamps(self) -> list[str]:
        files = [file for file, _ in self._files]
        if len(files) > _HASHED_LOCAL_FILES or not any(file.is_local for file in files):
            return [_stamp(file, None) for file in files]
        blocks = _INNER_BLOCKS if len(files) <= _FEW_FILES else 1
        blocks *= self._size > _WHOLLY_HASHED_BYTES
        return overlapped(lambda file: _stamp(file, blocks), files)

    @property
    def _hashed(self) -> int:
        is_local = all(file.is_local for file, _ in self._files)
        return _HASHED_LOCAL_FILES if is_local else _HASHED_REMOTE_FILES

    def _hashes(self, numbers: Sequence[int]) -> list[str]:
        self._read_ends([number for number in numbers if number not in self._known_hashes])
        return [self._known_hashes[number] for number in numbers]

    def _read_ends(self, numbers: Sequence[int]) -> list[bytes]:
        def read(number: int) -> list[bytes]:
            file = self._files[number][0]
            starts = sorted({0, max(0, file.size - _FINGERPRINTED_BYTES)})
            ends = [file.read(start, start + _FINGERPRINTED_BYTES) for start in starts]
            self._known_hashes[number] = digest(ends)[:10]
            return ends

        return [end for ends in overlapped(read, numbers) for end in ends]
