"""Parsing records and building rows so that bad ones are collected, not raised."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chunkdata.errors import BadSample, Doubtful
from chunkdata.readers.origins import Origin
from chunkdata.readers.pieces import Piece
from chunkdata.storage.access import Access
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.rows import Rows


class Parsed(NamedTuple):
    sample: Any
    origin: Origin
    bytes: int


@dataclass
class Findings:
    bad: list[tuple[Origin, BadSample]] = field(default_factory=list)
    # What is dropped or changed without being bad.
    tally: Tally = field(default_factory=Tally)
    access: Access | None = None  # to the images that rows name

    def decode(self, piece: Piece) -> list[Parsed]:
        self.tally.add(piece.tally)
        found = []
        for index, (record, size) in enumerate(zip(piece.records, piece.sizes, strict=True)):
            origin = piece.origin(index)
            try:
                sample = piece.decoder.decode(record, self.tally) if piece.decoder else record
                found.append(Parsed(sample, origin, int(size)))
            except BadSample as error:
                self.bad.append((origin, error))
        return found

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
