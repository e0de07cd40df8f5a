"""Fitting a saved ledger to a loader whose data or settings may have changed since.

By default any change is refused. With `adapt`, those that can be made without losing the place are
made. With `force`, the loader's settings win in any case, and what no longer fits starts over.

    files added      become a part of the pass, with a share of its streams, paced to end with it
    files removed    stay in their part's listing as holes, so that no other chunk or record moves
    files put back   go on from where they were removed (`absences.py`)
    seq_len          is followed as the pass is opened (`dividing.py`), like that of a phase
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import ChunkDataError, differences, warn
from chunkdata.hashing import derive, permutation
from chunkdata.loader.absences import Absence
from chunkdata.loader.dividing import unopened_chunks
from chunkdata.loader.edition import Edition
from chunkdata.loader.ledger import PASSES, ROWS, TOKENS, Ledger, Pass
from chunkdata.loader.migrate import Unlocated, locate, not_found, of_earlier_release, unnamed_files
from chunkdata.loader.rules import Rules
from chunkdata.loader.state import Setup
from chunkdata.readers import listings
from chunkdata.readers.listings import Difference
from chunkdata.readers.subset import advice_on_key
from chunkdata.reporting import count
from chunkdata.stream.excluding import Names
from chunkdata.stream.geometry import StreamCount
from chunkdata.stream.position import (
    ALGORITHM,
    CHUNK_SLOT,
    COUNT,
    EXTENT_SCALE,
    UNFINISHED,
    EarlierRows,
    Position,
    Route,
    decode_ranges,
)
from chunkdata.stream.reading import Reading
from chunkdata.stream.source import Part, Source
from chunkdata.tasks.custom import ArrayAdapter, TokenAdapter

# The open blocks of a source with a smaller share are not all reached in the first steps.
_RARE = 0.01
_SIDES = "in the state", "here"
_OF_FILES = {"data", "chunks"}
_ADAPTABLE = _OF_FILES | {"cache", "seq_len", "stride"}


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
        tokens = f" ({self.repeated_tokens:,} tokens)" if self.repeated_tokens else ""
        repeats = f"at most {self.repeated_rows:,} rows{tokens} repeat"
        repeats = repeats if self.repeated_rows else "nothing repeats"
        if self.added and self.removed:
            repeats = f"a changed or renamed file is read in full. Of the other files, {repeats}"
        return "\n".join([*self.lines, f"{repeats[0].upper()}{repeats[1:]}."])


def fit_ledger(
    ledger: Ledger,
    saved: Setup,
    edition: Edition,
    streams: StreamCount | None,
    adapt: bool,
    force: bool,
) -> tuple[Ledger, Changes]:
    """`streams` is the user's choice, if there is one."""
    own, blend = edition.setup, edition.blend
    changes, before, streams = Changes(), ledger.streams, streams or ledger.streams
    if gone := sorted(set(saved.names) - set(own.names)):
        if not (adapt or force):
            raise ChunkDataError(
                f"The state has the sources {sorted(saved.names)} but the loader has "
                f"{sorted(own.names)}. Add {gone} again, or pass adapt=True to forget them."
            )
        changes.lines.append(f"Sources removed: {gone}.")
    if new := sorted(set(own.names) - set(saved.names)):
        changes.lines.append(f"Sources added: {new}.")
    if streams and streams != before:
        number = before.number if before and before.is_fixed else None
        found = differences({"streams": number}, {"streams": streams.number}, _SIDES)
        if number and not (adapt or force):
            raise ChunkDataError(
                f"The state does not fit this loader: {found}, which would change the order of the "
                "run. Restore it, or pass adapt=True to go on with the unseen rows in a new order."
            )
        changes.lines.append(f"{found}: the unseen rows come in a new order.")

    sources = [dataset.source() for dataset in blend.sources.values()]
    counts, laps, passes = np.zeros((len(sources) + 1, PASSES + 1), np.int64), [], []
    for number, name in enumerate(own.names):
        lap, fitted = 0, Pass()
        if name in saved.names:
            old = saved.names.index(name)
            lap, counts[number] = ledger.laps[old], ledger.counts[old]
            rows = blend.datasets[number].released_defaults() | saved.settings[old]["rows"]
            fitter = _Fitter(
                name if len(sources) > 1 else None,
                sources[number],
                saved.unlocated[old] if saved.unlocated else None,
                (saved.settings[old] | {"rows": rows}, own.settings[number]),
                (ledger.epoch, lap),
                counts[number],
                changes,
            )
            fitted = fitter.fit(ledger.passes[old, lap], saved.listings[old], adapt, force)
            fitted = fitter.marked(fitted) if saved.algorithm < ALGORITHM else fitted
        laps.append(lap)
        passes.append(fitted if streams == before else replace(fitted, budget=0))
    counts[-1, ROWS + 1 :] = (ledger.counts.sum(0) - counts.sum(0))[ROWS + 1 :]

    can_go_on = blend.until == "all" or not any(each.is_over for each in passes)
    finished = ledger.finished and not (can_go_on and adapt and (changes.added or new))
    if blend.until == "never":  # Phases may have been added, or sources given more passes.
        end = blend.phase_ends[-1] if blend.phase_ends else np.inf
        finished = ledger.tokens_drawn >= end and not ledger.into_group
    keyed = dict(zip(enumerate(laps), passes, strict=True))
    ledger = replace(ledger, passes=keyed, laps=tuple(laps), counts=counts)
    ledger = replace(ledger, finished=finished, streams=streams)
    if force and ledger.step and not any(each.parts for each in passes):
        ledger = replace(ledger.rewound(-1), epoch=ledger.epoch)
    return ledger, changes


def fit_steering(
    ledger: Ledger,
    saved: Setup,
    edition: Edition,
    calls: Sequence[Mapping[str, Names]],
    changes: Changes,
) -> Ledger:
    """With what the loader was given, also in `calls` of `exclude`, that the state lacks.

    None of it needs `adapt`.
    """
    blend, step = edition.blend, ledger.next_step
    if saved.mixing not in ("", edition.setup.mixing):
        ledger = replace(ledger, mixed_since=ledger.optimizer_step)
        changes.lines.append("The weights, phases or other options of the mixture differ.")
    steering = ledger.steering.resumed(step, blend, blend.phase_at(ledger.tokens_drawn))
    if steering is not ledger.steering:
        changes.lines.append("They replace those of the last call of set_weights.")
    given = {}
    for name, dataset in blend.sources.items():
        parts = dataset.exclude, *(call[name] for call in calls if name in call)
        given[name] = Names.union(pair for each in parts for pair in each.positions.items())
    new = edition.not_excluded(given, steering)
    if documents := sum(map(len, new.values())):
        changes.lines.append(f"{count(documents, 'more document')} excluded from step {step:,}.")
    return replace(ledger, steering=steering.with_excluded(step, new))


def verify_open_blocks(edition: Edition, rules: Rules, ledger: Ledger, also_others: bool) -> None:
    """A state cannot hash the user's code, so only building its open blocks shows a change."""
    shares = rules.blend.shares_at(ledger.tokens_drawn, ledger.optimizer_step)
    for number, (name, own) in enumerate(zip(edition.blend.sources, ledger.current(), strict=True)):
        dataset, is_rare = edition.blend.datasets[number], shares[number] < _RARE
        if not own.geometry or own.is_over or not (is_rare or also_others):
            continue
        has_code = dataset.transform or isinstance(dataset.task, TokenAdapter | ArrayAdapter)
        if dataset.task and own.lengths and own.lengths != dataset.task.lengths:
            dataset = dataset.with_task(dataset.task.at_length(*own.lengths))
        source = edition.source(name, dataset, ledger.steering)
        if source.reader.is_one_shot or (source.reader.weighs_bytes and not has_code):
            continue
        pairs = zip(
            own.readings(source, ledger.epoch, ledger.laps[number]), own.routes, strict=True
        )
        opened = ((reading, at) for reading, route in pairs for at in route if at.is_checked)
        for reading, at in islice(opened, None if is_rare else 1):
            try:
                with closing(reading.blocks((at,))) as blocks:
                    next(blocks, None)
            except ChunkDataError as error:
                if not edition.blend.is_mixture:
                    raise
                raise ChunkDataError(f"The source {name!r}: {error}") from error


@dataclass
class _Fitter:
    """For one source."""

    name: str | None
    source: Source
    unlocated: Unlocated | None
    settings: tuple[dict[str, dict[str, Any]], ...]  # in the state, and now
    epoch_and_lap: tuple[int, int]
    counts: Ints  # its row of the ledger's
    changes: Changes

    def __post_init__(self) -> None:
        self._old, self._new = (each["data"] | each["rows"] for each in self.settings)
        keys = self._old.keys() | self._new.keys()
        self._differing = {key for key in keys if self._old.get(key) != self._new.get(key)}

    def fit(self, own: Pass, listing: str, adapt: bool, force: bool) -> Pass:
        reader, files = self.source.reader, None
        if own.parts and not own.lengths and "seq_len" in self._old:
            own = replace(own, lengths=(self._old["seq_len"], self._old.get("stride", 0)))
        if not listing and self._differing & _OF_FILES:
            listing = unnamed_files(reader, str(self._old["data"]), self._old["chunks"])
        earlier = [part.files or listing for part in own.parts] or [listing]
        is_same = earlier == [reader.listing()] and not any(part.files for part in own.parts)
        if listing and reader.listing() and (self._differing & _OF_FILES or not is_same):
            files = reader.compare(earlier)
            self._differing |= {"data"} if files.removed or files.added else set()
            found_again = zip(own.parts, files.kept, strict=False)
            own = replace(own, parts=tuple(_with_entries(*each) for each in found_again))
        if not self._differing:
            own = self._located(own, force)
            return own.with_positions(Position.lenient) if force else own
        obstacle = self._obstacle(own, files)
        if adapt and not obstacle:
            return self._adapt(own, files, earlier)
        causes = differences(self._old, self._new, _SIDES), str(files or "")
        found = "; ".join(filter(None, causes))
        subject = f"the source {self.name!r}" if self.name else "this loader"
        if not force:
            offer = "Pass adapt=True to go on without losing the place. Or restore"
            remedy = offer if not obstacle else f"{obstacle} Restore" if adapt else "Restore"
            if files and files.share_nothing and not adapt:
                remedy = "None of the state's files is here, so check the path. Restore"
            remedy = advice_on_key(self._old["data"], self._new["data"]) + remedy
            raise ChunkDataError(
                f"The state does not fit {subject}: {found}. {remedy} the data and settings, or "
                "pass force_override_state_dict=True, which may repeat samples."
            )
        outcome, own = self._start_over(own)
        self.changes.lines.append(f"Overriding the state of {subject}: {found}. {outcome}")
        warn(self.changes.lines[-1])
        return own

    def marked(self, own: Pass) -> Pass:
        """For a state of an earlier release."""
        if not own.has_begun:
            return own
        pairs = zip(self._readings(own), own.routes, strict=True)
        routes = (tuple(of_earlier_release(at, each) for at in route) for each, route in pairs)
        return replace(own, routes=tuple(routes))

    def _obstacle(self, own: Pass, files: Difference | None) -> str:
        """Why `adapt` cannot follow, if it cannot."""
        if fixed := sorted(self._differing - _ADAPTABLE):
            return f"adapt=True cannot keep the place through a change of {', '.join(fixed)}."
        if not self._differing & _OF_FILES or not own.has_begun:
            return ""
        if not self.source.reader.listing():
            return "adapt=True follows changes in files only, and this reader lists none."
        # A fingerprint ends with the splits that were taken of the files.
        if len({str(each["data"]).partition(", part ")[2] for each in (self._old, self._new)}) > 1:
            return "adapt=True cannot keep the place through a change of split or subsample."
        if files is None:
            return (
                "This state does not name its files, as none of format 1 does, and they could not "
                "be told from the others. Load it with the old files and save it again; that state "
                "adapts."
            )
        kinds = {} if _size_kept(files) else {entry[:2]: entry.kind for entry in files.removed}
        if any(kinds.get(entry[:2], entry.kind) != entry.kind for entry in files.added):
            return "adapt=True cannot keep the place through a change of the reader's options."
        return ""

    def _start_over(self, own: Pass) -> tuple[str, Pass]:
        if self._differing & self.settings[1]["data"].keys():
            outcome = "Its position means nothing now, so its epoch starts over: samples that were"
            return f"{outcome} seen in it will be seen again.", Pass()
        # The end-of-document token says where a bare token file is cut into records.
        if "eos_token_id" in self._differing or self.unlocated:
            outcome = "Each open window starts over, so up to a cache of samples for each stream"
            own = own.with_positions(lambda at: Position(*at.window))
        else:
            outcome = (
                "Each stream's open block starts over, or its window if that is cut otherwise now, "
                "so those samples"
            )
            own = own.with_positions(Position.restarted)
        return f"{outcome} will be seen again. None is lost.", replace(own, budget=0)

    def _located(self, own: Pass, may_repeat: bool) -> Pass:
        """With the records named in each position that a migration has left without them."""
        if (sizes := self.unlocated) is None:
            return own
        routes, has_restarted = [], False
        for reading, route in zip(self._readings(own), own.routes, strict=True):
            found = [
                locate(at, sizes, None if _gone(reading, at).any() else reading) for at in route
            ]
            if None in found and not may_repeat:
                found = [
                    new or not_found(at, reading) for new, at in zip(found, route, strict=True)
                ]
            has_restarted |= None in found
            pairs = zip(found, route, strict=True)
            routes.append(tuple(new or Position(*at.window) for new, at in pairs))
        if has_restarted:
            self._count_all_as_repeated(
                "A window that has been open since a state of format 1 starts over."
            )
            if not self._differing:  # Only `adapt` returns an account.
                warn(f"{self.changes.lines[-1]} Its samples repeat.")
        return replace(own, routes=tuple(routes))

    def _count_all_as_repeated(self, line: str) -> None:
        """Where the state has no closer bound than all that the source has delivered."""
        self.changes.lines.append(f"{self.name}: {line}" if self.name else line)
        rows, tokens = self.counts[[ROWS, TOKENS]].tolist()
        self.changes.repeated_rows += rows
        self.changes.repeated_tokens += max(tokens, rows * self._old.get("seq_len", 0))

    def _adapt(self, own: Pass, files: Difference | None, earlier: list[str]) -> Pass:
        keys = sorted(self._differing - _OF_FILES)
        if all(each.get("stride") == each.get("seq_len") for each in (self._old, self._new)):
            keys = [key for key in keys if key != "stride"]  # It only follows seq_len.
        old, new = ({key: each.get(key) for key in keys} for each in (self._old, self._new))
        for found in filter(None, [differences(old, new, _SIDES), str(files or "")]):
            self.changes.lines.append(f"{self.name}: {found}." if self.name else f"{found}.")
        if files:
            self.changes.removed += [entry.name for entry in files.removed]
            self.changes.added += [entry.name for entry in files.added]
        if not own.has_begun:
            return Pass()
        own = self._located(own, True)
        if files:
            absences = self._absences(own, files, earlier)
            own, rest = self._with_put_back(self._after_removal(own, files), files, earlier)
            own = replace(own, absences=own.absences + absences)
            if back := [entry.name for entry in rest.put_back]:
                self._count_all_as_repeated(
                    f"The files {back} were removed earlier in this pass. They are read in full, "
                    "so their rows from before that repeat."
                )
            added = _with_entries(Part(1), rest.added)
            own = self._with_part(own, files, added, added.unopened())
        return replace(own, budget=0) if keys else own

    def _readings(self, own: Pass) -> list[Reading]:
        return own.readings(self.source, *self.epoch_and_lap)

    def _after_removal(self, own: Pass, files: Difference) -> Pass:
        if not files.removed:
            return own
        seq_len = own.lengths[0] if own.lengths else 0
        routes = tuple(
            (*(self._without_removed(reading, at, seq_len) for at in route[:-1]), route[-1])
            for reading, route in zip(self._readings(own), own.routes, strict=True)
        )
        kept, removed = _size_kept(files), sum(entry.size for entry in files.removed)
        return replace(own, routes=routes, done=own.done * kept // max(1, kept + removed))

    def _absences(self, own: Pass, files: Difference, earlier: list[str]) -> tuple[Absence, ...]:
        """For the files that are removed now."""
        size = _size_kept(files) + sum(entry.size for entry in files.removed)
        seen, found = min(1.0, own.done / EXTENT_SCALE / max(1, size)), []
        then = own.lengths[0] if own.lengths else 0, seen
        for number, (part, routes) in enumerate(own.by_part() if files.removed else ()):
            pairs = enumerate(zip(listings.decode(earlier[number]), part.entries, strict=True))
            if kinds := tuple((n, was.kind) for n, (was, now) in pairs if was.kind != now.kind):
                found.append(Absence(number, kinds, part.hand, part.history, tuple(routes), *then))
        return tuple(found)

    def _with_put_back(
        self, own: Pass, files: Difference, earlier: list[str]
    ) -> tuple[Pass, Difference]:
        """And the difference without those files."""
        if not files.added or not own.absences:
            return own, files
        missed = [listings.encode(each.entries(own.parts)) for each in own.absences]
        found, absences = self.source.reader.compare([*earlier, *missed]), []
        for absence, entries in zip(own.absences, found.kept[len(earlier) :], strict=True):
            if (rest := absence.without(entries)).kinds:
                absences.append(rest)
            if names := [entry.name for entry in entries if entry.kind]:
                line = f"The files {names} are back, and go on from where they were removed."
                self.changes.lines.append(f"{self.name}: {line}" if self.name else line)
                part = _with_entries(absence.as_part(own.parts), entries)
                readings = self._readings(own.with_parts([*own.by_part(), (part, absence.routes)]))
                routes = [self._reopened(readings[-1], each, absence) for each in absence.routes]
                own = self._with_part(own, files, part, routes, absence.seen)
        return replace(own, absences=tuple(absences)), files._replace(added=found.added)

    def _reopened(self, reading: Reading, route: Route, absence: Absence) -> Route:
        """The windows that held files which are back. Their open blocks are others now."""
        windows = [at for at in route[:-1] if not _gone(reading, at).all()]
        for at in windows:
            if at.start < at.stop and not _gone_of_block(reading, at).all():
                self._count_block(at, absence.seq_len)
        return *map(Position.restarted, windows), route[-1]

    def _with_part(
        self, own: Pass, files: Difference, part: Part, routes: Sequence[Route], seen: float = 0
    ) -> Pass:
        """It gives its rows at the pace that lets it end with the others."""
        if not sum(entry.chunks for entry in part.entries):
            return own
        pace = sum(
            other.pace
            for other, others in own.by_part()
            if unopened_chunks(other, others, 0) or any(len(route) > 1 for route in others)
        )
        kept = [entry for entries in files.kept for entry in entries if entry.kind]
        unseen = 1 - own.done / EXTENT_SCALE / max(1, _size_kept(files))
        new = [entry for entry in part.entries if entry.kind]
        size, left = self._guess_rows(new) * (1 - seen), self._guess_rows(kept) * unseen
        part = part._replace(pace=pace * max(1, size) / max(1, left) or 1.0)
        done = own.done + round(seen * EXTENT_SCALE * sum(entry.size for entry in new))
        self.counts[PASSES] -= own.is_over and not own.limit  # It is counted when it ends again.
        own = own.with_parts([*own.by_part(), (part, routes)])
        return replace(own, done=done, is_over=False, limit=0.0, budget=0)

    def _guess_rows(self, entries: list[listings.Entry]) -> float:
        """Stored bytes would not do: the new files may be compressed, and the old ones not."""
        return replace(self.source, reader=self.source.reader.as_listed(entries)).guess_rows()

    def _without_removed(self, reading: Reading, at: Position, seq_len: int) -> Position:
        """A block that held records of a removed file is another now, and starts over."""
        if at.start == at.stop or not _gone(reading, at).any():
            return at
        if not _gone_of_block(reading, at).any():
            return at
        self._count_block(at, seq_len)
        return at.restarted()

    def _count_block(self, at: Position, seq_len: int) -> None:
        for each in (*at.earlier, EarlierRows(seq_len, 0, at.row, 0)):
            self.changes.repeated_rows += each.rows
            self.changes.repeated_tokens += each.rows * each.seq_len


def _gone_of_block(reading: Reading, at: Position) -> Any:
    """For each record of the open block, whether its file has been removed."""
    ranges = decode_ranges(at.ranges)
    ranges = ranges[ranges[:, COUNT] != UNFINISHED]
    lost = np.repeat(_gone(reading, at)[ranges[:, CHUNK_SLOT]], ranges[:, COUNT])
    if reading.builder.shuffle:
        lost = lost[permutation(len(lost), derive(reading.key, *at.window, at.fill))]
    return lost[at.start : at.stop]


def _gone(reading: Reading, at: Position) -> Any:
    """For each chunk of a window, whether its file has been removed."""
    chunks = reading.deals[at.deal].chunks(at.seat, at.first, at.size)
    return np.array([index >= 0 and reading.reader.lacks(index) for index in chunks], bool)


def _with_entries(part: Part, entries: list[listings.Entry]) -> Part:
    return part._replace(files=listings.encode(entries), entries=entries)


def _size_kept(files: Difference) -> int:
    return sum(entry.size for entries in files.kept for entry in entries if entry.kind)
