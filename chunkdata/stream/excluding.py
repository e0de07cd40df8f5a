"""Excluded documents. They are read and packed like any other, and then become padding.

So no other token moves, and a block's check value does not depend on what is excluded.
"""

import base64
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from chunkdata.arrays import Ints, distinct, ranges_of
from chunkdata.errors import ChunkDataError, CorruptFile
from chunkdata.hashing import digest
from chunkdata.readers.ids import LONGEST_SPAN
from chunkdata.readers.names import NUMBER, WHOLE, read_names
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import Origin
from chunkdata.readers.shelves import (
    Scanned,
    Shelf,
    find_file,
    may_mix,
    needs_counting,
    no_document,
)
from chunkdata.readers.user_code import lock_for
from chunkdata.stream.blocks import Job
from chunkdata.stream.position import decode_table, encode_table

# Names are held against their files as they are given, as far as this much reading goes.
_CHECKED_BYTES, _CHECKED_PIECE_BYTES = 8 << 20, 128 << 10
_NOTHING = np.zeros(0, np.int64)


class FileUnit(NamedTuple):
    """A file, and the unit in which some of its documents are named."""

    file: str  # its lasting name
    size: int
    unit: str


@dataclass(frozen=True, eq=False)
class Names:
    """Documents of one source, in a form that outlasts a move of its folder."""

    positions: Mapping[FileUnit, Ints] = field(default_factory=dict)  # rising

    @classmethod
    def union(cls, parts: Iterable[tuple[FileUnit, Any]]) -> "Names":
        found = defaultdict[FileUnit, list[Any]](list)
        for key, positions in parts:
            found[key].append(positions)
        return cls({key: distinct(np.concatenate(found[key])) for key in sorted(found)})

    def __len__(self) -> int:
        return sum(map(len, self.positions.values()))

    @cached_property
    def encoded(self) -> tuple[str, str]:
        files = [(*key, len(own)) for key, own in self.positions.items()]
        text = zlib.compress(json.dumps(files, separators=(",", ":")).encode())
        positions = np.concatenate([_NOTHING, *self.positions.values()])
        return base64.b64encode(text).decode(), encode_table(positions[:, None])

    @cached_property
    def digest(self) -> str:
        return digest(self.encoded)

    @classmethod
    def decode(cls, files: str, positions: str) -> "Names":
        rows = json.loads(zlib.decompress(base64.b64decode(files)))
        parts = np.split(decode_table(positions, 1)[:, 0], np.cumsum([row[3] for row in rows]))
        names = cls({FileUnit(*row[:3]): own for row, own in zip(rows, parts, strict=False)})
        vars(names)["encoded"] = files, positions
        return names


def names_by_source(
    given: Any,
    sources: Mapping[str, tuple[Shelf, Needs]],
    folder: str = "",
    others: Collection[str] = (),
) -> dict[str, Names]:
    """What the user's names, relative to `folder`, stand for. Raises if one stands for nothing."""
    shelves = {source: shelf for source, (shelf, _) in sources.items()}
    found, room = defaultdict[str, list[tuple[FileUnit, Ints]]](list), _CHECKED_BYTES
    names, kinds = read_names(given, folder), set[tuple[str, str]]()
    for (file, unit), listed in names.items():
        path, holders = find_file(file, shelves, folder, others)
        positions = distinct(np.array(listed, np.int64))
        shelf, needs = sources[holders[0]]
        kind = unit, os.path.splitext(path)[1]  # The first of each shows whether the unit fits.
        if (room > 0 or kind not in kinds) and unit != WHOLE and shelf.files:
            kinds.add(kind)
            stretches = shelf.scan(path, replace(needs, piece_bytes=_CHECKED_PIECE_BYTES))
            room -= _check(path, unit, positions, stretches, _CHECKED_BYTES // len(names))
        for source in holders:
            found[source].append((FileUnit(*shelves[source].lasting_name(path), unit), positions))
    return {source: Names.union(parts) for source, parts in found.items()}


def _check(path: str, unit: str, wanted: Ints, stretches: Iterator[Scanned], room: int) -> int:
    """Raises unless each position is that of one document. Returns how much it has read."""
    parts, read, noun, is_all = [_NOTHING], 0, "", True
    try:
        for stretch in stretches:
            noun = unit or stretch.noun
            if unit and len(stretch.positions) and not may_mix(unit, stretch.unit):
                raise ChunkDataError(
                    f"No document begins at {unit} {wanted[0]} of {path}, whose documents are "
                    f"named by their {stretch.noun}. Name them as `trace` does."
                )
            if not unit or unit == stretch.unit:
                parts.append(stretch.positions if unit else stretch.numbers)
            read += stretch.size
            if read > room or parts[-1].max(initial=-1) > wanted[-1]:
                is_all = False
                break
    except CorruptFile:  # That is for the run to report, or to skip.
        is_all = False
    there = np.sort(np.concatenate(parts))
    wanted = wanted if is_all else wanted[wanted <= there.max(initial=-1)]
    firsts = there.searchsorted(wanted)
    counts = there.searchsorted(wanted, "right") - firsts
    for number in np.flatnonzero(counts != 1)[:1].tolist():
        if counts[number]:
            raise ChunkDataError(
                f"Several documents begin at {noun} {wanted[number]} of {path}, so that name does "
                "not tell which is meant. Drop the document with filters= or a transform."
            )
        before = int(there[firsts[number] - 1]) if firsts[number] else None
        raise no_document(path, noun, int(wanted[number]), before)
    return read


class Excluded:
    """Finds the documents of these names among a source's records. Any thread may ask."""

    def __init__(self, names: Iterable[Names], shelf: Shelf, needs: Needs) -> None:
        self._shelf, self._needs = shelf, needs
        self._named: dict[str, dict[str, Ints]] = {}  # by file and unit
        found = defaultdict[tuple[str, str], list[Ints]](list)
        for key, positions in (pair for each in names for pair in each.positions.items()):
            for path in shelf.known_as(key.file, key.size):
                found[path, key.unit].append(positions)
        for (path, unit), parts in found.items():
            self._named.setdefault(path, {})[unit] = distinct(np.concatenate(parts))
        self._counted: dict[str, dict[str, Ints]] = {}
        self._sorted: dict[tuple[str, str], Ints] = {}  # with lines and rows turned into positions

    def keep_counts(self, earlier: "Excluded") -> None:
        """So that a further name does not make it read the other files again."""
        for path, counted in earlier._counted.copy().items():
            numbers = self._named.get(path, {}).get(NUMBER, _NOTHING)
            if np.array_equal(numbers, earlier._named[path][NUMBER]):
                self._counted[path] = counted

    def lacking(self, names: Names) -> Names:
        """Those of the names that are not among its own."""
        left = {}
        for key, positions in names.positions.items():
            for path in self._shelf.known_as(key.file, key.size):
                known = self._named.get(path, {}).get(key.unit, _NOTHING)
                if len(new := positions[~np.isin(positions, known)]):
                    left[key] = new
        return Names(left)

    def marked(self, job: Job) -> Job:
        pieces = defaultdict[tuple[str, str], list[int]](list)
        for number, (path, unit, _) in enumerate(job.headers):
            if path in self._named:
                pieces[path, unit].append(number)
        gone = set[Origin]()
        for (path, unit), numbers in pieces.items():
            positions = job.positions[np.isin(job.pieces, numbers)]
            if WHOLE in self._named[path]:
                gone.add(Origin(path, "", 0))
            else:
                # Only the task finds the documents in a run of tokens, so it gets all that may fit.
                named, reach = self._positions(path, unit), LONGEST_SPAN if unit == "token" else 1
                lows, highs = named.searchsorted(positions), named.searchsorted(positions + reach)
                positions = distinct(named[ranges_of(lows, highs - lows)[0]])
            gone.update(Origin(path, unit, position) for position in positions.tolist())
        return job._replace(excluded=frozenset(gone))

    def _positions(self, path: str, unit: str) -> Ints:
        """Rising."""
        if (path, unit) in self._sorted:
            return self._sorted[path, unit]
        named = self._named[path]
        numbers = named.get(NUMBER, _NOTHING)
        if len(numbers) and needs_counting(unit):
            with lock_for(numbers):
                if path not in self._counted:
                    self._counted[path] = self._count(path, numbers)
            numbers = self._counted[path].get(unit, _NOTHING)
        self._sorted[path, unit] = distinct(np.append(named.get(unit, _NOTHING), numbers))
        return self._sorted[path, unit]

    def _count(self, path: str, numbers: Ints) -> dict[str, Ints]:
        """By unit, the positions of the documents at these lines or rows."""
        found = defaultdict[str, list[Ints]](list)
        for stretch in self._shelf.scan(path, self._needs):
            places = numbers.searchsorted(stretch.numbers)
            is_named = numbers.take(places, mode="clip") == stretch.numbers
            found[stretch.unit].append(stretch.positions[is_named])
            if stretch.numbers.max(initial=-1) >= numbers[-1]:
                break
        return {unit: np.concatenate(parts) for unit, parts in found.items()}
