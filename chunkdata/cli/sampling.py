"""A sample of the data from evenly spaced places, weighted so that its sums estimate the whole."""

from dataclasses import dataclass, field

from chunkdata.cli.output import progress
from chunkdata.cli.reading import Findings, Found, spread_chunks
from chunkdata.readers.base import PieceReader
from chunkdata.readers.pieces import Needs, Piece

_PLACES = 32
_PIECES_PER_PLACE = 4
# Data that compresses better than this is sampled less, to bound memory and time.
_MOST_EXPANSION = 8


@dataclass
class Drawn:
    found: list[Found] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)  # how many rows each of `found` stands for
    findings: Findings = field(default_factory=Findings)
    records: int = 0
    estimated_records: float = 0
    bytes: float = 0
    complete: bool = True

    def add(self, pieces: list[Piece], weight: float) -> None:
        for piece in pieces:
            found = self.findings.decode(piece)
            self.found += found
            self.weights += [weight] * len(found)
            self.records += len(piece.records)
            self.estimated_records += weight * len(piece.records)
            self.bytes += piece.extent


def draw(reader: PieceReader, budget: int, eos_token_id: int | None) -> Drawn:
    """Reads about `budget` stored bytes: everything, if there is no more than that."""
    small = reader.size <= budget
    if small:
        extents = reader.chunk_extents() / max(1, reader.size)
        shares = dict(enumerate(extents.tolist()))
    else:
        shares = spread_chunks(reader, _PLACES)
    needs = Needs(max(4096, budget // (_PLACES * _PIECES_PER_PLACE)), None, eos_token_id)
    drawn = Drawn(complete=small)
    with progress("Sampling", min(budget, reader.size)) as bar:
        for index, share in shares.items():
            pieces, whole = _read_start(reader, index, needs, share * budget)
            bar.update(sum(piece.extent for piece in pieces))
            drawn.complete &= whole
            if not whole and len(pieces) > 1 and any(piece.extent for piece in pieces[1:]):
                del pieces[0]  # Its extent includes what a decompressor has read ahead.
            extent = sum(piece.extent for piece in pieces)
            drawn.add(
                pieces, 1 if (small and whole) or not extent else share * reader.size / extent
            )
    return drawn


def _read_start(
    reader: PieceReader, index: int, needs: Needs, quota: float
) -> tuple[list[Piece], bool]:
    """A chunk's first pieces, and whether they are all of it."""
    pieces, stored, expanded = [], 0.0, 0
    for piece in reader.pieces(index, needs):
        pieces.append(piece)
        stored += piece.extent
        expanded += int(piece.sizes.sum())
        if not piece.last and (stored > quota or expanded > quota * _MOST_EXPANSION):
            return pieces, False
    return pieces, True
