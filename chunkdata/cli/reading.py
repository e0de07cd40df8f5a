"""Reading pieces and building rows so that bad rows are collected, not raised."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from chunkdata.cli.output import progress
from chunkdata.errors import BadSample
from chunkdata.readers.base import PieceReader, probe
from chunkdata.readers.pieces import Needs, Origin, Piece
from chunkdata.reporting import Tally
from chunkdata.tasks.protocol import BlockContext, Rows, Task

_PROBES = 64
# Data that compresses better than this is sampled less, to bound memory and time.
_MOST_EXPANSION = 16


class Found(NamedTuple):
    """A parsed row."""

    sample: Any
    origin: Origin
    bytes: int


@dataclass
class Findings:
    bad: list[tuple[Origin, BadSample]] = field(default_factory=list)
    # What is dropped or changed without being bad.
    tally: Tally = field(default_factory=Tally)

    def decode(self, piece: Piece) -> list[Found]:
        self.tally.add(piece.tally)
        found = []
        for index, (record, size) in enumerate(zip(piece.records, piece.sizes, strict=True)):
            origin = piece.origin(index)
            try:
                sample = piece.decoder.decode(record, self.tally) if piece.decoder else record
                found.append(Found(sample, origin, int(size)))
            except BadSample as error:
                self.bad.append((origin, error))
        return found

    def context(self, found: list[Found]) -> BlockContext:
        return _Collecting(found, self)

    def build(self, task: Task, found: list[Found]) -> Rows:
        return task.build([each.sample for each in found], self.context(found))


class _Collecting(BlockContext):
    def __init__(self, found: list[Found], findings: Findings) -> None:
        super().__init__(lambda index: found[index].origin, findings.tally, "skip", True)
        self._bad = findings.bad

    def reject(self, index: int, error: BadSample) -> None:
        self._bad.append((self.origin(index), error))


def all_pieces(reader: PieceReader, needs: Needs) -> Iterator[Piece]:
    for index in range(len(reader)):
        yield from reader.pieces(index, needs)


@dataclass
class Drawn:
    """A sample of the data."""

    found: list[Found] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    records: int = 0
    bytes: float = 0  # as stored
    scale: float | None = None  # how many times it goes into the data; None if it is all of it


def draw(reader: PieceReader, budget: int, eos_token_id: int | None) -> Drawn:
    """Reads about `budget` stored bytes: everything, if there is no more than that."""
    needs = Needs(max(4096, budget // _PROBES), None, eos_token_id)
    drawn, room = Drawn(), budget * _MOST_EXPANSION
    records, stored = 0, 0.0
    with progress("Sampling", min(budget, reader.size)) as bar:
        for piece in probe(
            partial(reader.pieces, needs=needs), reader.chunk_extents(), budget, _PROBES
        ):
            if room > 0:
                drawn.found += drawn.findings.decode(piece)
                drawn.records += len(piece.records)
            records, room = records + len(piece.records), room - int(piece.sizes.sum())
            stored += piece.extent
            bar.update(piece.extent)
            # A stream shows what its records cost only when it next reads ahead.
            if room <= 0 and piece.extent:
                break
    drawn.bytes = stored * drawn.records / records if records else stored
    if room <= 0 or reader.size > budget:
        drawn.scale = reader.size / max(1, drawn.bytes)
    return drawn
