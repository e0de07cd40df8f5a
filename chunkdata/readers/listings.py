"""A reader's files as a state names them, and finding them again after the data has changed."""

import base64
import hashlib
import json
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

_NAMED_FILES = 5
# Random names do not compress. A listing that would be larger than this has them shortened.
_CHARACTERS_A_FILE, _SPARE_CHARACTERS = 27.5, 50_000
_WIDTHS = 64, 40, 25, 21, 17, 13, 9
_TRIED_NAMES = 4000  # at each width

# The hashes of the files with these numbers.
Hashes = Callable[[Sequence[int]], list[str]]


class ListedFile(NamedTuple):
    name: str  # the whole path; in a listing, below the folder that all files share
    size: int
    kind: str  # a hash of its format and options; empty once the file has been removed
    chunks: int
    hash: str = ""  # of both ends, for some of the files
    stamp: str = ""  # hashes: "folder:etag" in a bucket, and "blocks:content" if it is local
    number: int = -1  # among the files that there are now. Never saved.


class Difference(NamedTuple):
    """Between the files of some listings and those that there are now."""

    kept: list[list[ListedFile]]  # the listings, with the kind of each removed file blank
    removed: list[ListedFile]
    added: list[ListedFile]  # A changed file is both.

    @property
    def share_nothing(self) -> bool:
        """Whether no file is left, not even by its name."""
        is_kept = any(entry.kind for entries in self.kept for entry in entries)
        return not is_kept and not {*map(_base, self.removed)} & {*map(_base, self.added)}

    @property
    def put_back(self) -> list[ListedFile]:
        """Added files that were removed at an earlier resume."""
        holes = {(_base(e), e.size) for entries in self.kept for e in entries if not e.kind}
        holes -= {(_base(entry), entry.size) for entry in self.removed}
        return [entry for entry in self.added if (_base(entry), entry.size) in holes]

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


def _base(entry: ListedFile) -> str:
    return entry.name.rpartition("/")[2]


def _is_rewritten(then: ListedFile, now: ListedFile) -> bool:
    """Only stamps that were taken alike compare: a copy elsewhere may have another ETag."""
    return then.stamp != now.stamp and then.stamp.split(":")[0] == now.stamp.split(":")[0]


def encode(entries: Sequence[ListedFile]) -> str:
    """By column, since like values compress: about 8 characters a file for numbered shards."""
    columns = list(zip(*entries, strict=True))[: -1 if any(e.stamp for e in entries) else -2]
    text = json.dumps(columns, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def decode(listing: str) -> list[ListedFile]:
    columns = json.loads(zlib.decompress(base64.b64decode(listing)))
    return [ListedFile(*values) for values in zip(*columns, strict=True)]


def listed(
    files: Sequence[ListedFile], numbers: Sequence[int], hashes: Hashes, hashed: int
) -> list[ListedFile]:
    """Some of the files, without the folder that all share: the data may move."""
    names = [each.name for each in files]
    shared, last = min(names, default="").split("/")[:-1], max(names, default="")
    while not last.startswith(prefix := "".join(f"{folder}/" for folder in shared)):
        shared.pop()
    sample = numbers[:: max(1, -(-len(numbers) // hashed))]
    known = dict(zip(sample, hashes(sample), strict=True))
    entries = [
        ListedFile(names[n][len(prefix) :], *files[n][1:4], known.get(n, ""), files[n].stamp, n)
        for n in numbers
    ]

    def within(width: int, some: list[ListedFile]) -> list[ListedFile]:
        return [
            each._replace(name=_shortened(each.name, width)) if len(each.name) > width else each
            for each in some
        ]

    some, width = entries[:: len(entries) // _TRIED_NAMES + 1], 1 << 20
    room = len(some) * (_CHARACTERS_A_FILE + _SPARE_CHARACTERS / max(1, len(entries)))
    for narrower in _WIDTHS:
        if not some or len(encode(within(width, some))) <= room:
            break
        width = narrower
    return within(width, entries)


def _shortened(name: str, width: int) -> str:
    """Each part of a path that is longer than `width` as its start and a hash."""
    if len(name) <= width:
        return name
    if "/" in name:
        return "/".join(_shortened(part, width) for part in name.split("/"))
    code = hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()
    return f"{name[: width - 9]}~{code[:8]}"


def compare(
    listings: Sequence[str], files: Sequence[ListedFile], hashes: Hashes, hashed: int
) -> Difference:
    kept, removed, free = [], list[ListedFile](), dict(enumerate(files))
    for entries in map(decode, listings):
        lacking = {place: entry for place, entry in enumerate(entries) if entry.kind}
        for by_path in (True, False):
            for place, number in _find(lacking, free, hashes, by_path).items():
                entries[place] = ListedFile(*lacking.pop(place)[:-1], number)
                del free[number]
        for place, entry in lacking.items():
            entries[place] = entry._replace(kind="")
        removed += lacking.values()
        kept.append(entries)
    return Difference(kept, removed, listed(files, list(free), hashes, hashed))


def _find(
    entries: dict[int, ListedFile], files: dict[int, ListedFile], hashes: Hashes, by_path: bool
) -> dict[int, int]:
    """The files of these entries: by path, below whichever folder holds the most, or by name."""
    if not entries:
        return {}
    wanted = defaultdict[tuple[str, int, str], list[int]](list)
    for place, (name, size, kind, *_) in entries.items():
        wanted[name if by_path else name.rpartition("/")[2], size, kind].append(place)
    depths = sorted({name.count("/") + 1 for name, _, _ in wanted})
    # If names were shortened, it was to this. If not, no longer one could match.
    width = max(_WIDTHS[-1], *(len(part) for name, _, _ in wanted for part in name.split("/")))
    folders = defaultdict[str, dict[int, int]](dict)
    queues: dict[tuple[object, ...], deque[int]] = {}
    for number, file in files.items():
        for depth in depths:
            name = "/".join(file.name.split("/")[-depth:])
            if places := wanted.get(key := (_shortened(name, width), file.size, file.kind)):
                # Files of one name and size, such as URLs that differ in their query, go by order.
                folder = file.name.removesuffix(name) if by_path else ""
                if (folder, key) not in queues:
                    queues[folder, key] = deque(places)
                if queue := queues[folder, key]:
                    folders[folder][queue.popleft()] = number
    best: dict[int, int] = {}
    for found in sorted(folders.values(), key=len, reverse=True):
        if len(found) > len(best):
            sample = [place for place in found if entries[place].hash]
            pairs = zip(sample, hashes([found[place] for place in sample]), strict=True)
            same = {place for place, own in pairs if own == entries[place].hash}
            # Files with no hash go with most of those that have one: shards share names and sizes.
            trusts = 2 * len(same) > len(sample) or (by_path and not sample)
            sure = {p: n for p, n in found.items() if p in same or (trusts and not entries[p].hash)}
            sure = {p: n for p, n in sure.items() if not _is_rewritten(entries[p], files[n])}
            best = max(best, sure, key=len)
    return best
