"""Documents by name, as `trace` prints them: reading such names.

a.jsonl:17        web: data/a.jsonl, line 17        a.jsonl, byte 48213        cat.png
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from chunkdata.errors import ChunkDataError
from chunkdata.readers.origins import Origin
from chunkdata.storage.urls import is_url

# In place of a unit: a line or row, whichever the file has; and every document of the file.
NUMBER, WHOLE = "", "all"

_NAME = re.compile(
    r"(?P<file>.+?)"
    r"(?::(?P<number>\d{1,18})|, (?P<unit>(?:from record batch \d+ on, )?[a-z]+) (?P<at>\d{1,18}))?"
    r"(?: \(byte \d+\))?(?:: (?:\w+, )?[\d,]+ tokens?, [\d,]+ trained)?"
)
_PLAIN_NAME = re.compile(r"(\S+):(\d{1,18})")
_NAMES_NOTHING = re.compile(r"#|=== Row |(\+ )?\||Step \d+, in epoch |--- Reference answer: |$")


class Given(NamedTuple):
    """Names as the user gave them, less their positions."""

    file: str  # which may begin with the name of a source, as in "web: a.jsonl"
    unit: str


def read_names(given: Any, folder: str = "") -> dict[Given, list[int]]:
    """From a list of names or origins, from one of them, or from the path of a file of names."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _is_no_name(given, folder)):
        given = _lines_of(Path(within(folder, os.fspath(given))))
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
    return os.path.exists(within(folder, text)) or not (match and (match["number"] or match["at"]))


def within(folder: str, path: str) -> str:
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
