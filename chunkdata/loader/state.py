"""The ledger as a state dict, and back.

The keys are fixed and the variable part is one JSON string, because torch.distributed.checkpoint
loads only keys that a fresh loader already has.
"""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from chunkdata.errors import ChunkDataError
from chunkdata.hashing import digest
from chunkdata.loader.ledger import PASSES, ROWS, Ledger, Pass
from chunkdata.reporting import Tally
from chunkdata.stream.position import ALGORITHM, Geometry, route_from_format_1, route_from_json
from chunkdata.stream.source import PERIOD, Part

FORMAT_VERSION = 2
_KEYS = ("format_version", "epoch", "step", "position", "checksum")
_PLAIN_FIELDS = (
    *("group", "drawn", "tokens_drawn", "finished", "first_step", "first_group"),
    *("into_group", "group_targets", "steps"),
)


class Setup(NamedTuple):
    """What a position belongs to. The lists have an entry for each source."""

    names: list[str]
    settings: list[dict[str, dict[str, Any]]]  # those that decide its "data", and its "rows"
    listings: list[str]  # of its files
    streams: int | None
    mixing: str  # a hash of the weights and phases, which a resume may change; empty if unknown


def encode_state(ledger: Ledger, setup: Setup) -> dict[str, Any]:
    passes = zip(ledger.current(), setup.listings, strict=True)
    # A listing needs no escapes, so it is joined on as it is: it may be a million characters long.
    files = ",".join(
        '["' + '","'.join([part.files or listing for part in each.parts] or [listing]) + '"]'
        for each, listing in passes
    )
    text = f'{{"files":[{files}],{encode_position(ledger, setup)[1:]}'
    values = FORMAT_VERSION, ledger.epoch, ledger.step, text
    return dict(zip(_KEYS, (*values, digest(values)), strict=True))


def encode_position(ledger: Ledger, setup: Setup) -> str:
    """All but the names of the files."""
    sources = [
        {
            "name": name,
            "settings": settings,
            "lap": lap,
            "parts": [[*part[:3], bool(part.files), part.period] for part in own.parts],
            "routes": [[*route[:-1], route[-1][:3]] for route in own.routes],
            "given": own.given,
            "order": own.order,
            "done": own.done,
            "is_over": own.is_over,
        }
        for name, settings, lap, own in zip(
            setup.names, setup.settings, ledger.laps, ledger.current(), strict=True
        )
    ]
    position = {name: getattr(ledger, name) for name in _PLAIN_FIELDS} | {
        "algorithm": ALGORITHM,
        "streams": setup.streams,
        "mixing": [setup.mixing, ledger.mixed_since],
        "shape": ledger.shape,
        "counts": ledger.counts.tolist(),
        "left_out": +ledger.tally.left_out,
        "changed": +ledger.tally.changed,
        "sources": sources,
    }
    return json.dumps(position, sort_keys=True, separators=(",", ":"))


def decode_state(state: Mapping[str, Any]) -> tuple[Ledger, Setup]:
    """The ledger as it was saved, and what it was saved with."""
    position = _verified(state)
    if state["format_version"] == 1:
        position = _from_format_1(position, state["step"])
    sources, passes, listings = position["sources"], {}, []
    for number, (saved, files) in enumerate(zip(sources, position["files"], strict=True)):
        parts = tuple(
            Part(
                lanes,
                tuple(Geometry(*each) for each in geometries),
                tuple(map(tuple, history)),
                listing if has_own else "",
                period,
            )
            for (lanes, geometries, history, has_own, period), listing in zip(
                saved["parts"], files, strict=False
            )
        )
        routes, given = tuple(map(route_from_json, saved["routes"])), tuple(saved["given"])
        own = Pass(parts, routes, given, saved["order"], saved["done"], saved["is_over"])
        passes[number, saved["lap"]] = own
        listings.append(files[0])
    mixing, mixed_since = position.get("mixing", ("", 0))
    ledger = Ledger(
        passes,
        tuple(saved["lap"] for saved in sources),
        np.array(position["counts"], np.int64),
        state["epoch"],
        state["step"],
        shape=tuple(position["shape"]),
        mixed_since=mixed_since,
        tally=Tally(Counter(position["left_out"]), Counter(position["changed"])),
        **{name: position[name] for name in _PLAIN_FIELDS},
    )
    names, settings = ([saved[key] for saved in sources] for key in ("name", "settings"))
    return ledger, Setup(names, settings, listings, position["streams"], mixing)


def _verified(state: Mapping[str, Any]) -> Any:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ChunkDataError(
            f"The state has format version {version}, and this chunkdata reads up to "
            f"{FORMAT_VERSION}. Upgrade chunkdata."
        )
    found = list(state) if isinstance(state, Mapping) else type(state).__name__
    if not isinstance(state, Mapping) or not set(_KEYS) <= set(state):
        raise ChunkDataError(
            f"This is not a ChunkLoader's state: expected the keys {list(_KEYS)}, found {found}. "
            "Pass what state_dict() returned."
        )
    checksum = digest([state[key] for key in _KEYS[:-1]], outline=True)
    if checksum != state["checksum"]:
        raise ChunkDataError(
            f"The state is damaged: its checksum is {checksum} but should be "
            f"{state['checksum']}. Load another checkpoint."
        )
    position = json.loads(state["position"])
    if position["algorithm"] > ALGORITHM:
        raise ChunkDataError(
            f"The state was shuffled by algorithm {position['algorithm']}, and this chunkdata "
            f"knows up to {ALGORITHM}. Upgrade chunkdata."
        )
    return position


def _from_format_1(old: Any, step: int) -> Any:
    """It had one stream a rank, named no files, and kept most counts for all sources together."""
    (ranks, batch_size, accumulation), (steps, *totals) = old["shape"], old["totals"]
    sources, counts = [], np.zeros((len(old["sources"]) + 1, PASSES + 1), np.int64)
    for number, (name, saved) in enumerate(old["sources"].items()):
        history, places = saved["history"], saved["places"]
        part = len(places), [saved["geometry"]] * (len(history) + 1), history, False, PERIOD
        routes = [route_from_format_1(each, len(history), n) for n, each in enumerate(places)]
        new = {"name": name, "parts": [part] if places else [], "routes": routes}
        sources.append(saved | new | {"given": [0] * len(places), "is_over": False})
        counts[number, [ROWS, PASSES]] = saved["rows"], saved["passes"]
    counts[0 if len(sources) == 1 else -1, ROWS + 1 : PASSES] = totals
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
