"""LitData's chunks. Each has one of three layouts, which only its own bytes tell.

    plain     as an MDS shard; zstd may wrap the whole file, or each sample
    framed    a header | u32 offsets[n + 1] | a table of frames | zstd frames of many samples each
    Arrow     unused offsets | an Arrow file | u32 size of that file | a magic

A token chunk's samples are bare ids.
"""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import repeat
from typing import Annotated, Any, NamedTuple, cast

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError
from chunkdata.readers.format import Format, damaged, part_range
from chunkdata.readers.formats.arrow import ArrowFileFormat
from chunkdata.readers.formats.litdata_samples import BARE_ARRAYS, LeafDecoder
from chunkdata.readers.formats.mds import U32, MdsFormat, Shard, check_count, piece_bounds
from chunkdata.readers.formats.mds_samples import ColumnDecoder
from chunkdata.readers.formats.token_arrays import FlatTokensFormat
from chunkdata.readers.ids import IdDecoder
from chunkdata.readers.needs import Needs
from chunkdata.readers.options import Limits
from chunkdata.readers.pieces import Decoder, Piece
from chunkdata.readers.records import RawRecords
from chunkdata.storage.codecs import codec_of
from chunkdata.storage.files import File
from chunkdata.storage.memo import Memo

_FRAMED_MAGIC = b"LDFZ01\0\0"
# The magic, a version, flags, and the numbers of samples, of samples in a frame, and of frames.
_FRAMED_HEADER = struct.Struct("<8sHHIII")
# The first sample, the number of samples, the offset, and the sizes compressed and expanded.
_FRAME = struct.Struct("<IIQII")
_ARROW_MAGIC = b"LDARW01\0"
_ARROW_BATCH_ROWS = 256
# Token chunks with longer samples than this, on average, are cut up like flat tokens.
_LONGEST_DOCUMENTS = 32768
# For a sample, the last token before it and its first. Fewer if either is lacking.
_Around = Callable[[int], list[int]]


class _Section(NamedTuple):
    """Stands in for the Arrow file within a chunk."""

    file: File
    start: int
    size: int

    @property
    def path(self) -> str:
        return self.file.path

    def read(self, start: int, stop: int) -> bytes:
        return self.file.read(self.start + start, self.start + min(stop, self.size))


_known_ends: Memo[tuple[bytes, bytes]] = Memo(1 << 16)


def _ends(file: File) -> tuple[bytes, bytes]:
    spans = (0, _FRAMED_HEADER.size), (max(0, file.size - 12), file.size)
    return _known_ends.of(file, lambda: (file.read(*spans[0]), file.read(*spans[1])))


@dataclass(frozen=True)
class LitDataFormat(MdsFormat):
    name = "litdata"

    unit: int = 1  # samples that are stored together
    each_compressed: bool = field(default=False, repr=False)

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return min(super().count_parts(file, chunk_bytes), max(1, -(-self.samples // self.unit)))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        head, tail = (b"", b"") if self.codec else _ends(file)
        if tail.endswith(_ARROW_MAGIC):
            return self._arrow(file, int.from_bytes(tail[:4], "little"), part, parts, needs)
        if isinstance(self.decoder, ColumnDecoder):
            self.decoder.refuse_unknown_types(file.path)
        if head.startswith(_FRAMED_MAGIC):
            return self._framed(file, head.ljust(_FRAMED_HEADER.size), part, parts, needs)
        pieces = super().pieces(file, part, parts, needs)
        eos = needs.eos_token_id
        if not isinstance(self.decoder, IdDecoder) or eos is None or self.each_compressed:
            return pieces
        return _ended_by_separators(pieces, eos, partial(self._around, file, self.decoder.dtype))

    def _around(self, file: File, dtype: np.dtype[Any], sample: int) -> list[int]:
        """Only a plain chunk has several parts, so no other is asked about an inner sample."""
        if not 0 < sample < self.samples:
            return []
        table = file.read(4 * sample, 12 + 4 * sample)
        before, start, stop = self.checked_offsets(file, table, sample - 1, sample + 1).tolist()
        data = file.read(max(before, start - dtype.itemsize), min(stop, start + dtype.itemsize))
        return list(np.frombuffer(data, dtype, len(data) // dtype.itemsize))

    def _arrow(self, file: File, size: int, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        section = cast(File, _Section(file, max(0, file.size - 12 - size), size))
        for piece in ArrowFileFormat(self.limits).pieces(section, part, parts, needs):
            piece.extent *= file.size / size
            yield piece

    def _framed(
        self, file: File, head: bytes, part: int, parts: int, needs: Needs
    ) -> Iterator[Piece]:
        _, version, _, samples, per_frame, frames = _FRAMED_HEADER.unpack(head)
        table_at = _FRAMED_HEADER.size + 4 * (samples + 1)
        fitting = per_frame and frames == -(-samples // per_frame)
        whole = table_at + frames * _FRAME.size <= file.size
        if (version, samples) != (1, self.samples) or not fitting or not whole:
            raise damaged(file.path, "its header of frames does not fit its index")
        low, high = part_range(frames, part, parts)
        first, end = low * per_frame, min(high * per_frame, samples)
        table = file.read(_FRAMED_HEADER.size + 4 * first, _FRAMED_HEADER.size + 4 * (end + 1))
        offsets = self.checked_offsets(file, table, first, end)
        table = file.read(table_at + low * _FRAME.size, table_at + high * _FRAME.size)
        places = [(at, at + size) for _, _, at, size, _ in _FRAME.iter_unpack(table)]
        edges = np.append(np.arange(0, end - first, per_frame), end - first)
        for start, stop in piece_bounds(offsets[edges], needs.piece_bytes):
            base = places[start][0]
            stored = memoryview(file.read(base, places[stop - 1][1]))
            compressed = [stored[a - base : b - base] for a, b in places[start:stop]]
            sizes = np.diff(offsets[edges[start : stop + 1]]).tolist()
            what = f"the samples from {first + edges[start]} on"
            self.check_expansion(file, what, len(stored), sum(sizes))
            data = b"".join(map(_expand, repeat(file), compressed, sizes))
            cuts = offsets[edges[start] : edges[stop] + 1]
            piece = super().piece(file, data, cuts - cuts[0], first + int(edges[start]))
            piece.last = stop == len(places)
            yield piece

    def piece(self, file: File, data: bytes, cuts: Ints, first: int) -> Piece:
        if self.each_compressed and codec_of(data[:16]):
            frames = [each.data for each in np.split(np.frombuffer(data, np.uint8), cuts[1:-1])]
            sizes = [_declared_size(file, frame) for frame in frames]
            for number, size in enumerate(sizes, first):
                self.limits.check_record(size, f"{file.path}, sample {number}")
            self.check_expansion(file, f"the samples from {first} on", len(data), sum(sizes))
            data, cuts = b"".join(map(_expand, repeat(file), frames, sizes)), np.cumsum([0, *sizes])
        if isinstance(self.decoder, IdDecoder) and (cuts % self.decoder.dtype.itemsize).any():
            raise damaged(file.path, f"the samples from {first} on are no whole numbers of tokens")
        return super().piece(file, data, cuts, first)


def _declared_size(file: File, frame: memoryview) -> int:
    try:
        return zstandard.frame_content_size(frame)
    except zstandard.ZstdError as error:
        raise damaged(file.path, str(error)) from error


def _expand(file: File, frame: memoryview, size: int) -> bytes:
    if _declared_size(file, frame) != size:
        raise damaged(file.path, "a zstd frame does not have the size of its samples")
    try:
        return zstandard.decompress(frame)
    except zstandard.ZstdError as error:
        raise damaged(file.path, str(error)) from error


class _ListedChunk(msgspec.Struct):
    filename: str
    chunk_size: U32
    chunk_bytes: Annotated[int, msgspec.Meta(ge=0)]
    dim: U32 | None = None  # its tokens


class _IndexConfig(msgspec.Struct):
    data_format: tuple[str, ...] | None = None
    data_spec: str | None = None
    item_loader: str = "PyTreeLoader"
    encryption: Any = None
    compression_level: str | None = None
    compression_batch_size: U32 | None = None
    types: Any = None


def litdata_shards(content: dict[str, Any], index: File, limits: Limits) -> Iterator[list[Shard]]:
    """For each chunk of an `index.json`, the files of which any one will do."""
    path = index.path
    entries = msgspec.convert(content["chunks"], list[_ListedChunk])
    config = msgspec.convert(content["config"] or {}, _IndexConfig)
    if config.encryption or config.item_loader not in ("PyTreeLoader", "TokensLoader"):
        what = "encrypted chunks" if config.encryption else f"files for {config.item_loader}"
        raise ChunkDataError(
            f"{path} lists {what}, which are not read. For Parquet files, name their folder; "
            "otherwise give LitData's dataset to SequenceReader."
        )
    if not entries:
        return
    decoder = _decoder(config, any(entry.dim for entry in entries), path, limits)
    unit = config.compression_batch_size or 1
    if isinstance(decoder, LeafDecoder):
        # In the Arrow layout, the types that the index gives do not apply.
        first = index.sibling(entries[0].filename)
        if first and _ends(first)[1].endswith(_ARROW_MAGIC):
            unit = _ARROW_BATCH_ROWS
        elif first and (first.size >= entries[0].chunk_bytes or ".zstd" in first.name):
            decoder.refuse_unknown_types(path)
    each_compressed = config.compression_level == "sample"

    def shard(entry: _ListedChunk, name: str) -> Shard:
        codec = "zstd" if ".zstd" in name else None
        form: Format = LitDataFormat(
            entry.chunk_size, codec, limits, decoder, 0, unit, each_compressed
        )
        long = (entry.dim or 0) > _LONGEST_DOCUMENTS * entry.chunk_size
        if isinstance(decoder, IdDecoder) and long and not codec:
            check_count(index, name, entry.chunk_size, entry.chunk_bytes)
            form = FlatTokensFormat(decoder.dtype.str, 8 + 4 * entry.chunk_size)
        return Shard(name, 1 if codec else entry.chunk_bytes, form)

    for entry in entries:
        # LitData unpacks a chunk that it reads from a disk, and deletes the original.
        unpacked = re.sub(r"\.zstd(:\d+)?(?=\.bin$)", "", entry.filename)
        yield [shard(entry, name) for name in dict.fromkeys([entry.filename, unpacked])]


def _decoder(config: _IndexConfig, has_tokens: bool, path: str, limits: Limits) -> Decoder:
    kinds = config.data_format or ("",)
    if has_tokens or config.item_loader == "TokensLoader":
        dtype = BARE_ARRAYS.get(kinds[0], np.dtype(object))
        if dtype.kind not in "iu":
            raise ChunkDataError(f"{path} lists tokens of the type {kinds[0]!r}. Write integers.")
        # LitData adds no EOS to a sample, so these already hold any that they should.
        return IdDecoder(dtype, are_spans=True)
    return LeafDecoder.of(config.data_spec or "", kinds, path, limits)


def _ended_by_separators(pieces: Iterator[Piece], eos: int, around: _Around) -> Iterator[Piece]:
    """For samples that begin with the separator, as where BOS and EOS are one token.

    Among flat tokens that token ends the document before it. So it moves to the sample before,
    unless that is empty or has its own. Sizes in the cache stay, since the order of a run depends
    on them. `around` is asked only about the ends of a part, and only if they may need a move.
    """

    def moves_at(sample: int) -> bool:
        tokens = around(sample)
        return len(tokens) == 2 and tokens[0] != eos == tokens[1]

    gives: bool | None = None
    piece = next(pieces, None)
    while piece is not None:
        ids, cuts = _tokens(piece)
        opens, is_open = _edges(ids, cuts, eos)
        first, after, takes = int(piece.positions[0]), None, False
        if gives is None:
            gives = bool(opens[0]) and moves_at(first)
        if is_open[-1] and piece.last:
            takes = moves_at(first + len(opens))
        elif is_open[-1]:
            after = next(pieces)
            takes = bool(_edges(*_tokens(after), eos)[0][0])
        moves = np.concatenate([[gives], is_open[:-1] & opens[1:], [takes]])
        if moves.any():
            cuts = cuts + moves
            data = np.append(ids, np.array([eos], ids.dtype))[cuts[0] : cuts[-1]].view(np.uint8)
            piece = replace(piece, records=RawRecords(data, (cuts - cuts[0]) * ids.itemsize))
        del ids  # The chunk may stay open for long.
        yield piece
        piece, gives = after or next(pieces, None), takes


def _tokens(piece: Piece) -> tuple[NDArray[Any], Ints]:
    assert isinstance(piece.records, RawRecords) and isinstance(piece.decoder, IdDecoder)
    ids = piece.records.data.view(piece.decoder.dtype)
    return ids, piece.records.cuts // ids.itemsize


def _edges(ids: NDArray[Any], cuts: Ints, eos: int) -> NDArray[np.bool_]:
    """For each sample, whether it begins with the separator, and whether it ends in another id."""
    filled = np.diff(cuts) > 0
    edges = np.zeros((2, len(filled)), np.bool_)
    edges[:, filled] = ids[cuts[:-1][filled]] == eos, ids[cuts[1:][filled] - 1] != eos
    return edges
