"""Splits and subsamples by a hash of each record, which needs no pass over the data."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from chunkdata.errors import BadSample, ChunkDataError
from chunkdata.hashing import digest
from chunkdata.randomness import derive, scramble
from chunkdata.readers.base import (
    ChunkDataReader,
    CustomReader,
    PieceReader,
    Reader,
    as_piece_reader,
)
from chunkdata.readers.folders.mask_files import MaskedRow
from chunkdata.readers.ids import IdDecoder
from chunkdata.readers.listings import Difference, ListedFile
from chunkdata.readers.needs import Needs
from chunkdata.readers.pieces import Decoder, Piece
from chunkdata.readers.records import RawRecords, Records
from chunkdata.readers.split_keys import side_hash
from chunkdata.tally import Tally

SplitKey = Callable[[Any], Any] | Literal["record"]

# Prose is split in passages of this size, so that a single book has enough of them.
_PASSAGE_BYTES = 16 << 10
_BY_TEXT, _BY_RECORD = " by prompt or text under ", " by content under "


def split(
    reader: ChunkDataReader,
    fractions: Mapping[str, float],
    *,
    seed: int = 0,
    key: SplitKey | None = None,
) -> dict[str, ChunkDataReader]:
    """Disjoint readers by name, such as `{"train": 0.99, "validation": 0.01}`.

    A sample's side follows from `seed` and its prompt, else its text, else all that it holds. So
    neither another id nor another file format moves it. With a function for `key`, it follows from
    `key(sample)`, which keeps groups together. With `key="record"`, from the record as stored.
    """
    values = list(fractions.values()) if isinstance(fractions, Mapping) else []
    if not values or min(values) <= 0 or not math.isclose(sum(values), 1):
        raise ValueError(
            f"fractions must map names to positive numbers that add up to 1, not {fractions!r}."
        )
    edges = [0.0, *accumulate(values[:-1]), 1.0]
    return {
        name: _subset(reader, low, high, ("split", seed), key)
        for name, (low, high) in zip(fractions, pairwise(edges), strict=True)
    }


def subsample(
    reader: ChunkDataReader, fraction: float, *, seed: int = 0, key: SplitKey | None = None
) -> ChunkDataReader:
    """A reader of about `fraction` of the records. A smaller one lies within a larger one."""
    if not 0 < fraction <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, not {fraction!r}.")
    return _subset(reader, 0, fraction, ("subsample", seed), key or "record")


def _subset(
    reader: ChunkDataReader, low: float, high: float, salt: tuple[str, int], key: SplitKey | None
) -> ChunkDataReader:
    if not callable(reader):
        raise ValueError("reader must be a ChunkDataReader. For paths, use open_reader.")
    if key not in (None, "record") and not callable(key):
        raise ValueError(f'key must be a function of a sample, or "record", not {key!r}.')
    # The depth keeps a split of a split independent of it, also under the same seed.
    depth = reader.sieve.depth + 1 if isinstance(reader, CustomSubset | _PieceSubset) else 0
    sieve = _Sieve(low, high, derive(*salt, depth), depth, key)
    if (ours := as_piece_reader(reader)) is not None:
        return _PieceSubset(ours, sieve)
    return (_SizedCustomSubset if isinstance(reader, Sized) else CustomSubset)(reader, sieve)


def adapted(reader: Reader, chunks: int) -> PieceReader:
    """Any reader under the one protocol that streams use."""
    if isinstance(reader, CustomSubset):
        return _PieceSubset(adapted(reader.whole, chunks), reader.sieve)
    ours = as_piece_reader(reader)
    return CustomReader(reader, chunks) if ours is None else ours


def unsplit(reader: Reader) -> Reader:
    return unsplit(reader.whole) if isinstance(reader, CustomSubset | _PieceSubset) else reader


def needs_of_whole(reader: PieceReader, needs: Needs) -> Needs:
    """Records must be the same whatever columns and EOS a task needs, or sides could overlap."""
    if not isinstance(reader, _PieceSubset):
        return needs
    return replace(needs, columns=None, eos_token_id=None, passage_bytes=_PASSAGE_BYTES)


def held_out_share(reader: Reader) -> float:
    """What the other sides have, if this is a side of a split by prompt or text."""
    if not isinstance(reader, CustomSubset | _PieceSubset) or reader.sieve.key:
        return 0.0
    return round(1 - reader.sieve.high + reader.sieve.low, 12)


def advice_on_key(saved: object, own: object) -> str:
    """For two fingerprints that differ: a sentence, if the cause is a new split or its rule."""
    if str(own).startswith(f"{saved}, part ") and _BY_TEXT in str(own):
        return "The run has trained on rows that a new split, or `validation`, would hold out. "
    if str(saved).count(_BY_RECORD) <= str(own).count(_BY_RECORD) or _BY_TEXT not in str(own):
        return ""
    return 'The state\'s split was by the stored record: pass key="record" to split to go on. '


@dataclass(frozen=True)
class _Sieve:
    """Keeps the records whose hash, as a number from 0 to 1, is from `low` up to `high`."""

    low: float
    high: float
    salt: int
    depth: int
    key: SplitKey | None

    def __str__(self) -> str:
        by = " by key under " if callable(self.key) else _BY_RECORD if self.key else _BY_TEXT
        return f"part {self.low:.9g} to {self.high:.9g}{by}{self.salt:x}"

    def keeps(
        self, records: Iterable[Any], decoder: Decoder | None = None, source: str = ""
    ) -> NDArray[np.bool_]:
        hashes = np.array([self._hash(record, decoder, source) for record in records], np.uint64)
        points = (scramble(hashes, self.salt) >> np.uint64(11)) / 2**53
        return np.asarray((self.low <= points) & (points < self.high))

    def apply(self, piece: Piece) -> Piece:
        own, decoder = piece.records, piece.decoder
        samples = decoder.decode_clean(own) if decoder and self.key is None else None
        if samples is None:
            kept = self.keeps(own, decoder, piece.source)
        else:
            kept = self.keeps(samples, None, piece.source)
        piece.tally.left_out["other_split"] += int((~kept).sum())
        records: Records = own.only(kept) if isinstance(own, RawRecords) else [*compress(own, kept)]
        return replace(
            piece, records=records, sizes=piece.sizes[kept], positions=piece.positions[kept]
        )

    def _hash(self, record: Any, decoder: Decoder | None, source: str) -> int:
        record = record["input_ids"] if type(record) is MaskedRow else record
        if self.key is None and decoder:
            try:
                record = decoder.decode(record, Tally())
            except BadSample:
                return 0  # It goes to one side, which reports it.
        elif callable(self.key):
            try:
                record = self.key(decoder.decode(record, Tally()) if decoder else record)
            except BadSample:
                return 0  # It goes to one side, which reports it.
            except Exception as error:
                raise ChunkDataError(
                    f"{source}: the split's key failed on {repr(record)[:80]} with "
                    f"{type(error).__name__}: {error}. Let it handle every sample."
                ) from error
        elif isinstance(decoder, IdDecoder):
            record = decoder.decode(record, Tally())
        elif decoder and isinstance(record, bytes):
            return zlib.crc32(record.strip())
        if not callable(self.key) and type(record) is dict and record.keys() == {"path", "bytes"}:
            # A raw file must stay on its side when its folder moves.
            record = record["bytes"] if record["path"] == source else record
        try:
            return int(digest(record), 16) if self.key else side_hash(record)
        except TypeError as error:
            raise ChunkDataError(
                f"These samples cannot be split by content: {error}. "
                "Pass key=, a function that gives a sample's id."
            ) from error


class _PieceSubset(PieceReader):
    def __init__(self, whole: PieceReader, sieve: _Sieve) -> None:
        super().__init__(whole.on_error)
        self.whole, self.sieve = whole, sieve
        self.is_custom, self.is_one_shot = whole.is_custom, whole.is_one_shot
        self.thread_safe = whole.thread_safe

    def listing(self) -> str:
        return self.whole.listing()

    def as_listed(self, entries: Sequence[ListedFile]) -> PieceReader:
        return _PieceSubset(self.whole.as_listed(entries), self.sieve)

    def compare(self, earlier: Sequence[str]) -> Difference:
        return self.whole.compare(earlier)

    def as_released(self) -> PieceReader:
        whole = self.whole.as_released()
        return self if whole is self.whole else _PieceSubset(whole, self.sieve)

    def path_of(self, index: int) -> str:
        return self.whole.path_of(index)

    def format_of(self, index: int) -> str:
        return self.whole.format_of(index)

    def lacks(self, index: int) -> bool:
        return self.whole.lacks(index)

    @property
    def concurrency(self) -> int:
        return self.whole.concurrency

    def __len__(self) -> int:
        return len(self.whole)

    @property
    def size(self) -> int:
        return self.whole.size

    def chunk_extents(self) -> NDArray[np.float64]:
        return self.whole.chunk_extents()

    def fingerprint(self) -> str:
        return f"{self.whole.fingerprint()}, {self.sieve}"

    def pieces(self, index: int, needs: Needs) -> Iterator[Piece]:
        return map(self.sieve.apply, self.whole.pieces(index, needs_of_whole(self, needs)))


class CustomSubset(ChunkDataReader):
    """Datasets read `whole` and apply the sieve themselves, so that they count the rest."""

    def __init__(self, whole: ChunkDataReader, sieve: _Sieve) -> None:
        self.whole, self.sieve = whole, sieve
        self.thread_safe = getattr(whole, "thread_safe", False)

    def __call__(self, index: int) -> Iterable[Any]:
        return (sample for sample in self.whole(index) if self.sieve.keeps([sample])[0])

    def fingerprint(self) -> str:
        return f"{getattr(self.whole, 'fingerprint', str)()}, {self.sieve}"


class _SizedCustomSubset(CustomSubset):
    def __len__(self) -> int:
        assert isinstance(self.whole, Sized)
        return len(self.whole)
