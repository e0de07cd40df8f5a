"""Fitting a saved ledger to a loader whose data or settings may have changed since.

By default any change is refused. With `adapt`, those that can be made without losing the place are
made. With `force`, the loader's settings win in any case, and what no longer fits starts over.

    files added      become a part of the pass with streams of their own, paced to end with it
    files removed    stay in their part's listing as holes, so that no other chunk or record moves
    seq_len          each open block notes what it has delivered, and its rest is packed anew
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from chunkdata.common.seeding import derive, permutation
from chunkdata.common.settings import differences
from chunkdata.errors import ChunkDataError, warn
from chunkdata.loader.ledger import ROWS, Ledger, Pass, dealt_again
from chunkdata.loader.plan import Rules
from chunkdata.loader.rounds import first_parts
from chunkdata.loader.state import Setup
from chunkdata.readers import listings
from chunkdata.readers.listings import Difference
from chunkdata.stream.position import (
    COUNT,
    EXTENT_SCALE,
    LENIENT,
    SLOT,
    UNFINISHED,
    Position,
    Route,
    decode_layout,
)
from chunkdata.stream.source import PERIOD, Part, Source
from chunkdata.stream.stream import Streams

_SIDES = "in the state", "here"
_OF_FILES = {"data", "chunks"}
_ADAPTABLE = _OF_FILES | {"cache", "seq_len", "stride"}
# Readers cut their pieces by these, so a position that names no pieces is lost with them.
_CUTTING = {"task", "text_field", "columns"}
_LONGEST_PERIOD = 1 << 30


@dataclass
class Changes:
    """What a resume changed, and what repeats for that. Printing it gives an account."""

    added: list[str] = field(default_factory=list)  # files; a changed one is removed and added
    removed: list[str] = field(default_factory=list)
    repeated_rows: int = 0  # at most, of the length that they had
    repeated_tokens: int = 0  # at most
    lines: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.lines:
            return "Nothing has changed."
        repeats = "Nothing repeats."
        if self.repeated_rows:
            tokens = f" ({self.repeated_tokens:,} tokens)" if self.repeated_tokens else ""
            repeats = f"At most {self.repeated_rows:,} rows{tokens} repeat."
        return "\n".join([*self.lines, repeats])


def fit_ledger(
    ledger: Ledger, saved: Setup, own: Setup, rules: Rules, adapt: bool, force: bool
) -> tuple[Ledger, Changes]:
    changes, blend = Changes(), rules.blend
    if gone := sorted(set(saved.names) - set(own.names)):
        if not (adapt or force):
            raise ChunkDataError(
                f"The state has the sources {sorted(saved.names)} but the loader has "
                f"{sorted(own.names)}. Add {gone} again, or pass adapt=True to forget them."
            )
        changes.lines.append(f"Sources removed: {gone}.")
    if new := sorted(set(own.names) - set(saved.names)):
        changes.lines.append(f"Sources added: {new}.")
    if found := differences({"streams": saved.streams}, {"streams": own.streams}, _SIDES):
        if saved.streams and not (adapt or force):
            raise ChunkDataError(
                f"The state does not fit this loader: {found}, which would change the order of the "
                "run. Restore it, or pass adapt=True to go on with the unseen rows in a new order."
            )
        changes.lines.append(f"{found}: the unseen rows come in a new order.")

    sources = [dataset.source() for dataset in blend.sources.values()]
    counts, laps, passes = np.zeros((len(sources) + 1, 6), np.int64), [], []
    for number, wanted in enumerate(first_parts(rules, sources)):
        name, lap, fitted = own.names[number], 0, Pass()
        if name in saved.names:
            old = saved.names.index(name)
            lap, counts[number] = ledger.laps[old], ledger.counts[old]
            fitter = _Fitter(
                name if len(sources) > 1 else None,
                sources[number],
                wanted,
                saved.settings[old],
                own.settings[number],
                (ledger.epoch, lap),
                changes,
            )
            fitted = fitter.fit(ledger.passes[old, lap], saved.listings[old], adapt, force)
        if saved.streams != own.streams and fitted.parts:
            first, *others = fitted.by_part()
            fitted = fitted.with_parts(
                [dealt_again(*first, wanted.lanes, *wanted.geometries), *others]
            )
        laps.append(lap)
        passes.append(fitted)
    counts[-1, ROWS + 1 :] = (ledger.counts.sum(0) - counts.sum(0))[ROWS + 1 :]

    finished = ledger.finished and not (changes.added and blend.until == "all")
    if blend.phase_ends:  # Phases may have been added, or sources given more passes.
        finished = ledger.tokens_drawn >= blend.phase_ends[-1] and not ledger.into_group
    keyed = dict(zip(enumerate(laps), passes, strict=True))
    ledger = replace(ledger, passes=keyed, laps=tuple(laps), counts=counts, finished=finished)
    if force and ledger.step and not any(each.parts for each in passes):
        ledger = replace(ledger.rewound(-1), epoch=ledger.epoch)
    return ledger, changes


@dataclass
class _Fitter:
    """For one source."""

    name: str | None
    source: Source
    wanted: Part  # as a new pass would begin
    saved: dict[str, dict[str, Any]]
    now: dict[str, dict[str, Any]]
    epoch_and_lap: tuple[int, int]
    changes: Changes

    def __post_init__(self) -> None:
        self._old, self._new = (each["data"] | each["rows"] for each in (self.saved, self.now))
        keys = self._old.keys() | self._new.keys()
        self._differing = {key for key in keys if self._old.get(key) != self._new.get(key)}

    def fit(self, own: Pass, listing: str, adapt: bool, force: bool) -> Pass:
        reader, files = self.source.reader, None
        earlier = [part.files or listing for part in own.parts] or [listing]
        if listing and reader.listing() and (self._differing or earlier != [reader.listing()]):
            files = reader.compare(earlier)
            self._differing |= {"data"} if files.removed or files.added else set()
        if not self._differing:
            return _each_position(own, _lenient) if force else own
        obstacle = self._obstacle(own, files)
        if adapt and not obstacle:
            return self._adapt(own, files)
        found = "; ".join(
            filter(None, [differences(self._old, self._new, _SIDES), str(files or "")])
        )
        subject = f"the source {self.name!r}" if self.name else "this loader"
        if not force:
            offer = "Pass adapt=True to go on without losing the place. Or restore"
            remedy = offer if not obstacle else f"{obstacle} Restore" if adapt else "Restore"
            raise ChunkDataError(
                f"The state does not fit {subject}: {found}. {remedy} the data and settings, or "
                "pass force_override_state_dict=True, which may repeat samples."
            )
        outcome, own = self._start_over(own)
        self.changes.lines.append(f"Overriding the state of {subject}: {found}. {outcome}")
        warn(self.changes.lines[-1])
        return own

    def _obstacle(self, own: Pass, files: Difference | None) -> str:
        """Why `adapt` cannot follow, if it cannot."""
        if fixed := sorted(self._differing - _ADAPTABLE):
            return f"adapt=True cannot keep the place through a change of {', '.join(fixed)}."
        if not self._differing & _OF_FILES or not own.has_begun:
            return ""
        if not self.source.reader.listing():
            return "adapt=True follows changes in files only, and this reader lists none."
        if files is None:
            return (
                "This state does not name its files, as none of format 1 does. Load it with the "
                "old files and save it again; that state adapts."
            )
        # A fingerprint ends with the splits that were taken of the files.
        if len({each["data"].partition(", part ")[2] for each in (self._old, self._new)}) > 1:
            return "adapt=True cannot keep the place through a change of split or subsample."
        return ""

    def _start_over(self, own: Pass) -> tuple[str, Pass]:
        if self._differing & self.now["data"].keys():
            outcome = "Its position means nothing now, so its epoch starts over: samples that were"
            return f"{outcome} seen in it will be seen again.", Pass()
        names_pieces = all(at.layout for route in own.routes for at in route[:-1])
        # The end-of-document token says where a bare token file is cut into records.
        if "eos_token_id" in self._differing or (self._differing & _CUTTING and not names_pieces):
            outcome = "Each open window starts over, so up to a cache of samples for each stream"
            own = _each_position(own, lambda at: Position(*at.window))
        else:
            outcome = (
                "Each stream's open block starts over, or its window if that is cut otherwise now, "
                "so those samples"
            )
            own = _each_position(own, lambda at: _lenient(at)._replace(row=0, earlier=()))
        return f"{outcome} will be seen again. None is lost.", own

    def _adapt(self, own: Pass, files: Difference | None) -> Pass:
        old, new = (
            {k: each.get(k) for k in self._differing - _OF_FILES} for each in (self._old, self._new)
        )
        for found in filter(None, [differences(old, new, _SIDES), str(files or "")]):
            self.changes.lines.append(f"{self.name}: {found}." if self.name else f"{found}.")
        if files:
            self.changes.removed += [entry.name for entry in files.removed]
            self.changes.added += [entry.name for entry in files.added]
        if self._differing & _OF_FILES:
            own = self._with_files(own, files) if files and own.has_begun else Pass()
        if self._differing & {"seq_len", "stride"}:
            lengths = self._old["seq_len"], self._old.get("stride", 0)
            own = _each_position(own, lambda at: _repacked(at, *lengths))
        return own

    def _with_files(self, own: Pass, files: Difference) -> Pass:
        parts: list[tuple[Part, Sequence[Route]]] = []
        pace = 0.0  # rows a tick, of all streams that have not ended
        for number, (part, routes) in enumerate(own.by_part()):
            part = part._replace(files=listings.encode(files.kept[number]))
            streams = self.source.streams(part, *self.epoch_and_lap, number)
            without_removed = partial(self._without_removed, streams)
            parts.append((part, [(*map(without_removed, r[:-1]), r[-1]) for r in routes]))
            share = streams.deals[-1].share
            pace += sum(len(r) > 1 or r[-1].first < share(r[-1].lane) for r in routes) / part.period
        if not files.added:
            return replace(own.with_parts(parts), given=own.given)
        # The new streams take their turns as often as lets them end with the others.
        size = sum(entry.size for entry in files.added)
        chunks = sum(entry.chunks for entry in files.added)
        kept = sum(entry.size for entries in files.kept for entry in entries if entry.kind)
        everything = sum(entry.size for entries in files.kept for entry in entries)
        left = kept * max(0, 1 - own.done / EXTENT_SCALE / max(1, everything))
        lanes, geometries = self.wanted.lanes, self.wanted.geometries
        if geometries[0].small:
            lanes = max(1, min(chunks, round(lanes * size / max(1, size + left))))
        period = min(lanes, chunks) * left / max(1, size) / pace if pace and left else PERIOD
        period = max(1, min(round(period), _LONGEST_PERIOD))
        part = Part(lanes, geometries, (), listings.encode(files.added), period)
        return replace(own.with_parts([*parts, (part, part.unopened())]), is_over=False)

    def _without_removed(self, streams: Streams, at: Position) -> Position:
        """A block that held records of a removed file is another now, and starts over."""
        chunks = streams.deals[at.deal].chunks(at.lane, at.first, at.size)
        gone = np.array([index >= 0 and streams.reader.lacks(index) for index in chunks])
        if not gone.any() or at.is_between_blocks or not at.check:
            return at
        if not at.layout:
            self.changes.lines.append("A window from a state of format 1 starts over, and repeats.")
            return Position(*at.window)
        layout = decode_layout(at.layout)
        layout = layout[layout[:, COUNT] != UNFINISHED]
        lost = np.repeat(gone[layout[:, SLOT]], layout[:, COUNT])
        if streams.builder.shuffle:
            lost = lost[permutation(len(lost), derive(streams.key, *at.window, at.fill))]
        if not lost[at.start : at.stop].any():
            return at
        delivered = [(self._old.get("seq_len", 0), at.row), *(each[::2] for each in at.earlier)]
        self.changes.repeated_rows += sum(rows for _, rows in delivered)
        self.changes.repeated_tokens += sum(seq_len * rows for seq_len, rows in delivered)
        return _lenient(at)._replace(row=0, earlier=())


def _each_position(own: Pass, change: Callable[[Position], Position]) -> Pass:
    routes = tuple((*map(change, route[:-1]), route[-1]) for route in own.routes)
    return replace(own, routes=routes)


def _lenient(at: Position) -> Position:
    return at._replace(check=LENIENT + at.check.lstrip(LENIENT)) if at.check else at


def _repacked(at: Position, seq_len: int, stride: int) -> Position:
    earlier = (*at.earlier, (seq_len, stride, at.row, at.phase)) if at.row else at.earlier
    return _lenient(at)._replace(row=0, earlier=earlier)
