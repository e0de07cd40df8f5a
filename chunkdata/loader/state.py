"""The ledger as a state dict, and back.

The keys are fixed and the variable part is one JSON string, because torch.distributed.checkpoint
loads only keys that a fresh loader already has.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct, structs

from chunkdata.data.blend import StepShape
from chunkdata.errors import ChunkDataError
from chunkdata.hashing import digest
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.migrate import migrate_state
from chunkdata.loader.passes import Absence, Pass
from chunkdata.loader.steering import SavedSteering, Steering
from chunkdata.stream.geometry import Geometry, StreamCount
from chunkdata.stream.migrate import Unlocated
from chunkdata.stream.order import Dealt
from chunkdata.stream.position import ALGORITHM, FORMAT_VERSION, Position
from chunkdata.stream.source import Part
from chunkdata.tally import Tally

_KEYS = ("format_version", "epoch", "step", "position", "checksum")


class Setup(NamedTuple):
    """What a position belongs to. The lists have an entry for each source."""

    names: list[str]
    settings: list[dict[str, dict[str, Any]]]  # those that decide its "data", and its "rows"
    listings: list[str]  # of its files
    mixing: str  # a hash of the weights and phases, which a resume may change; empty if unknown
    algorithm: int = ALGORITHM  # that made the steps before it
    unlocated: Sequence[Unlocated | None] = ()  # what a migration leaves for when data is at hand


class _SavedPart(Struct):
    streams: int = msgspec.field(name="lanes")
    hand: int
    history: tuple[Dealt, ...]
    pace: float
    has_files: bool  # of its own, and not just the reader's
    follows: int | None = None


class _SavedSource(Struct):
    name: str
    settings: dict[str, dict[str, Any]]
    lap: int
    parts: list[_SavedPart]
    # For each stream:
    opened: list[int]  # chunks of its share
    open_windows: list[int]
    given: tuple[int, ...]
    windows: dict[str, list[Any]]  # the positions of all those, field by field
    geometry: Geometry | None
    budget: int
    order: str
    order_ranks: int
    done: int
    is_over: bool
    limit: float = 0.0
    lengths: tuple[int, int] | None = None
    absences: tuple[Absence, ...] = ()


class _SavedLedger(Struct):
    sources: list[_SavedSource]
    algorithm: int
    mixing: str
    counts: list[list[int]]
    left_out: dict[str, int]
    changed: dict[str, int]
    # As the ledger has them:
    group: int
    drawn: int
    tokens_drawn: int
    finished: bool
    first_step: int
    first_group: int
    shape: tuple[int, int, int]
    into_group: int
    into_rows: int
    group_targets: int | float
    steps: int
    mixed_since: int
    shuffled_since: int
    streams: StreamCount | None
    stage: StepShape = StepShape()
    steered: SavedSteering = msgspec.field(default_factory=SavedSteering)


_OF_LEDGER = [
    n for n in _SavedLedger.__struct_fields__ if n in Ledger.__annotations__ and n != "counts"
]
_OF_PASS = [*(Pass.__annotations__.keys() & _SavedSource.__struct_fields__) - {"parts"}]


def encode_state(ledger: Ledger, setup: Setup) -> dict[str, Any]:
    passes = zip(ledger.current(), setup.listings, strict=True)
    # A listing needs no escapes, so it is joined on as it is: it may be a million characters long.
    files = ",".join('["' + '","'.join(_listings(*each)) + '"]' for each in passes)
    text = f'{{"files":[{files}],{encode_position(ledger, setup)[1:]}'
    values = FORMAT_VERSION, ledger.epoch, ledger.step, text
    return dict(zip(_KEYS, (*values, digest(values)), strict=True))


def _listings(own: Pass, of_reader: str) -> list[str]:
    return [part.files or of_reader for part in own.parts] or [of_reader]


def encode_position(ledger: Ledger, setup: Setup) -> str:
    """All but the names of the files."""
    sources = map(_saved_source, setup.names, setup.settings, ledger.laps, ledger.current())
    tally = dict(+ledger.tally.left_out), dict(+ledger.tally.changed)
    fields = {name: getattr(ledger, name) for name in _OF_LEDGER}
    fields["steered"] = ledger.steering.saved()
    saved = _SavedLedger(
        [*sources], ALGORITHM, setup.mixing, ledger.counts.tolist(), *tally, **fields
    )
    return json.dumps(msgspec.to_builtins(saved), sort_keys=True, separators=(",", ":"))


def _saved_source(name: str, settings: Any, lap: int, own: Pass) -> _SavedSource:
    parts = [
        _SavedPart(p.streams, p.hand, p.history, p.pace, bool(p.files), p.follows)
        for p in own.parts
    ]
    opened, counts = [each[-1].first for each in own.routes], [len(each) - 1 for each in own.routes]
    columns = zip(*(structs.astuple(at) for route in own.routes for at in route[:-1]), strict=True)
    windows = dict(zip(Position.__struct_encode_fields__, map(list, columns), strict=False))
    fields = {field: getattr(own, field) for field in _OF_PASS}
    return _SavedSource(name, settings, lap, parts, opened, counts, windows=windows, **fields)


def decode_state(state: Mapping[str, Any]) -> tuple[Ledger, Setup]:
    """The ledger as it was saved, and what it was saved with."""
    position, unlocated = _verified(state), list[Unlocated | None]()
    if state["format_version"] < FORMAT_VERSION:
        position, unlocated = migrate_state(position, state["format_version"], state["step"])
    saved, files = msgspec.convert(position, _SavedLedger), position["files"]
    laps = tuple(each.lap for each in saved.sources)
    ledger = Ledger(
        dict(zip(enumerate(laps), map(_pass_of, saved.sources, files), strict=True)),
        laps,
        np.array(saved.counts, np.int64),
        state["epoch"],
        state["step"],
        tally=Tally(Counter(saved.left_out), Counter(saved.changed)),
        steering=Steering.of(saved.steered),
        **{name: getattr(saved, name) for name in _OF_LEDGER},
    )
    names, settings = [s.name for s in saved.sources], [s.settings for s in saved.sources]
    listings = [each[0] for each in files]
    return ledger, Setup(names, settings, listings, saved.mixing, saved.algorithm, (*unlocated,))


def as_decoded(ledger: Ledger, setup: Setup) -> tuple[Ledger, Setup]:
    """What their state would give back: it has no later passes, and nothing to warn of."""
    passes = dict(zip(enumerate(ledger.laps), ledger.current(), strict=True))
    tally = Tally(+ledger.tally.left_out, +ledger.tally.changed)
    pairs = zip(passes.values(), setup.listings, strict=True)
    listings = [_listings(own, listing)[0] for own, listing in pairs]
    return replace(ledger, passes=passes, tally=tally), setup._replace(listings=listings)


def _pass_of(saved: _SavedSource, listings: list[str]) -> Pass:
    parts = tuple(
        Part(
            p.streams, p.hand, p.history, p.pace, listing if p.has_files else "", follows=p.follows
        )
        for p, listing in zip(saved.parts, listings, strict=False)
    )
    rows = zip(*saved.windows.values(), strict=True)
    windows = (
        msgspec.convert(dict(zip(saved.windows, row, strict=True)), Position) for row in rows
    )
    rests = (route[0] for part in parts for route in part.unopened())
    routes = tuple(
        (*islice(windows, count), structs.replace(rest, first=first))
        for rest, first, count in zip(rests, saved.opened, saved.open_windows, strict=True)
    )
    return Pass(parts, routes, **{field: getattr(saved, field) for field in _OF_PASS})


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
