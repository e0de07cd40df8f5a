"""The output of `optimize` and `tokenize`: standard files, and a manifest that vouches for them."""

import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from chunkdata.common.arrays import Ints
from chunkdata.common.checks import require
from chunkdata.errors import ChunkDataError
from chunkdata.readers.files import Format, count_ranges, damaged, part_range
from chunkdata.readers.pieces import RECORD_OVERHEAD, Needs, Piece
from chunkdata.readers.stored import Kind, StoredDecoder, batch_values
from chunkdata.storage.files import File

MANIFEST = "chunkdata.json"
VERSION = 1
PART_NAME = re.compile(r"part-\d{10}-\d{5,}\.(arrow|bin|idx)")


class Part(msgspec.Struct, omit_defaults=True):
    """One file of the output."""

    name: str
    size: int
    samples: int = 0
    # For Arrow files: the samples' type, and each record batch's offset, size, rows and CRC-32.
    kind: Kind | None = None
    batches: list[tuple[int, int, int, int]] = []


class Manifest(msgspec.Struct):
    version: int
    finished: bool
    job: dict[str, Any]  # what wrote it; an unfinished run is continued only by an equal job
    left_out: dict[str, int] = {}
    changed: dict[str, int] = {}
    files: list[Part] = []


class _Versioned(msgspec.Struct):
    version: int


def parse_manifest(data: bytes, path: str) -> Manifest:
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version == VERSION:
            return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise damaged(path, str(error)) from error
    raise ChunkDataError(
        f"{path} has format version {version}, and this chunkdata reads {VERSION}. "
        "Upgrade chunkdata."
    )


@dataclass(frozen=True)
class OptimizedFormat(Format):
    """A chunk is a range of record batches, which the manifest locates: one read for each."""

    name = "arrow"

    decoder: StoredDecoder = field(repr=False)
    batches: Ints = field(repr=False)
    check: str

    @classmethod
    def of(cls, part: Part) -> "OptimizedFormat":
        batches = np.array(part.batches, "<i8")
        decoder = StoredDecoder(msgspec.json.encode(part.kind))
        return cls(decoder, batches, f"{zlib.crc32(batches.tobytes()):08x}")

    def count_parts(self, file: File, chunk_bytes: int) -> int:
        return min(len(self.batches), count_ranges(file.size, chunk_bytes))

    def pieces(self, file: File, part: int, parts: int, needs: Needs) -> Iterator[Piece]:
        kind = self.decoder.kind
        first, end = part_range(len(self.batches), part, parts)
        row = int(self.batches[:first, 2].sum())
        for number in range(first, end):
            offset, size, rows, check = self.batches[number].tolist()
            data = file.read(offset, offset + size)
            if zlib.crc32(data) != check:
                raise damaged(file.path, f"rows {row} to {row + rows - 1} fail their checksum")
            stored = batch_values(kind, _read_batch(data, kind))
            records = list(map(msgspec.msgpack.encode, stored))
            yield Piece(
                records,
                np.fromiter(map(len, records), np.int64, rows) + RECORD_OVERHEAD,
                file.path,
                "row",
                row + np.arange(rows),
                self.decoder,
                extent=size * file.size / int(self.batches[:, 1].sum()),
                last=number == end - 1,
            )
            row += rows


def _read_batch(data: bytes, kind: Kind) -> Any:
    pa = require("pyarrow", "arrow", "Reading the output of optimize")
    return pa.ipc.read_record_batch(pa.py_buffer(data), kind.schema(pa))


def resolve_optimized(files: list[File]) -> tuple[list[File], dict[str, Format]]:
    """The files less any manifest, which stands for its output, and formats for our Arrow files.

    Refuses output that is unfinished or incomplete. Other files pass through.
    """
    listed = {file.path: file for file in files}
    outputs: dict[str, dict[str, Part] | None] = {}
    found: dict[str, File] = {}  # a manifest and a listing may both bring a part along
    formats: dict[str, Format] = {}

    def admit(file: File, parts: dict[str, Part]) -> None:
        part = parts.get(file.name)
        if part is None:
            raise ChunkDataError(
                f"{file.path} is not in the {MANIFEST} beside it, so it is from another run. "
                "Give each output a folder of its own."
            )
        if file.size != part.size:
            raise damaged(file.path, f"it has {file.size} bytes instead of {part.size}")
        found[file.identity or file.path] = file
        if part.kind and file.path not in formats:
            formats[file.path] = OptimizedFormat.of(part)

    for file in files:
        if file.name != MANIFEST and not PART_NAME.fullmatch(file.name):
            found[file.identity or file.path] = file
            continue
        folder = file.path.removesuffix(file.name)
        if folder not in outputs:
            outputs[folder] = _finished_parts(file)
        parts = outputs[folder]
        if parts is None:
            found[file.identity or file.path] = file
        elif file.name != MANIFEST:
            admit(file, parts)
        else:
            for name in parts:
                member = listed.get(folder + name) or file.sibling(name)
                if member is None:
                    raise ChunkDataError(f"{folder}{name} is missing. Copy the whole output.")
                admit(member, parts)
    return list(found.values()), formats


def _finished_parts(member: File) -> dict[str, Part] | None:
    """What the folder's manifest lists. None for Megatron files that were copied without it."""
    file = member if member.name == MANIFEST else member.sibling(MANIFEST)
    if file is None:
        if member.name.endswith(".arrow"):
            raise ChunkDataError(
                f"{member.path} was written by optimize, but has no {MANIFEST} beside it to give "
                "its types and say that it is whole. Copy the whole output."
            )
        return None
    manifest = parse_manifest(file.read(0, file.size), file.path)
    if not manifest.finished:
        raise ChunkDataError(
            f"The output in {os.path.dirname(file.path)} is unfinished: its job is still running, "
            "failed or was killed. Run the same job again; it continues where it stopped."
        )
    return {part.name: part for part in manifest.files}
