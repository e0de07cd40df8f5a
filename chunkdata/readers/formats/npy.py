"""The header of an `.npy` file."""

import io
import math
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from chunkdata.readers.format import damaged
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
