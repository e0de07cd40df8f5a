"""The ledger: where every stream of every source stands. All ranks keep the same one."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError
from chunkdata.hashing import digest
from chunkdata.reporting import Tally
from chunkdata.stream.position import (
    ALGORITHM,
    Geometry,
    Mark,
    Route,
    advance,
    route_from_format_1,
    route_from_json,
)
from chunkdata.stream.source import PERIOD, Part

# The columns of `Ledger.counts`.
ROWS, SAMPLES, TOKENS, PADDING, TARGETS, PASSES = range(6)

# A source's number and a lap: the passes over it that were finished before, in this epoch.
Key = tuple[int, int]

# A pass gets larger windows in mid-run once its source is due this much more memory.
_GROWTH = 1.5


def sources_of(spans: dict[Key, slice]) -> Ints:
    """The source of each stream."""
    return np.repeat([key[0] for key in spans], [s.stop - s.start for s in spans.values()])


@dataclass(frozen=True)
class Pass:
    """One pass over one source. Its streams are those of its parts, end to end."""

    parts: tuple[Part, ...] = ()  # none until it begins
    routes: tuple[Route, ...] = ()
    given: tuple[int, ...] = ()  # each stream's rows since the streams last changed
    order: str = ""  # hash of the order, if a sampler subclass made it
    done: int = 0  # in the unit of `Mark.extent`
    is_over: bool = False  # and no other follows in this epoch
    # Each stream's blocks that are built but not wholly delivered. Never saved.
    offered: tuple[tuple[Mark, ...], ...] = ()

    @property
    def has_begun(self) -> bool:
        return any(len(route) > 1 or route[0].first or route[0].deal for route in self.routes)

    def by_part(self) -> list[tuple[Part, Sequence[Route]]]:
        ends = np.cumsum([part.lanes for part in self.parts]).tolist()
        pairs = zip(self.parts, ends, strict=True)
        return [(part, self.routes[end - part.lanes : end]) for part, end in pairs]

    def with_parts(self, parts: Sequence[tuple[Part, Sequence[Route]]]) -> "Pass":
        routes = tuple(route for _, own in parts for route in own)
        given = (0,) * len(routes)
        return replace(self, parts=tuple(part for part, _ in parts), routes=routes, given=given)

    def dealt_again(self, lanes: int, geometry: Geometry) -> "Pass":
        """Its open windows and unopened chunks, shared out among `lanes` streams.

        Parts that joined later keep their share of the streams, and their pace.
        """
        parts: list[tuple[Part, Sequence[Route]]] = []
        for old, routes in self.by_part():
            own, period = lanes, old.period
            if parts:
                chunks = sum(entry.chunks for entry in old.entries)
                own = max(1, min(round(old.lanes * lanes / self.parts[0].lanes), chunks))
                period = max(1, round(period * own * self.parts[0].lanes / (old.lanes * lanes)))
            history = *old.history, tuple(route[-1].first for route in routes)
            geometries = *old.geometries, geometry
            part = old._replace(lanes=own, geometries=geometries, history=history, period=period)
            windows = [position for route in routes for position in route[:-1]]
            dealt = [(*windows[lane::own], *rest) for lane, rest in enumerate(part.unopened())]
            parts.append((part, dealt))
        return self.with_parts(parts)

    def fitted(self, wanted: Part) -> "Pass":
        """With the streams that a new pass gets. If it had others, its rest is dealt afresh."""
        if not self.parts:
            return self.with_parts([(wanted, wanted.unopened())])
        part, geometry = self.parts[0], wanted.geometries[0]
        old = part.geometries[-1]
        if old.small != geometry.small or wanted.memory > _GROWTH * part.memory:
            return self.dealt_again(wanted.lanes, geometry)
        if old.small or part.lanes == wanted.lanes:
            return self
        return self.dealt_again(wanted.lanes, old)

    def after(self, taken: Ints | None, tally: Tally) -> "Pass":
        """After each stream's next `taken` rows; with None, after all that they have offered."""
        routes, offered, done = list(self.routes), list(self.offered), self.done
        if taken is None:
            wanted, given = [sum(m.left for m in marks) + 1 for marks in offered], self.given
        else:
            wanted, given = taken.tolist(), tuple((taken + self.given).tolist())
        for stream, count in enumerate(wanted):
            if not (count and (marks := offered[stream])):
                continue
            for used, mark in enumerate(marks, 1):  # noqa: B007
                rows = min(count, left := mark.left)
                done += mark.extent_of(rows)
                if mark.tally:
                    tally.add(mark.tally)
                if not (count := count - rows):
                    break
            routes[stream], offered[stream] = advance(routes[stream], mark, rows), marks[used:]
            if rows < left:
                rest = Mark(routes[stream][0], mark.closes_window, mark.extent, None, *mark[4:])
                offered[stream] = rest, *marks[used:]
        return Pass(
            self.parts, tuple(routes), given, self.order, done, self.is_over, tuple(offered)
        )


class PassEnd(NamedTuple):
    row: int  # of the plan: it counts once the row of this number has been delivered
    key: Key
    follows: bool  # whether the source goes on with another lap
    dropped: int = 0  # rows, under drop_last


class Plan(NamedTuple):
    """The next steps, numbered from 0. A stream gives its rows in the order listed."""

    # For each row:
    steps: Ints
    streams: Ints  # numbered over all passes, as in `spans`
    ranks: Ints  # that gets it
    # For each step:
    makers: Ints  # the source whose task makes the batches
    drawn: Ints  # rows of the epoch's sequence, from the start of the plan to the end of this step
    spans: dict[Key, slice]
    ends: list[PassEnd]
    ends_epoch: bool
    dropped: int = 0  # rows at the end of the epoch, under drop_last
    unfinished: Sequence[int] = ()  # sources that the end of the epoch leaves rows in


@dataclass(frozen=True)
class Ledger:
    # Each source's current pass, and the later ones that the streams have opened already.
    passes: dict[Key, Pass]
    laps: tuple[int, ...]
    # `[source, count]` over all ranks and epochs. A last row has what belongs to no source.
    counts: Ints
    epoch: int = 0
    # In this epoch, also what was skipped:
    step: int = 0  # batches
    group: int = 0  # optimizer steps that are complete
    drawn: int = 0  # rows
    tokens_drawn: int = 0  # rows times their seq_len
    finished: bool = False  # the epoch has nothing left
    # The batches and optimizer steps of the epochs before it:
    first_step: int = 0
    first_group: int = 0
    # Of the last step, so that a group of accumulated steps is not resumed in another shape.
    shape: tuple[int, int, int] = (0, 0, 1)  # ranks, batch size, accumulation steps
    into_group: int = 0  # batches of an unfinished group that were handed out
    group_targets: int = 0  # of that whole group
    steps: int = 0  # handed out, over all epochs
    tally: Tally = field(default_factory=Tally)
    mixed_since: int = 0  # the optimizer step at which weights or phases last changed

    @classmethod
    def fresh(cls, sources: int, epoch: int) -> "Ledger":
        passes = {(source, 0): Pass() for source in range(sources)}
        return cls(passes, (0,) * sources, np.zeros((sources + 1, 6), np.int64), epoch)

    @property
    def optimizer_step(self) -> int:
        return self.first_group + self.group

    def current(self) -> list[Pass]:
        return [self.passes[key] for key in enumerate(self.laps)]

    def reopened(self, max_passes: Sequence[float]) -> "Ledger":
        """A cycling source that had run out goes on if it may have more passes now."""
        states = zip(self.laps, self.current(), max_passes, strict=True)
        laps = tuple(lap + (own.is_over and lap + 1 < most) for lap, own, most in states)
        return replace(self, laps=laps)

    def rewound(self, epoch: int) -> "Ledger":
        """The start of an epoch. The counts go on."""
        moves_on = epoch != self.epoch
        return replace(
            Ledger.fresh(len(self.laps), epoch),
            counts=self.counts,
            first_step=self.first_step + self.step * moves_on,
            first_group=self.first_group + self.group * moves_on,
            steps=self.steps,
            tally=self.tally,
            mixed_since=self.mixed_since,
        )

    def after(self, plan: Plan, counts: Ints, targets: Ints, seq_len: int, steps: int) -> "Ledger":
        """After so many steps of a plan, which deliver `counts[step, source, count]`.

        Steps are planned ahead, but the ledger is asked for as of the batch just handed out. So it
        is worked out only when someone asks. `targets` has those of each step's whole group.
        """
        finished = plan.ends_epoch and steps == len(plan.makers)
        rows = int(np.searchsorted(plan.steps, steps))
        passes, laps, tally = dict(self.passes), list(self.laps), self.tally.copy()
        total = max(span.stop for span in plan.spans.values())
        taken = np.bincount(plan.streams[:rows], minlength=total)
        for key, span in plan.spans.items():
            if taken[span].any():
                passes[key] = passes[key].after(taken[span], tally)
        totals = self.counts.copy()
        totals[:-1, :PASSES] += counts[:steps].sum(0)
        dropped = plan.dropped * finished
        for end in plan.ends:
            if end.row < rows or finished:
                passes[end.key] = replace(passes[end.key].after(None, tally), is_over=True)
                totals[end.key[0], PASSES] += 1
                dropped += end.dropped
                if end.follows:
                    del passes[end.key]
                    laps[end.key[0]] += 1
        if dropped:
            tally.left_out["drop_last_rows"] += dropped
        groups, into_group = divmod(self.into_group + steps, self.shape[2])
        if finished and into_group:
            groups, into_group = groups + 1, 0
        drawn = int(plan.drawn[steps - 1]) if steps else 0
        return replace(
            self,
            passes=passes,
            laps=tuple(laps),
            counts=totals,
            step=self.step + steps,
            group=self.group + groups,
            drawn=self.drawn + drawn,
            tokens_drawn=self.tokens_drawn + drawn * seq_len,
            finished=finished,
            into_group=into_group,
            group_targets=int(targets[steps - 1]) if into_group else 0,
            steps=self.steps + steps,
            tally=tally,
        )

    def without(self, skipped: Ints, steps: int) -> "Ledger":
        """With the counts and steps that were skipped taken out of what was delivered."""
        tally = self.tally.copy()
        tally.left_out["skipped_rows"] += int(skipped[:, ROWS].sum())
        return replace(self, counts=self.counts - skipped, steps=self.steps - steps, tally=tally)


# The ledger as a state dict, and back.
#
# The keys are fixed and the variable part is one JSON string, because torch.distributed.checkpoint
# loads only keys that a fresh loader already has.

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
