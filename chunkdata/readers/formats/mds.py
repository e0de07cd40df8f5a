"""Mosaic's MDS shards, whose layout LitData's chunks share. Numbers are little-endian.

    u32 n | u32 offsets[n + 1] | a copy of the settings (MDS only) | n samples

A chunk is a range of samples: one read for its offsets, and one for each piece.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError, require
from chunkdata.readers.content import Content, Wrapping
from chunkdata.readers.format import Format, count_ranges, damaged, part_range
from chunkdata.readers.formats.json_values import JsonDecoder
from chunkdata.readers.formats.mds_samples import ColumnDecoder
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import SLACK_BYTES, Limits
from chunkdata.readers.pieces import RECORD_OVERHEAD, Decoder, Piece
from chunkdata.readers.records import RawRecords
from chunkdata.storage.files import File

ReadRange = Callable[[int, int], bytes]
U32 = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]  # as a shard stores its counts and offsets

_SEQUENTIAL_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2"}
_WHOLE_CODECS = {"br": "brotli", "snappy": "snappy"}
_USUAL_EXPANSION = 32
_HELD_OFFSETS = 1 << 20


@dataclass(frozen=True)
class MdsFormat(Format):
    name = "mds"

    samples: int
    codec: str | None
    limits: Limits = field(repr=False)
    decoder: Decoder | None = field(repr=False)
    raw_bytes: int = field(default=0, repr=False)

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return 1 if self.codec else max(1, min(self.samples, count_ranges(file.size, chunk_bytes)))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        first, end = part_range(self.samples, part, parts)
        if self.codec:
            what = f"the offsets of its {self.samples} samples"
            self.check_expansion(file, what, file.size, 4 * self.samples)
        if self.codec in _SEQUENTIAL_CODECS:
            yield from self._from_start(file, needs)
        elif self.codec:
            data = self._expanded(file)
            for piece in self._range(file, lambda a, b: data[a:b], first, end, needs):
                piece.held = len(data)
                yield piece
        else:
            yield from self._range(file, file.read, first, end, needs)

    def _from_start(self, file: File, needs: Needs) -> Iterator[Piece]:
        wrapping = Wrapping(_SEQUENTIAL_CODECS[self.codec or ""])
        with wrapping.open(file) as content, ExitStack() as second:
            read = read_table = self._forward(file, content)
            if self.samples > _HELD_OFFSETS:  # Such a table is read beside the samples.
                read_table = self._forward(file, second.enter_context(wrapping.open(file)))
            for piece in self._range(file, read, 0, self.samples, needs, read_table):
                # Reading to the end also makes the codec check its sum.
                if piece.last and content.read(1):
                    raise damaged(file.path, "more follows its last sample")
                yield content.account(piece, piece.last)

    def _forward(self, file: File, content: Content) -> ReadRange:
        position = 0

        def read(start: int, stop: int) -> bytes:
            nonlocal position
            gap = start - max(position, 8 + 4 * self.samples)
            self.limits.check_record(gap - SLACK_BYTES, file.path)
            while position < start and (passed := content.read(min(start - position, 1 << 20))):
                position += len(passed)
            position = stop
            return content.read(stop - start)

        return read

    def _expanded(self, file: File) -> bytes:
        pa = require("pyarrow", "arrow", f"Reading shards compressed with {self.codec}")
        self.check_expansion(file, "its samples, by its index,", file.size, self.raw_bytes)
        stored, codec = file.read(0, file.size), _WHOLE_CODECS[self.codec or ""]
        try:
            return bytes(pa.decompress(stored, self.raw_bytes, codec, asbytes=True))
        except (OSError, pa.ArrowInvalid) as error:
            raise damaged(file.path, str(error).rstrip(".")) from error

    def check_expansion(self, file: File, what: str, stored: int, expanded: int) -> None:
        """For what is held whole. It is many records, so a lower limit on one does not apply."""
        if expanded > max(self.limits.record_bytes, Limits.record_bytes, _USUAL_EXPANSION * stored):
            raise ChunkDataError(
                f"{file.path}: {what} would expand from {stored} to {expanded} bytes at once. "
                "Check the file and its index; if that is intended, raise max_record_bytes."
            )

    def _range(
        self,
        file: File,
        read: ReadRange,
        first: int,
        end: int,
        needs: Needs,
        read_table: ReadRange | None = None,
    ) -> Iterator[Piece]:
        for base, offsets in self._offsets(file, read_table or read, first, end):
            for low, high in piece_bounds(offsets, needs.piece_bytes):
                start, stop = int(offsets[low]), int(offsets[high])
                if len(data := read(start, stop)) < stop - start:
                    raise damaged(file.path, f"it ends before sample {base + high - 1} does")
                piece = self.piece(file, data, offsets[low : high + 1] - start, base + low)
                piece.last = base + high == end
                yield piece

    def _offsets(
        self, file: File, read: ReadRange, first: int, end: int
    ) -> Iterator[tuple[int, Ints]]:
        """A bounded stretch of the table at a time, with the number of its first sample."""
        table, position = b"", 4 + 4 * first if first else 0
        for low in range(first, max(end, first + 1), _HELD_OFFSETS):
            high = min(end, low + _HELD_OFFSETS)
            table, position = table[-4:] + read(position, 8 + 4 * high), 8 + 4 * high
            if not low and table[:4] != self.samples.to_bytes(4, "little"):
                raise damaged(
                    file.path, f"it does not hold the {self.samples} samples of its index"
                )
            offsets = self.checked_offsets(file, table if low else table[4:], low, high)
            # Only a table of empty samples is huge and yet takes no room when compressed.
            is_empty = offsets[-1] - offsets[0] < (high - low) // 2
            if self.codec and len(table) > SLACK_BYTES and is_empty:
                raise damaged(file.path, f"its offsets leave no room for {self.samples} samples")
            if offsets[0] < 8 + 4 * self.samples:
                raise damaged(file.path, f"sample {low} has an impossible offset")
            yield low, offsets

    def checked_offsets(self, file: File, table: bytes, first: int, end: int) -> Ints:
        if len(table) != 4 * (end - first + 1):
            raise damaged(file.path, "it ends within its table of offsets")
        offsets = np.frombuffer(table, "<u4").astype(np.int64)
        if len(sizes := np.diff(offsets)):
            if sizes.min() < 0:
                raise damaged(file.path, f"sample {first + sizes.argmin()} has a negative size")
            self.limits.check_record(sizes.max(), f"{file.path}, sample {first + sizes.argmax()}")
        return offsets

    def piece(self, file: File, data: bytes, cuts: Ints, first: int) -> Piece:
        records = RawRecords(np.frombuffer(data, np.uint8), cuts)
        sizes, positions = np.diff(cuts) + RECORD_OVERHEAD, first + np.arange(len(records))
        extent = file.size * len(records) / self.samples
        return Piece(records, sizes, file.path, "sample", positions, self.decoder, extent)


def piece_bounds(offsets: Ints, piece_bytes: int) -> Iterator[tuple[int, int]]:
    """Ranges of records, of about equal size in the cache."""
    used = offsets - offsets[0] + RECORD_OVERHEAD * np.arange(len(offsets))
    count = max(1, round(int(used[-1]) / piece_bytes))
    cuts = np.searchsorted(used, used[-1] * np.arange(count + 1) // count)
    return pairwise(np.unique(cuts).tolist())


class Shard(NamedTuple):
    """One way in which a shard may be stored, as an index lists it."""

    name: str
    least_bytes: int
    format: Format


class _StoredFile(msgspec.Struct):
    basename: str
    bytes: U32


class _ListedShard(msgspec.Struct):
    format: str
    version: int
    samples: U32
    raw_data: _StoredFile
    zip_data: _StoredFile | None = None
    compression: str | None = None
    column_names: tuple[str, ...] = ()
    column_encodings: tuple[str, ...] = ()
    column_sizes: tuple[U32 | None, ...] = ()


def check_count(index: File, name: str, samples: int, size: int) -> None:
    if 8 + 4 * samples > size:
        raise damaged(index.path, f"{samples} samples do not fit in the {size} bytes of {name}")


def mds_shards(content: dict[str, Any], index: File, limits: Limits) -> Iterator[list[Shard]]:
    """For each shard of an `index.json`, the files of which any one will do."""

    @lru_cache
    def decoder(*columns: tuple[str, str, int | None]) -> ColumnDecoder:
        names, kinds, sizes = zip(*columns, strict=True)
        fixed_sizes = tuple(size or 0 for size in sizes)
        made = ColumnDecoder(names, kinds, fixed_sizes, JsonDecoder.within(limits))
        made.refuse_unknown_types(index.path)
        return made

    for entry in msgspec.convert(content["shards"], list[_ListedShard]):
        codec = entry.compression.partition(":")[0] if entry.compression else None
        known_codec = codec in (None, *_SEQUENTIAL_CODECS, *_WHOLE_CODECS)
        if (entry.format, entry.version) != ("mds", 2) or not known_codec:
            raise ChunkDataError(
                f"{index.path} lists shards of the format {entry.format!r}, which are not read in "
                f"version {entry.version} with compression {codec}. Write them with MDSWriter."
            )
        check_count(index, entry.raw_data.basename, entry.samples, entry.raw_data.bytes)
        columns = zip(entry.column_names, entry.column_encodings, entry.column_sizes, strict=True)
        shared = limits, decoder(*columns), entry.raw_data.bytes
        yield [
            Shard(stored.basename, stored.bytes, MdsFormat(entry.samples, its_codec, *shared))
            for stored, its_codec in ((entry.zip_data, codec), (entry.raw_data, None))
            if stored
        ]
