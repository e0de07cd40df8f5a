"""States of earlier releases, turned into today's as they are loaded.

    format 1    had a stream for each rank, named no files, and numbered fills and blocks
    format 2    named the pieces of each open fill, and stored its values in nameless lists

Their positions are converted in `stream/migrate.py`. No third file knows an older format.
"""

import re
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from chunkdata.readers.base import PieceReader
from chunkdata.readers.files import FileReader
from chunkdata.readers.subset import unsplit
from chunkdata.stream.geometry import Geometry
from chunkdata.stream.migrate import (
    Unlocated,
    is_unlocated,
    position_of_format_2,
    route_of_format_1,
)
from chunkdata.stream.position import Position

_PERIOD = 1024
_GUESSES = 8


def migrate_state(old: Any, version: int, step: int) -> tuple[Any, list[Unlocated | None]]:
    """The position of a loader's state, as format 3 stores it."""
    old = _from_format_1(old, step) if version == 1 else old
    sources = [_source(each) for each in old["sources"]]
    (ranks, batch_size, _), (mixing, since) = old["shape"], old.get("mixing", ("", 0))
    return old | {
        "sources": [source for source, _ in sources],
        "mixing": mixing,
        "mixed_since": since,
        "into_rows": old["into_group"] * ranks * batch_size,
        "shuffled_since": old["first_group"] + old["group"] + bool(old["into_group"]),
        "streams": old["streams"] and {"number": old["streams"], "is_fixed": True},
    }, [unlocated for _, unlocated in sources]


def _source(old: Any) -> tuple[dict[str, Any], Unlocated | None]:
    parts, windows, routes, largest = [], list[Position](), iter(old["routes"]), list[Unlocated]()
    for streams, geometries, history, has_files, period in old["parts"]:
        deals, pace = [{"opened": each} for each in history], streams * _PERIOD / period
        parts.append(
            {"lanes": streams, "hand": 1, "history": deals, "pace": pace, "has_files": has_files}
        )
        sizes = [Unlocated(*each) for each in geometries]
        own = [
            position_of_format_2(at, sizes)
            for route in islice(routes, streams)
            for at in route[:-1]
        ]
        windows += own
        largest += sizes[-1], *(sizes[at.deal] for at in own)
    must_locate = any(map(is_unlocated, windows))
    fields = msgspec.to_builtins(windows)
    # A sampler subclass was asked for its order on as many ranks as the first deal had streams.
    streams, _, history, *_ = old["parts"][0] if parts else (1, [], [])
    return old | {
        "parts": parts,
        "opened": [route[-1][2] for route in old["routes"]],
        "open_windows": [len(route) - 1 for route in old["routes"]],
        "windows": {name: [each[name] for each in fields] for name in (fields or [{}])[0]},
        "geometry": msgspec.to_builtins(Geometry(*max(largest)[:4])) if parts else None,
        "budget": 0,
        "order_ranks": len(history[0]) if history else streams,
    }, Unlocated(*old["parts"][0][1][0]) if must_locate else None


def _from_format_1(old: Any, step: int) -> Any:
    """As format 2. It kept most counts for all sources together."""
    (ranks, batch_size, accumulation), (steps, *totals) = old["shape"], old["totals"]
    sources, counts = [], [[0] * 6 for _ in range(len(old["sources"]) + 1)]
    for number, (name, saved) in enumerate(old["sources"].items()):
        history, places = saved["history"], saved["places"]
        part = len(places), [saved["geometry"]] * (len(history) + 1), history, False, _PERIOD
        routes = [route_of_format_1(each, len(history), n) for n, each in enumerate(places)]
        new = {"name": name, "parts": [part] if places else [], "routes": routes}
        sources.append(saved | new | {"given": [0] * len(places), "is_over": False})
        counts[number][0], counts[number][5] = saved["rows"], saved["passes"]
    counts[0 if len(sources) == 1 else -1][1:5] = totals
    drawn = step * ranks * batch_size
    return old | {
        "sources": sources,
        "files": [[""]] * len(sources),
        "streams": None,
        "counts": counts,
        "steps": steps,
        "group": step // accumulation,
        "first_group": -(-old["first_step"] // accumulation),
        "drawn": drawn,
        "tokens_drawn": drawn * sources[0]["settings"]["rows"].get("seq_len", 1),
    }


def unnamed_files(reader: PieceReader, fingerprint: str, chunks: int) -> str:
    """The listing of a state that has none, if only one run of files has come since. Else empty."""
    whole = unsplit(reader)
    match = re.match(r"(\d+) files, (\d+) bytes, chunks of (\d+)", fingerprint)
    if not match or not isinstance(whole, FileReader):
        return ""
    (count, size, chunk_bytes), files = map(int, match.groups()), whole.files
    if (more := len(files) - count) < 0:
        return ""
    ends = np.cumsum([0, *(file.size for file, _ in files)])
    starts = np.flatnonzero(ends[more:] - ends[: count + 1] == whole.size - size).tolist()
    for start in dict.fromkeys(starts[: -_GUESSES - 1 : -1] + starts[:_GUESSES]):
        before = FileReader(files[:start] + files[start + more :], chunk_bytes)
        if len(before) == chunks and fingerprint.startswith(before.fingerprint()):
            return before.listing()
    return ""
