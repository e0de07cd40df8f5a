"""A reader's files as a state names them, and finding them again after the data has changed."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

# Of so many files, a listing holds a hash of both ends.
HASHED_FILES = 32
_NAMED_FILES = 5

# The hashes of the files with these numbers.
Hashes = Callable[[Sequence[int]], list[str]]


class Entry(NamedTuple):
    name: str  # the whole path; in a listing, below the folder that all files share
    size: int
    kind: str  # a hash of its format and options; empty once the file has been removed
    chunks: int
    hash: str = ""


class Difference(NamedTuple):
    """Between the files of some listings and those that there are now."""

    kept: list[list[Entry]]  # the listings, with the kind of each removed file blank
    removed: list[Entry]
    added: list[Entry]  # A changed file is both.

    def __str__(self) -> str:
        gone, new = [entry.name for entry in self.removed], [entry.name for entry in self.added]
        both = set(gone) & set(new)
        kinds = {
            "added": [name for name in new if name not in both],
            "removed": [name for name in gone if name not in both],
            "changed, which count as new": [name for name in new if name in both],
        }
        return "; ".join(
            f"files {kind}: {', '.join(map(repr, names[:_NAMED_FILES]))}"
            + (f" and {len(names) - _NAMED_FILES:,} more" if len(names) > _NAMED_FILES else "")
            for kind, names in kinds.items()
            if names
        )


def encode(entries: Sequence[Entry]) -> str:
    """By column, since like values compress: about 6 bytes a file for numbered shards."""
    text = json.dumps(list(zip(*entries, strict=True)), separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def decode(listing: str) -> list[Entry]:
    columns = json.loads(zlib.decompress(base64.b64decode(listing)))
    return [Entry(*values) for values in zip(*columns, strict=True)]


def listed(files: Sequence[Entry], numbers: Sequence[int], hashes: dict[int, str]) -> list[Entry]:
    """Some of the files, without the folder that all share: the data may move."""
    names = [each.name for each in files]
    shared, last = min(names, default="").split("/")[:-1], max(names, default="")
    while not last.startswith(prefix := "".join(f"{folder}/" for folder in shared)):
        shared.pop()
    return [
        files[n]._replace(name=names[n][len(prefix) :], hash=hashes.get(n, "")) for n in numbers
    ]


def find(
    entries: Sequence[Entry], files: Sequence[Entry], hashes: Hashes, taken: Collection[int] = ()
) -> list[int | None]:
    """For each entry the number of the same file, all below whichever folder holds the most."""
    wanted = defaultdict[tuple[str, int, str], list[int]](list)
    for place, entry in enumerate(entries):
        wanted[entry[:3]].append(place)
    depths = {entry.name.count("/") + 1 for entry in entries}
    folders = defaultdict[str, dict[int, int]](dict)
    for number, file in enumerate(files):
        for depth in depths if number not in taken else ():
            name = "/".join(file.name.split("/")[-depth:])
            if places := wanted.get((name, file.size, file.kind)):
                found = folders[file.name.removesuffix(name)]
                # URLs that differ only in their query have one name, and go by their order.
                found.setdefault(next((n for n in places if n not in found), places[0]), number)
    best: dict[int, int] = {}
    for found in sorted(folders.values(), key=len, reverse=True):
        if len(found) > len(best):
            hashed = [place for place in found if entries[place].hash]
            for place, own in zip(hashed, hashes([found[n] for n in hashed]), strict=True):
                if own != entries[place].hash:
                    del found[place]
            best = max(best, found, key=len)
    return [best.get(place) for place in range(len(entries))]


def compare(listings: Sequence[str], files: Sequence[Entry], hashes: Hashes) -> Difference:
    kept, removed, taken = [], [], set[int]()
    for entries in map(decode, listings):
        for place, number in enumerate(find(entries, files, hashes, taken)):
            if number is not None:
                taken.add(number)
            elif entries[place].kind:
                removed.append(entries[place])
                entries[place] = entries[place]._replace(kind="")
        kept.append(entries)
    new = [number for number in range(len(files)) if number not in taken]
    sample = new[:: max(1, -(-len(new) // HASHED_FILES))]
    return Difference(
        kept, removed, listed(files, new, dict(zip(sample, hashes(sample), strict=True)))
    )
