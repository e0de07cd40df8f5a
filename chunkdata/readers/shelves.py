"""Finding the files and documents that names stand for."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chunkdata.arguments import suggest
from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError
from chunkdata.readers.base import CustomReader, PieceReader
from chunkdata.readers.files import FileReader
from chunkdata.readers.format import Format
from chunkdata.readers.ids import document_starts
from chunkdata.readers.names import within
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import LineCounter
from chunkdata.readers.subset import needs_of_whole, unsplit
from chunkdata.storage.files import File
from chunkdata.storage.urls import resolve

_IN_MEMORY = "the table in memory", "tokens in memory"


class Shelf:
    """What a reader's documents lie in: its files, or else its chunks or its table."""

    def __init__(self, reader: PieceReader) -> None:
        self._reader, self._whole = reader, unsplit(reader)
        files = getattr(self._whole, "files", ())
        self.files: dict[str, tuple[File, Format]] = {each[0].path: each for each in files}

    @cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        paths = defaultdict[str, list[str]](list)
        for path in self.files:
            paths[os.path.basename(path)].append(path)
        return dict(paths)

    @cached_property
    def _shared(self) -> int:
        """The length of the folder that all files are in."""
        return os.path.commonprefix([*self.files]).replace(os.sep, "/").rfind("/") + 1  # noqa: RUF071

    @property
    def owner(self) -> object:
        """The same for all sides of a split."""
        return self._whole.reader if isinstance(self._whole, CustomReader) else self._whole

    def ending_in(self, name: str) -> list[str]:
        if isinstance(self._whole, CustomReader):
            chunk = re.fullmatch(r".+, chunk (\d{1,18})", name)
            is_there = chunk and (index := int(chunk[1])) < len(self._whole)
            return [name] if is_there and name == self._whole.name_of(index) else []
        if not self.files:
            return [name] if name in _IN_MEMORY else []
        ending, paths = os.sep + os.path.normpath(name), self._by_last_part
        return [path for path in paths.get(os.path.basename(name), ()) if path.endswith(ending)]

    def lasting_name(self, path: str) -> tuple[str, int]:
        """A name and a size that still tell the file when its folder has moved."""
        return (path[self._shared :], self.files[path][0].size) if self.files else (path, 0)

    def known_as(self, name: str, size: int) -> list[str]:
        """The files of a lasting name. One that has grown is the same, unless another fits."""
        paths = self.ending_in(name)
        alike = [path for path in paths if self.lasting_name(path)[1] == size]
        for some in (alike, paths):
            if exact := [path for path in some if self.lasting_name(path)[0] == name]:
                return exact
        return alike or paths

    def scan(self, path: str, needs: Needs) -> Iterator["Scanned"]:
        """A file's documents from its start on. Nothing is parsed or tokenized."""
        assert isinstance(self._whole, FileReader)
        reader, rows = FileReader([self.files[path]], self._whole.chunk_bytes), 0
        eos_id = needs.eos_token_id if needs.documents and not needs.is_transformed else None
        needs, lines = needs_of_whole(self._reader, needs), LineCounter(self.files[path][0])
        for piece in (each for index in range(len(reader)) for each in reader.pieces(index, needs)):
            positions = piece.positions if eos_id is None else document_starts(piece, eos_id)
            numbers = positions
            if piece.unit == "byte":
                numbers = lines.lines_at(positions)
            elif needs_counting(piece.unit):
                numbers = rows + np.arange(len(positions))
            rows += len(positions)
            yield Scanned(piece.unit, positions, numbers, int(piece.sizes.sum()))


class Scanned(NamedTuple):
    """Documents of a file that lie side by side."""

    unit: str
    positions: Ints  # as their origins have them
    numbers: Ints  # as in "a.jsonl:17"
    size: int

    @property
    def noun(self) -> str:
        """For `numbers`."""
        return {"byte": "line"}.get(self.unit, self.unit.rpartition(" ")[2])


def needs_counting(unit: str) -> bool:
    """Whether a line or row is found only by reading the file from its start."""
    return unit == "byte" or unit.endswith(", row")


def may_mix(unit: str, other: str) -> bool:
    """Whether one file can have both. A very long document of a token file goes by its tokens."""
    nouns = {each.rpartition(" ")[2] for each in (unit, other)}
    return len(nouns) == 1 or nouns in ({"token", "document"}, {"token", "row"})


def find_file(
    name: str, shelves: Mapping[str, Shelf], folder: str = "", others: Collection[str] = ()
) -> tuple[str, list[str]]:
    """The file that is meant, and the sources that have it. The end of its path is enough.

    A source that is asked alone has the name "", and may know the names of the `others`.
    """
    source, colon, rest = name.partition(": ")
    among: Sequence[Shelf] = [*shelves.values()]
    if colon and not _matches(name, among, folder):
        name, among = rest, [shelves[source]] if source in shelves else among
        if source in others:
            raise ChunkDataError(
                f"{name:.200} is named as a file of the source {source!r}. Move that name to the "
                "exclude of that source."
            )
    paths = _matches(name, among, folder)
    if len(paths) > 1:
        raise ChunkDataError(f"{name} could be {paths[0]} or {paths[1]}. Give more of its path.")
    if not paths:
        names = {os.path.basename(path) for shelf in among for path in shelf.files}
        advice = suggest(os.path.basename(name), names) if 0 < len(names) < 10_000 else ""
        is_near = advice.startswith("Did") and os.path.basename(name) not in names
        advice = advice if is_near else "Check its path."
        if "" in shelves:
            raise ChunkDataError(
                f"This source has no file {name:.200}. {advice} A file of another source goes in "
                "the exclude of that one."
            )
        raise ChunkDataError(f"No source has the file {name:.200}. {advice}")
    # Chunks of different readers share their names.
    holders = [
        key
        for key, shelf in shelves.items()
        if paths[0] in shelf.files or (shelf in among and shelf.ending_in(name) == paths)
    ]
    if len({id(shelves[key].owner) for key in holders if not shelves[key].files}) > 1:
        raise ChunkDataError(
            f"{name} could be of the source {holders[0]!r} or {holders[1]!r}. Put the source "
            f'first, as in "{holders[0]}: {name}".'
        )
    return paths[0], holders


def _matches(name: str, shelves: Sequence[Shelf], folder: str) -> list[str]:
    path = resolve(within(folder, name))
    if any(path in shelf.files for shelf in shelves):
        return [path]
    paths = sorted({path for shelf in shelves for path in shelf.ending_in(name)})
    if not paths and "\\" in name:  # as Windows writes it
        return _matches(name.replace("\\", "/"), shelves, folder)
    return paths


def no_document(path: str, noun: str, number: int, before: int | None) -> ChunkDataError:
    nearest = "" if before is None else f" The last before it begins at {noun} {before}."
    return ChunkDataError(f"No document begins at {noun or 'line'} {number} of {path}.{nearest}")
