"""Side files that say where the documents among flat tokens end.

    Dolma, OLMo   a.csv.gz beside a.npy     a row for each document: start, end, and maybe more
    datatrove     a.ds.index beside a.ds    u64 end of each document

The ids are cut at their EOS tokens as ever, and also at each listed end that has none.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError
from chunkdata.readers.content import Head, Wrapping
from chunkdata.readers.ids import IdDecoder
from chunkdata.readers.pieces import RECORD_OVERHEAD, Piece
from chunkdata.readers.records import RawRecords
from chunkdata.storage.codecs import codec_of
from chunkdata.storage.files import File
from chunkdata.storage.memo import Memo

ReadIds = Callable[[int, int], NDArray[Any]]

_ROW = re.compile(rb"^\d+,(\d{1,18})(?=[,\r\n])", re.MULTILINE)
_BLOCK_BYTES = 256 << 10
# Chunks come from all files in turn, so reading each large side file whole would take longer than
# the tokens do. That is done only if a document among the first tokens lacks its EOS.
_LARGE_BYTES = 1 << 20
_JUDGED_TOKENS = 1 << 20

_known_ends: Memo[Ints] = Memo(64)
_known_needs: Memo[bool] = Memo(1 << 16)


def holds_boundaries(file: File) -> bool:
    if file.name.endswith(".ds.index"):
        return file.size > 0 and file.size % 8 == 0
    if not file.name.endswith(".csv.gz"):
        return False
    return bool(re.match(rb"0,\d+[,\r\n]", Head(file).content(32)))


def boundaries_of(tokens: File) -> "Boundaries | None":
    stem, _, suffix = tokens.name.rpartition(".")
    name = {"npy": f"{stem}.csv.gz", "ds": f"{stem}.ds.index"}.get(suffix)
    side = tokens.sibling(name) if name else None
    return Boundaries(side) if side and holds_boundaries(side) else None


@dataclass(frozen=True)
class Boundaries:
    file: File

    def followed(
        self, pieces: Iterator[Piece], read: ReadIds, tokens: int, eos: int
    ) -> Iterator[Piece]:
        """The pieces of a file of so many tokens. Those whose EOS tokens agree are unchanged."""
        if self.file.size > _LARGE_BYTES and not self._is_needed(read, tokens, eos):
            yield from pieces
            return
        ends = _known_ends.of(self.file, lambda: self._ends_until(tokens + 1))
        if ends[-1] != tokens or (np.diff(ends, prepend=0) < 0).any():
            raise ChunkDataError(
                f"{self.file.path} does not fit the {tokens} tokens beside it: its documents end "
                f"at {ends[-1]}, or are out of order. Check dtype, and that both files are "
                "complete. If it is from another run, remove it."
            )
        for piece in pieces:
            yield _cut_at(ends, piece, eos)

    def _is_needed(self, read: ReadIds, tokens: int, eos: int) -> bool:
        def lacks_an_eos() -> bool:
            ids = read(0, min(tokens, _JUDGED_TOKENS))
            ends = self._ends_until(len(ids))
            return bool((ids[ends[(ends > 0) & (ends <= len(ids))] - 1] != eos).any())

        return _known_needs.of(self.file, lacks_an_eos, eos)

    def _ends_until(self, token: int) -> Ints:
        """The first ends: all before that token, and maybe more."""
        is_table = self.file.name.endswith(".csv.gz")
        blocks, rest = [np.zeros(1, np.int64)], b""
        with Wrapping(codec_of(self.file.read(0, 16)) if is_table else None).open(
            self.file
        ) as content:
            while blocks[-1][-1] < token and (data := content.read(_BLOCK_BYTES)):
                if is_table:
                    more = b"" if len(data) == _BLOCK_BYTES else b"\n"
                    lines, _, rest = (rest[:_BLOCK_BYTES] + data + more).rpartition(b"\n")
                    ends = np.fromiter(map(int, _ROW.findall(lines + b"\n")), np.int64)
                else:
                    ends = np.frombuffer(data, "<i8")
                if len(ends):
                    blocks.append(ends)
        return np.concatenate(blocks)


def _cut_at(ends: Ints, piece: Piece, eos: int) -> Piece:
    records, decoder = piece.records, piece.decoder
    if not len(records):
        return piece
    assert isinstance(records, RawRecords) and isinstance(decoder, IdDecoder)
    ids, first = records.data.view(decoder.dtype), int(piece.positions[0])
    low, high = np.searchsorted(ends, [first + 1, first + len(ids)])
    inner = ends[low:high] - first
    cuts = np.union1d(records.cuts, inner[ids[inner - 1] != eos] * ids.itemsize)
    return replace(
        piece,
        records=RawRecords(records.data, cuts),
        sizes=np.diff(cuts) + RECORD_OVERHEAD,
        positions=first + cuts[:-1] // ids.itemsize,
    )
