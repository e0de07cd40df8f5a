"""What is no fault of any one row: ignored fields, and texts that repeat."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from chunkdata.errors import BadSample
from chunkdata.tasks.commands import RowReader

_MOST_NAMES = 1000  # rows may have ids for keys
_MOST_HASHES = 4_000_000


class Survey:
    def __init__(self, reader: RowReader) -> None:
        self._reader = reader
        self.ignored: Counter[str] = Counter()
        # For one text in `_rarity`, chosen by its hash: that hash, and the hash of its whole row.
        self._hashes, self._rarity = array("q"), 1

    def add(self, rows: Iterable[Any]) -> None:
        for row in rows:
            if isinstance(row, Mapping):
                with suppress(BadSample):  # which is reported as a bad row
                    self._add_row(row)
        while len(self._hashes) > 2 * _MOST_HASHES:
            self._rarity *= 2
            pairs = self._distinct()
            self._hashes = array("q", pairs[pairs[:, 0] % self._rarity == 0].tobytes())

    def _add_row(self, row: Mapping[str, Any]) -> None:
        content, ignored = self._reader.account(row)
        self.ignored.update(
            name for name in ignored if name in self.ignored or len(self.ignored) < _MOST_NAMES
        )
        if (text := _hash(content)) % self._rarity == 0:
            self._hashes.extend((text, _hash(row)))

    def _distinct(self) -> Any:
        return np.unique(np.frombuffer(self._hashes, np.int64).reshape(-1, 2), axis=0)

    def leaks(self) -> int:
        """How many distinct records repeat the text of another. An estimate for very many rows."""
        pairs = self._distinct()
        return (len(pairs) - len(np.unique(pairs[:, 0]))) * self._rarity


def _hash(value: Any) -> int:
    return hash(value.tobytes() if isinstance(value, np.ndarray) else str(value))
