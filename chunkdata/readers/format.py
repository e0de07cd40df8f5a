"""The protocol of built-in formats, and its bases for files read by ranges or from their start."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from chunkdata.errors import CorruptFile
from chunkdata.readers.content import Content, Head, Wrapping, is_compressed
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import FormatOptions, Limits
from chunkdata.readers.pieces import Piece
from chunkdata.storage.files import File


class Format(ABC):
    """How to read one kind of file. Its `repr` may be part of the data's fingerprint.

    One that `formats/registry.py` lists is found by its class attributes, and made by `from_head`.
    """

    name: ClassVar[str]  # as `format=` has it
    suffixes: ClassVar[tuple[str, ...]] = ()  # in lower case, and without that of a codec
    # A regular expression for a file's first bytes, once decompressed. It outranks the name.
    magic: ClassVar[bytes | None] = None
    is_text: ClassVar[bool] = False  # If so, its content comes as UTF-8, however it was saved.

    @classmethod
    def from_head(cls, head: Head, options: FormatOptions) -> "Format":
        """The format that reads a file of this kind, which may be of another class."""
        raise NotImplementedError

    @classmethod
    def guess_parts(cls, file: File, chunk_bytes: int, options: FormatOptions) -> int:
        """How many chunks one of many files gets. It is not opened, nor sure to be of this kind."""
        return 1 if is_compressed(file.name) else count_ranges(file.size, chunk_bytes)

    @abstractmethod
    def count_parts(self, file: File, chunk_bytes: int) -> int:
        """How many chunks the file has, from its size or footer alone."""

    @abstractmethod
    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        """The records of one of `parts` chunks, which may be more than `count_parts` gives."""

    def of(self, file: File) -> "Format":
        """The format that reads this file. Another, if this one only stands for it."""
        return self

    def as_released(self) -> "Format":
        """With the released default of each option that the user left unset. Itself if the same."""
        return self


@dataclass(frozen=True)
class RangedFormat(Format):
    """A format that is read by byte ranges, so that no codec may wrap it."""

    limits: Limits

    @classmethod
    def from_head(cls, head: Head, options: FormatOptions) -> Format:
        head.refuse_codec(cls.name)
        return cls(options.limits)


@dataclass(frozen=True)
class SequentialFormat(Format):
    """A format that is read from its start: a file's first chunk is all of it."""

    wrapping: Wrapping
    limits: Limits

    @abstractmethod
    def read(self, file: File, content: Content, needs: Needs) -> Iterator[Piece]: ...

    @classmethod
    def from_head(cls, head: Head, options: FormatOptions) -> Format:
        return cls(head.wrapping, options.limits)

    @classmethod
    def guess_parts(cls, file: File, chunk_bytes: int, options: FormatOptions) -> int:
        return 1

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return 1

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        if part == 0:
            with self.wrapping.open(file) as content:
                yield from self.read(file, content, needs)


def count_ranges(size: int, chunk_bytes: int) -> int:
    return max(1, -(-size // chunk_bytes))


def part_range(size: int, part: int, parts: int) -> tuple[int, int]:
    return size * part // parts, size * (part + 1) // parts


def damaged(path: str, cause: str) -> CorruptFile:
    return CorruptFile(f"{path} is cut or corrupt: {cause}. Download or write it again.")
