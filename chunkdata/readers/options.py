"""The options that say how files are read, and the limits on a record."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from chunkdata.arguments import check_bytes, check_choice, check_int
from chunkdata.errors import ChunkDataError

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
class FormatOptions:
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
