"""Fitting a saved ledger to a loader whose data or settings may have changed since.

By default any change is refused. With `adapt`, those that can be made without losing the place are
made: of files (`changed_files.py`), and of `seq_len`, which is followed as the pass is opened, like
that of a phase. With `force`, the loader's settings win, and what no longer fits starts over.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from chunkdata.errors import ChunkDataError, differences, warn
from chunkdata.loader.changed_files import ChangedFiles, is_gone, size_kept, with_entries
from chunkdata.loader.changes import Changes, SourceAccount
from chunkdata.loader.edition import Edition
from chunkdata.loader.ledger import Ledger, Total
from chunkdata.loader.migrate import unnamed_files
from chunkdata.loader.passes import Pass
from chunkdata.loader.rules import Rules
from chunkdata.loader.state import Setup
from chunkdata.readers.listings import Difference
from chunkdata.readers.subset import advice_on_key
from chunkdata.reporting import count
from chunkdata.stream.excluding import Names
from chunkdata.stream.geometry import StreamCount
from chunkdata.stream.migrate import Unlocated, locate, not_found, of_earlier_release
from chunkdata.stream.position import (
    ALGORITHM,
    Position,
)
from chunkdata.stream.source import Source

# The open blocks of a source with a smaller share are not all reached in the first steps.
_RARE = 0.01
_SIDES = "in the state", "here"
_OF_FILES = {"data", "chunks"}
_ADAPTABLE = _OF_FILES | {"cache", "seq_len", "stride"}


class Misfit(ChunkDataError):
    """Its argument is the message without the last remedy, which a trace does not have."""

    def __str__(self) -> str:
        return f"{self.args[0]}, or pass force_override_state_dict=True, which may repeat samples."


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
    _compare_sources(saved, own, changes, adapt or force)
    _compare_streams(before, streams, changes, adapt or force)

    counts, laps, passes = np.zeros((len(own.names) + 1, len(Total)), np.int64), [], []
    for number, name in enumerate(own.names):
        lap, fitted = 0, Pass()
        if name in saved.names:
            old = saved.names.index(name)
            lap, counts[number] = ledger.laps[old], ledger.counts[old]
            dataset, title = blend.datasets[number], name if len(own.names) > 1 else None
            rows = dataset.released_defaults() | saved.settings[old]["rows"]
            fitter = _Fitter(
                dataset.source(),
                saved.unlocated[old] if saved.unlocated else None,
                (saved.settings[old] | {"rows": rows}, own.settings[number]),
                (ledger.epoch, lap),
                SourceAccount(changes, title, counts[number], rows.get("seq_len", 0)),
            )
            fitted = fitter.fit(ledger.passes[old, lap], saved.listings[old], adapt, force)
            fitted = fitter.marked(fitted) if saved.algorithm < ALGORITHM else fitted
        laps.append(lap)
        passes.append(fitted if streams == before else replace(fitted, budget=0))
    counts[-1, Total.ROWS + 1 :] = (ledger.counts.sum(0) - counts.sum(0))[Total.ROWS + 1 :]

    if blend.cycles:  # Phases may have been added, or sources given more passes.
        finished = ledger.tokens_drawn >= blend.planned_tokens and not ledger.into_group
    else:
        can_go_on = blend.delivers_all or not any(each.is_over for each in passes)
        has_more = changes.added or set(own.names) - set(saved.names)
        finished = ledger.finished and not (can_go_on and adapt and has_more)
    keyed = dict(zip(enumerate(laps), passes, strict=True))
    ledger = replace(
        ledger, passes=keyed, laps=tuple(laps), counts=counts, finished=finished, streams=streams
    )
    if force and ledger.step and not any(each.parts for each in passes):
        ledger = replace(ledger.rewound(-1), epoch=ledger.epoch)
    return ledger, changes


def _compare_sources(saved: Setup, own: Setup, changes: Changes, may_change: bool) -> None:
    if gone := sorted(set(saved.names) - set(own.names)):
        if not may_change:
            raise ChunkDataError(
                f"The state has the sources {sorted(saved.names)} but the loader has "
                f"{sorted(own.names)}. Add {gone} again, or pass adapt=True to forget them."
            )
        changes.lines.append(f"Sources removed: {gone}.")
    if new := sorted(set(own.names) - set(saved.names)):
        changes.lines.append(f"Sources added: {new}.")


def _compare_streams(
    before: StreamCount | None, streams: StreamCount | None, changes: Changes, may_change: bool
) -> None:
    if streams and streams != before:
        number = before.number if before and before.is_fixed else None
        found = differences({"streams": number}, {"streams": streams.number}, _SIDES)
        if number and not may_change:
            raise ChunkDataError(
                f"The state does not fit this loader: {found}, which would change the order of the "
                "run. Restore it, or pass adapt=True to go on with the unseen rows in a new order."
            )
        changes.lines.append(f"{found}: the unseen rows come in a new order.")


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
        has_code = dataset.transform or (dataset.task and dataset.task.runs_user_code)
        if dataset.task and own.lengths and own.lengths != dataset.task.lengths:
            dataset = dataset.with_task(dataset.task.at_length(*own.lengths))
        source = edition.source(name, dataset, ledger.steering)
        if source.reader.is_one_shot or not (source.reader.is_custom or has_code):
            continue
        pairs = own.by_stream(source, ledger.epoch, ledger.laps[number])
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

    source: Source
    unlocated: Unlocated | None
    settings: tuple[dict[str, dict[str, Any]], ...]  # in the state, and now
    epoch_and_lap: tuple[int, int]
    account: SourceAccount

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
            own = replace(own, parts=tuple(with_entries(*each) for each in found_again))
        if not self._differing:
            own = self._located(own, force)
            return own.with_positions(Position.lenient) if force else own
        obstacle = self._obstacle(own, files)
        if adapt and not obstacle:
            return self._adapt(own, files, earlier)
        causes = differences(self._old, self._new, _SIDES), str(files or "")
        found = "; ".join(filter(None, causes))
        subject = f"the source {self.account.name!r}" if self.account.name else "this loader"
        if not force:
            offer = "Pass adapt=True to go on without losing the place. Or restore"
            remedy = offer if not obstacle else f"{obstacle} Restore" if adapt else "Restore"
            if files and files.share_nothing and not adapt:
                remedy = "None of the state's files is here, so check the path. Restore"
            remedy = advice_on_key(self._old["data"], self._new["data"]) + remedy
            raise Misfit(
                f"The state does not fit {subject}: {found}. {remedy} the data and settings"
            )
        outcome, own = self._start_over(own)
        line = f"Overriding the state of {subject}: {found}. {outcome}"
        self.account.changes.lines.append(line)
        warn(line)
        return own

    def marked(self, own: Pass) -> Pass:
        """For a state of an earlier release."""
        if not own.has_begun:
            return own
        pairs = own.by_stream(self.source, *self.epoch_and_lap)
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
        kinds = {} if size_kept(files) else {entry[:2]: entry.kind for entry in files.removed}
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
        for reading, route in own.by_stream(self.source, *self.epoch_and_lap):
            found = [
                locate(at, sizes, None if is_gone(reading, at).any() else reading) for at in route
            ]
            if None in found and not may_repeat:
                found = [
                    new or not_found(at, reading) for new, at in zip(found, route, strict=True)
                ]
            has_restarted |= None in found
            pairs = zip(found, route, strict=True)
            routes.append(tuple(new or Position(*at.window) for new, at in pairs))
        if has_restarted:
            self.account.repeat_all(
                "A window that has been open since a state of format 1 starts over."
            )
            if not self._differing:  # Only `adapt` returns an account.
                warn(f"{self.account.changes.lines[-1]} Its samples repeat.")
        return replace(own, routes=tuple(routes))

    def _adapt(self, own: Pass, files: Difference | None, earlier: list[str]) -> Pass:
        keys = sorted(self._differing - _OF_FILES)
        if all(each.get("stride") == each.get("seq_len") for each in (self._old, self._new)):
            keys = [key for key in keys if key != "stride"]  # It only follows seq_len.
        old, new = ({key: each.get(key) for key in keys} for each in (self._old, self._new))
        for found in filter(None, [differences(old, new, _SIDES), str(files or "")]):
            self.account.say(f"{found}.")
        if files:
            self.account.changes.removed += [entry.name for entry in files.removed]
            self.account.changes.added += [entry.name for entry in files.added]
        if not own.has_begun:
            return Pass()
        own = self._located(own, True)
        if files:
            changed = ChangedFiles(self.source, self.epoch_and_lap, files, earlier, self.account)
            own = changed.follow(own)
        return replace(own, budget=0) if keys else own
