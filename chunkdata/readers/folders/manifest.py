"""The manifest that vouches for the output of `optimize` and `tokenize`."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from chunkdata.errors import ChunkDataError
from chunkdata.readers.folders.clutter import folder_of
from chunkdata.readers.format import Format, damaged
from chunkdata.readers.formats.optimized import Kind, OptimizedFormat
from chunkdata.readers.ids import with_edges
from chunkdata.readers.pieces import Piece
from chunkdata.storage.files import File

MANIFEST = "chunkdata.json"
VERSION = 1
PART_NAME = re.compile(r"part-\d{10}-\d{5,}\.(arrow|bin|idx)")


class OutputFile(msgspec.Struct, omit_defaults=True):
    """One file of the output."""

    name: str
    size: int
    samples: int = 0
    # For Arrow files: the samples' type, and each record batch's offset, size, rows and CRC-32.
    kind: Kind | None = None
    batches: list[tuple[int, int, int, int]] = []
    # For Megatron files: ranges of the entries that are not the start, or the end, of their text.
    unopened: list[tuple[int, int]] = []
    unclosed: list[tuple[int, int]] = []


class Manifest(msgspec.Struct):
    version: int
    finished: bool
    job: dict[str, Any]  # what wrote it; an unfinished run is continued only by an equal job
    left_out: dict[str, int] = {}
    changed: dict[str, int] = {}
    files: list[OutputFile] = []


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


class Outputs(NamedTuple):
    files: list[File]  # less any manifest
    formats: dict[str, Format]  # of our Arrow files, by path
    tokenizer: str | None  # of their ids
    in_passages: dict[str, OutputFile]  # the Megatron files that hold parts of texts, by path


def resolve_optimized(files: list[File]) -> Outputs:
    """A manifest stands for its output, which must be finished and whole. Others pass through."""
    listed = {file.path: file for file in files}
    outputs: dict[str, dict[str, OutputFile] | None] = {}
    found: dict[str, File] = {}  # a manifest and a listing may both bring a part along
    formats: dict[str, Format] = {}
    in_passages: dict[str, OutputFile] = {}
    tokenizers: dict[str, str] = {}  # a folder for each fingerprint

    def admit(file: File, parts: dict[str, OutputFile]) -> None:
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
            formats[file.path] = OptimizedFormat.holding(part.kind, part.batches)
        if part.unopened or part.unclosed:
            in_passages[file.path] = part

    for file in files:
        folder = folder_of(file)
        is_ours = file.name == MANIFEST or PART_NAME.fullmatch(file.name)
        if is_ours and folder not in outputs:
            manifest = _finished_manifest(file)
            outputs[folder] = {part.name: part for part in manifest.files} if manifest else None
            if manifest and manifest.job.get("tokenizer"):
                tokenizers[manifest.job["tokenizer"]] = folder
        parts = outputs[folder] if is_ours else None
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
    if len(tokenizers) > 1:
        made = " and ".join(f"{folder} ({each})" for each, folder in tokenizers.items())
        raise ChunkDataError(
            f"{made} were made with different tokenizers, so their ids mean different things. "
            "Tokenize all of the data with one."
        )
    return Outputs(list(found.values()), formats, next(iter(tokenizers), None), in_passages)


def as_passages(pieces: Iterator[Piece], part: OutputFile) -> Iterator[Piece]:
    """A Megatron file's documents, of which only the ends of a text get a BOS or an EOS."""
    edges = [np.array(each, np.int64).reshape(-1) for each in (part.unopened, part.unclosed)]
    for piece in pieces:
        if piece.unit != "document":
            yield piece
            continue
        opens, closes = (each.searchsorted(piece.positions, "right") % 2 == 0 for each in edges)
        yield from with_edges(piece, opens, closes)


def _finished_manifest(member: File) -> Manifest | None:
    """None for Megatron files that were copied without it."""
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
    return manifest
