"""That no row is trained whose `split` column holds it out, where its source has other rows too.

Each block says which splits it has. The first with such a column brings on a survey of the whole
source, so most such data is refused before its first batch, and other data pays nothing.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from chunkdata.errors import ChunkDataError
from chunkdata.readers.base import PieceReader
from chunkdata.readers.folders.held_out import is_held_out, names_held_out
from chunkdata.readers.origins import Origin
from chunkdata.readers.pieces import Piece
from chunkdata.stream.blocks import Job
from chunkdata.stream.builder import Builder
from chunkdata.stream.selecting import Splits, split_of, splits_in
from chunkdata.tally import Tally

# About how much a survey reads, and of how many chunks.
_SURVEYED_BYTES, _SURVEYED_CHUNKS = 4 << 20, 32
_SURVEYED_SAMPLES, _SURVEYED_CUSTOM_CHUNKS = 4096, 8
_TRANSFORMED_ROWS = 32


@dataclass
class SeenSplits:
    # By file, or "" for the source. A file that is named as held out has been chosen as such, so
    # only its own other rows count against it.
    _held_out: dict[str, tuple[str, Origin]] = field(default_factory=dict)
    _others: dict[str, str] = field(default_factory=dict)

    def add(self, splits: Splits) -> None:
        """Raises once held-out rows have been seen beside others."""
        for (split, path), origin in splits.items():
            scope = path if names_held_out(path) else ""
            if is_held_out(split):
                self._held_out.setdefault(scope, (split, origin))
            else:
                self._others |= {k: max(split, self._others.get(k, "")) for k in (scope, "")}
        for scope in sorted(self._held_out.keys() & self._others.keys()):
            (split, origin), other = self._held_out[scope], self._others[scope]
            raise ChunkDataError(
                f"{origin.with_line()}: this row's split is {split!r}, and it would be read "
                f"together with rows of {repr(other) if other else 'no split'}. Choose with "
                f'filters=[("split", "==", {other or split!r})], or name all that you want, as in '
                f'filters=[("split", "in", {[other or None, split]})].'
            )


@dataclass
class SplitGuard:
    reader: PieceReader
    builder: Builder
    _seen: SeenSplits = field(default_factory=SeenSplits)
    _has_surveyed: bool = False

    def check(self, splits: Splits | None) -> None:
        """For each block, before it is delivered."""
        if not splits:
            return
        self._seen.add(splits)
        if not self._has_surveyed and not self.reader.is_one_shot:
            for found in self._survey():
                self._seen.add(found)
            self._has_surveyed = True

    def _survey(self) -> Iterator[Splits]:
        """Here rows with no such column count too. Faults are for the run to report."""
        builder, asked = replace(self.builder, on_error="skip"), Counter[str]()
        for piece in self._pieces():
            job, tally = Job.of(piece, 0), Tally()
            rows, indices = builder.decode(job, tally)
            if builder.transform is None:
                yield splits_in(rows, indices, indices, job)
                continue
            # A transform may choose the split. It may be slow too, so it gets a few rows of each.
            few = {}
            for index, row in zip(indices, rows, strict=True):
                if asked[split := split_of(row)] < _TRANSFORMED_ROWS:
                    asked[split], few[index] = asked[split] + 1, row
            used: list[int] = []
            with suppress(ChunkDataError):
                _, used, _ = builder.transformed([*few.values()], [*few], job, tally, lambda: None)
            yield splits_in(rows, indices, used, job)

    def _pieces(self) -> Iterator[Piece]:
        """Of evenly spaced chunks, or of all. Splits are often appended, so the last gets more."""
        reader = self.reader
        size = reader.in_unit(bytes=_SURVEYED_BYTES, samples=_SURVEYED_SAMPLES)
        chunks = _SURVEYED_CUSTOM_CHUNKS if reader.is_custom else _SURVEYED_CHUNKS
        if is_small := not reader.is_custom and reader.size <= size:
            chunks = len(reader)
        chosen = np.unique(np.linspace(0, len(reader) - 1, chunks, dtype=int)).tolist()
        share = max(1, size // len(chosen))
        needs = reader.in_pieces_of(share, self.builder.needs())
        for chunk in chosen:
            room = size if chunk == chosen[-1] else share * (4 if is_small else 1)
            with suppress(ChunkDataError):
                for piece in reader.pieces(chunk, needs):
                    yield piece
                    if (room := room - int(piece.sizes.sum())) <= 0:
                        break
