"""Finding the quotes, brackets and commas of JSON, and from them its size in memory once parsed."""

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints

SCAN_BYTES = 256 << 10
_MARKS = bytes(byte in b'"{}[],\n' for byte in range(256))
# About the memory of what each mark stands for, once parsed: a value, a text, a list or a dict.
_PARSED_BYTES = np.zeros(256, np.int64)
_PARSED_BYTES[list(b',"[{')] = 40, 24, 64, 184
_MOST_PARSED_BYTES = int(_PARSED_BYTES.max())


class Lexer:
    """Follows strings from one stretch of JSON to the next."""

    def __init__(self) -> None:
        self._in_string = False
        self._escaping = False

    def scan(self, data: bytes) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """Where the marks are, their bytes, and which of them lie in strings."""
        if self._escaping:
            data = b"_" + data[1:]
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaping = data.endswith(b"\\")
        positions = np.flatnonzero(np.frombuffer(data.translate(_MARKS), np.bool_))
        kinds = np.frombuffer(data, np.uint8)[positions].astype(np.int64)
        inside = (np.cumsum(kinds == ord('"')) + self._in_string) % 2 == 1
        self._in_string = bool(inside[-1]) if len(inside) else self._in_string
        return positions, kinds, inside


def surely_fits(size: int, limit: int) -> bool:
    return size * _MOST_PARSED_BYTES <= limit


class Gauge:
    """Weighs one record as its bytes arrive. It scans none while they are too few to matter."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lexer = Lexer()
        self._waiting: list[bytes] = []
        self._size = self._parsed = 0

    def overflows(self, more: bytes) -> bool:
        self._waiting.append(more)
        self._size += len(more)
        while self._waiting and not surely_fits(self._size, self._limit):
            data = self._waiting.pop(0)
            for start in range(0, len(data), SCAN_BYTES):
                _, kinds, inside = self._lexer.scan(data[start : start + SCAN_BYTES])
                self._parsed += int(_PARSED_BYTES[kinds[~inside]].sum())
                if self._parsed > self._limit:
                    return True
        return False
