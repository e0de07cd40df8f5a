"""Documents by name, as `trace` prints them: reading such names, and finding what they stand for.

a.jsonl:17        web: data/a.jsonl, line 17        a.jsonl, byte 48213        cat.png
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError, suggest
from chunkdata.readers.base import PieceReader
from chunkdata.readers.custom_reader import CustomReader
from chunkdata.readers.files import FileReader, Format
from chunkdata.readers.ids import document_starts
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import Origin
from chunkdata.readers.subset import needs_of_whole, unsplit
from chunkdata.storage.files import File
from chunkdata.storage.listing import is_url, resolve

# In place of a unit: a line or row, whichever the file has; and every document of the file.
NUMBER, WHOLE = "", "all"

_NAME = re.compile(
    r"(?P<file>.+?)"
    r"(?::(?P<number>\d{1,18})|, (?P<unit>(?:from record batch \d+ on, )?[a-z]+) (?P<at>\d{1,18}))?"
    r"(?: \(byte \d+\))?(?:: (?:\w+, )?[\d,]+ tokens?, [\d,]+ trained)?"
)
_PLAIN_NAME = re.compile(r"(\S+):(\d{1,18})")
_NAMES_NOTHING = re.compile(r"#|=== Row |(\+ )?\||Step \d+, in epoch |--- Reference answer: |$")
_IN_MEMORY = "the table in memory", "tokens in memory"
_SCANNED_BYTES = 4 << 20


class Given(NamedTuple):
    """Names as the user gave them, less their positions."""

    file: str  # which may begin with the name of a source, as in "web: a.jsonl"
    unit: str


def read_names(given: Any, folder: str = "") -> dict[Given, list[int]]:
    """From a list of names or origins, from one of them, or from the path of a file of names."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _is_no_name(given, folder)):
        given = _lines_of(Path(_within(folder, os.fspath(given))))
    elif isinstance(given, str | Origin | Mapping) or not isinstance(given, Iterable):
        given = [given]
    found = defaultdict[Any, list[int]](list)
    for each in given:
        if type(each) is str and (match := _PLAIN_NAME.fullmatch(each)):  # There may be millions.
            found[match[1], NUMBER].append(int(match[2]))
            continue
        for file, unit, position in _parsed(each):
            found[file, NUMBER if unit in ("line", "row") else unit].append(position)
    return {Given(*key): positions for key, positions in found.items()}


def _is_no_name(text: str, folder: str) -> bool:
    match = _NAME.fullmatch(text)
    return os.path.exists(_within(folder, text)) or not (match and (match["number"] or match["at"]))


def _within(folder: str, path: str) -> str:
    return path if is_url(path) else os.path.join(folder, os.path.expanduser(path))


def _lines_of(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for line in map(str.strip, lines):
                if not _NAMES_NOTHING.match(line):
                    yield line
    except (OSError, UnicodeDecodeError) as error:
        raise ChunkDataError(
            f"{path} cannot be read as a list of documents to exclude: {error}. Give a UTF-8 file "
            'with a name in each line, or the names in a list, as in ["a.jsonl:17"].'
        ) from error


def _parsed(name: Any) -> Iterator[tuple[str, str, int]]:
    if isinstance(name, str) and name.startswith("{"):
        try:
            name = json.loads(name)
        except ValueError:
            raise _no_name(name) from None
    if isinstance(name, Origin):
        yield name.source, name.unit or WHOLE, name.position
    elif isinstance(name, Mapping) and "file" in name and len(name.keys() - {"source"}) <= 2:
        units = name.keys() - {"source", "file"}
        unit = units.pop() if units else WHOLE
        if not isinstance(position := name.get(unit, 0), int):
            raise _no_name(name)
        source = f"{name['source']}: " if "source" in name else ""
        yield f"{source}{name['file']}", unit, position
    elif isinstance(name, str | os.PathLike):
        text = os.fspath(name).strip()
        for part in text[4:].split("; ") if text.startswith("--- ") else [text]:
            if not (match := _NAME.fullmatch(part)):
                raise _no_name(name)
            unit = match["unit"] or (NUMBER if match["number"] else WHOLE)
            yield match["file"], unit, int(match["number"] or match["at"] or 0)
    else:
        raise _no_name(name)


def _no_name(name: object) -> ChunkDataError:
    return ChunkDataError(
        f'{name!r:.200} is not the name of a document. Give it as in "a.jsonl:17", or as `trace` '
        "prints it."
    )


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

    def scan(self, path: str, needs: Needs) -> Iterator["Stretch"]:
        """A file's documents from its start on. Nothing is parsed or tokenized."""
        assert isinstance(self._whole, FileReader)
        reader, rows = FileReader([self.files[path]], self._whole.chunk_bytes), 0
        eos_id = needs.eos_token_id if needs.documents and not needs.is_transformed else None
        needs, lines = needs_of_whole(self._reader, needs), _Lines(self.files[path][0])
        for piece in (each for index in range(len(reader)) for each in reader.pieces(index, needs)):
            positions = piece.positions if eos_id is None else document_starts(piece, eos_id)
            numbers = positions
            if piece.unit == "byte":
                numbers = lines.at(positions)
            elif needs_counting(piece.unit):
                numbers = rows + np.arange(len(positions))
            rows += len(positions)
            yield Stretch(piece.unit, positions, numbers, int(piece.sizes.sum()))


class Stretch(NamedTuple):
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


class _Lines:
    """Turns a file's byte offsets, in rising order, into line numbers."""

    def __init__(self, file: File) -> None:
        self._file, self._read, self._passed = file, 0, 0
        self._breaks = np.zeros(0, np.int64)

    def at(self, offsets: Ints) -> Ints:
        if not len(offsets):
            return offsets
        parts = [self._breaks]
        while self._read < min(offsets[-1], self._file.size):
            data = self._file.read(self._read, self._read + _SCANNED_BYTES)
            parts.append(np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + self._read)
            self._read += len(data)
        breaks = np.concatenate(parts)
        before = breaks.searchsorted(offsets)
        lines = 1 + self._passed + before
        self._breaks, self._passed = breaks[before[-1] :], self._passed + int(before[-1])
        return lines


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
    path = resolve(_within(folder, name))
    if any(path in shelf.files for shelf in shelves):
        return [path]
    paths = sorted({path for shelf in shelves for path in shelf.ending_in(name)})
    if not paths and "\\" in name:  # as Windows writes it
        return _matches(name.replace("\\", "/"), shelves, folder)
    return paths


def no_document(path: str, noun: str, number: int, before: int | None) -> ChunkDataError:
    nearest = "" if before is None else f" The last before it begins at {noun} {before}."
    return ChunkDataError(f"No document begins at {noun or 'line'} {number} of {path}.{nearest}")
