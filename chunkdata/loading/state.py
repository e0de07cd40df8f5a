"""The ledger as a state dict, and back.

The keys are fixed and the variable part is one JSON string, because torch.distributed.checkpoint
loads only keys that a fresh loader already has.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chunkdata.common.digests import digest
from chunkdata.common.settings import differences
from chunkdata.common.tally import Tally
from chunkdata.errors import ChunkDataError, warn
from chunkdata.loading.ledger import Ledger, SourceLedger
from chunkdata.shuffling.places import ALGORITHM, LENIENT, Geometry, Place

FORMAT_VERSION = 1
_KEYS = ("format_version", "epoch", "step", "position", "checksum")

# For each source by name: its "data" settings and its "rows" settings.
Settings = dict[str, dict[str, dict[str, Any]]]


def encode_state(ledger: Ledger, settings: Settings) -> dict[str, Any]:
    position = {
        "algorithm": ALGORITHM,
        "first_step": ledger.first_step,
        "finished": ledger.finished,
        "shape": ledger.shape,
        "into_group": ledger.into_group,
        "group_targets": ledger.group_targets,
        "totals": ledger.totals,
        "left_out": +ledger.tally.left_out,
        "changed": +ledger.tally.changed,
        "sources": {
            name: {
                "settings": settings[name],
                "geometry": source.geometry,
                "lap": source.lap,
                "history": source.history,
                "places": source.places,
                "order": source.order,
                "done": source.done,
                "rows": source.rows,
                "passes": source.passes,
            }
            for name, source in ledger.sources.items()
        },
    }
    text = json.dumps(position, sort_keys=True, separators=(",", ":"))
    values = FORMAT_VERSION, ledger.epoch, ledger.step, text
    return dict(zip(_KEYS, (*values, digest(values)), strict=True))


def decode_state(state: Mapping[str, Any], settings: Settings, force: bool) -> Ledger:
    position = _verified(state)
    saved = position["sources"]
    if (removed := sorted(set(saved) - set(settings))) and not force:
        raise ChunkDataError(
            f"The state has the sources {sorted(saved)} but the loader has {sorted(settings)}. "
            f"Add {removed} again, or pass force_override_state_dict=True to forget them."
        )
    sources = {
        name: _source(name, saved[name], own, len(settings) > 1, force)
        if name in saved
        else SourceLedger()
        for name, own in settings.items()
    }
    restarted = not any(source.places for source in sources.values())
    return Ledger(
        sources,
        state["epoch"],
        0 if restarted else state["step"],
        position["first_step"] + (state["step"] if restarted else 0),
        position["finished"] and not restarted,
        tuple(position["shape"]),
        0 if restarted else position["into_group"],
        position["group_targets"],
        tuple(position["totals"]),
        Tally(Counter(position["left_out"]), Counter(position["changed"])),
    )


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


def _source(
    name: str, saved: dict[str, Any], own: dict[str, Any], several: bool, force: bool
) -> SourceLedger:
    source = SourceLedger(
        saved["geometry"] and Geometry(*saved["geometry"]),
        saved["lap"],
        tuple(map(tuple, saved["history"])),
        tuple(map(Place.from_json, saved["places"])),
        saved["order"],
        saved["done"],
        saved["rows"],
        saved["passes"],
    )
    data, rows = (
        differences(saved["settings"][kind], own[kind], ("in the state", "here"))
        for kind in ("data", "rows")
    )
    found = "; ".join(filter(None, (data, rows)))
    subject = f"the source {name!r}" if several else "this loader"
    if found and not force:
        raise ChunkDataError(
            f"The state does not fit {subject}: {found}. Restore the data and settings, or pass "
            "force_override_state_dict=True, which may repeat samples."
        )
    if data:
        warn(
            f"Overriding the state of {subject}: {found}. Its position means nothing now, so its "
            "epoch starts over: samples that were seen in it will be seen again."
        )
        return source.rewound()
    if not rows:
        return _unchecked(source, restart=False) if force else source
    warn(
        f"Overriding the state of {subject}: {found}. Each rank's open block starts over, so up to "
        "a block of samples for each rank will be seen again. None is lost."
    )
    return _unchecked(source, restart=True)


def _unchecked(source: SourceLedger, restart: bool) -> SourceLedger:
    """Let the open blocks be other than they were; one that is starts over."""
    places = tuple(
        place._replace(
            cursors=tuple(
                cursor._replace(
                    check=LENIENT + cursor.check.lstrip(LENIENT), row=0 if restart else cursor.row
                )
                for cursor in place.cursors
            )
        )
        for place in source.places
    )
    return replace(source, places=places)
