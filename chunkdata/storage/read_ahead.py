"""A file object made of ranged reads."""

import io
import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

from chunkdata.storage.files import File

_FIRST_BYTES = 64 << 10
_RANGE_BYTES = 512 << 10
_RANGES_AHEAD = 2


class ReadAhead(io.RawIOBase):
    """Reads ahead only while reading is sequential, so a look at a header costs one request."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._start, self._data = 0, b""  # the range at hand
        self._ahead: deque[Future[bytes]] = deque()  # the ranges that follow it
        self._requested = 0  # where those end

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"{self._file.path!r} has no byte {position}.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        while not 0 <= self._position - self._start < len(self._data):
            self._advance(len(buffer))
        skipped = self._position - self._start
        part = memoryview(self._data)[skipped : skipped + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _advance(self, wanted: int) -> None:
        end, sequential = self._start + len(self._data), bool(self._data)
        self._data = b""  # so that a read after a failure starts afresh
        if sequential and end <= self._position <= self._requested:
            while len(self._ahead) <= _RANGES_AHEAD and self._requested < self._file.size:
                self._ahead.append(self._fetch(self._requested))
                self._requested += _RANGE_BYTES
            self._start, self._data = end, self._ahead.popleft().result()
        else:
            self._ahead.clear()
            self._start = self._position
            self._requested = self._start + min(max(wanted, _FIRST_BYTES), _RANGE_BYTES)
            self._data = self._file.read(self._start, self._requested)

    def _fetch(self, start: int) -> "Future[bytes]":
        future: Future[bytes] = Future()
        file = self._file

        def fetch() -> None:
            try:
                future.set_result(file.read(start, start + _RANGE_BYTES))
            except BaseException as error:  # the reader raises it, if it gets this far
                future.set_exception(error)

        # A daemon, so that a stalled request cannot block the exit.
        threading.Thread(target=fetch, name="chunkdata-ahead", daemon=True).start()
        return future

    def close(self) -> None:
        self._data = b""
        self._ahead.clear()
        super().close()
