"""Parsing records and building rows so that bad ones are collected, not raised."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chunkdata.errors import BadSample, ChunkDataError, Doubtful
from chunkdata.readers.filters import Filters
from chunkdata.readers.folders.held_out import SPLIT_COLUMN
from chunkdata.readers.origins import Origin
from chunkdata.readers.pieces import Piece
from chunkdata.storage.access import Access
from chunkdata.stream.selecting import split_of
from chunkdata.stream.splits import SeenSplits
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.rows import Rows


class Parsed(NamedTuple):
    sample: Any
    origin: Origin
    bytes: int


@dataclass
class Selection:
    """The rows that training would take, and why it would refuse their mix of splits."""

    filters: Filters | None
    refusal: str = ""
    _splits: SeenSplits = field(default_factory=SeenSplits)

    def of(self, found: list[Parsed], context: BlockContext) -> list[Parsed]:
        rows, paths = [each.sample for each in found], [each.origin.source for each in found]
        if self.filters:
            kept = self.filters.select(rows, paths.__getitem__, context.reject, context.tally)
            found = [found[number] for number in kept]
            if SPLIT_COLUMN in self.filters.stored_columns:
                return found
        firsts = {(split_of(row), origin.source): origin for row, origin, _ in reversed(found)}
        try:
            self._splits.add(firsts)
        except ChunkDataError as error:
            self.refusal = self.refusal or str(error)
        return found


@dataclass
class Findings:
    bad: list[tuple[Origin, BadSample]] = field(default_factory=list)
    # What is dropped or changed without being bad.
    tally: Tally = field(default_factory=Tally)
    access: Access | None = None  # to the images that rows name

    def decode(self, piece: Piece, selection: Selection) -> list[Parsed]:
        self.tally.add(piece.tally)
        found = []
        for index, (record, size) in enumerate(zip(piece.records, piece.sizes, strict=True)):
            origin = piece.origin(index)
            try:
                sample = piece.decoder.decode(record, self.tally) if piece.decoder else record
                found.append(Parsed(sample, origin, int(size)))
            except BadSample as error:
                self.bad.append((origin, error))
        return selection.of(found, self.context(found))

    def context(self, found: list[Parsed]) -> BlockContext:
        def origin(index: int) -> Origin:
            return found[index].origin

        return _Collecting(origin, self.tally, "skip", True, access=self.access, bad=self.bad)

    def build(self, task: Task, found: list[Parsed]) -> Rows:
        return task.build([each.sample for each in found], self.context(found))


def access_of(reader: object) -> Access | None:
    return getattr(reader, "access", None)


@dataclass
class _Collecting(BlockContext):
    bad: list[tuple[Origin, BadSample]] = field(default_factory=list)

    def reject(self, index: int, error: BadSample) -> None:
        if isinstance(error, Doubtful):
            super().reject(index, error)
        else:
            self.bad.append((self.origin(index), error))
