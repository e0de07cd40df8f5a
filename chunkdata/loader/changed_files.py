"""A pass whose files have changed since its state was saved.

    added       become a part of the pass, with a share of its streams, paced to end with it
    removed     stay in their part's listing as holes, so that no other chunk or record moves
    put back    go on from where they were removed

The streams move on over the holes. Files that come back become a part of their own, with the order
and the routes of then (an `Absence`), in which all other files are the holes:

    as b is removed     a1 b1 a2 | b2 a3   b3      the bar is where the stream stands
    meanwhile           a1 .  a2   .  a3 | .
    the new part        .  b1 .  | b2 .    b3
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from chunkdata.loader.changes import SourceAccount
from chunkdata.loader.ledger import Total
from chunkdata.loader.passes import Absence, Pass, unopened_chunks
from chunkdata.randomness import derive, permutation
from chunkdata.readers import listings
from chunkdata.readers.listings import Difference
from chunkdata.stream.estimating import guess_rows
from chunkdata.stream.position import (
    CHUNK_SLOT,
    COUNT,
    EXTENT_SCALE,
    UNFINISHED,
    Position,
    Route,
    decode_ranges,
)
from chunkdata.stream.reading import Reading
from chunkdata.stream.source import Part, Source


@dataclass
class ChangedFiles:
    source: Source
    epoch_and_lap: tuple[int, int]
    files: Difference
    earlier: list[str]  # each part's listing in the state
    account: SourceAccount

    def follow(self, own: Pass) -> Pass:
        """Its parts must have their entries as `files` has found them."""
        absences = self._absences(own)
        own, rest = self._with_put_back(self._after_removal(own))
        own = replace(own, absences=own.absences + absences)
        if back := [entry.name for entry in rest.put_back]:
            self.account.repeat_all(
                f"The files {back} were removed earlier in this pass. They are read in full, so "
                "their rows from before that repeat."
            )
        added = with_entries(Part(1), rest.added)
        return self._with_part(own, added, added.unopened())

    def _after_removal(self, own: Pass) -> Pass:
        if not (removed := self.files.removed):
            return own
        seq_len = own.lengths[0] if own.lengths else 0
        routes = tuple(
            (*(self._without_removed(reading, at, seq_len) for at in route[:-1]), route[-1])
            for reading, route in own.by_stream(self.source, *self.epoch_and_lap)
        )
        kept, lost = size_kept(self.files), sum(entry.size for entry in removed)
        return replace(own, routes=routes, done=own.done * kept // max(1, kept + lost))

    def _absences(self, own: Pass) -> tuple[Absence, ...]:
        """For the files that are removed now."""
        files, earlier = self.files, self.earlier
        size = size_kept(files) + sum(entry.size for entry in files.removed)
        seen, found = min(1.0, own.done / EXTENT_SCALE / max(1, size)), []
        then = own.lengths[0] if own.lengths else 0, seen
        for number, (part, routes) in enumerate(own.by_part() if files.removed else ()):
            pairs = enumerate(zip(listings.decode(earlier[number]), part.entries, strict=True))
            if kinds := tuple((n, was.kind) for n, (was, now) in pairs if was.kind != now.kind):
                found.append(Absence(number, kinds, part.hand, part.history, tuple(routes), *then))
        return tuple(found)

    def _with_put_back(self, own: Pass) -> tuple[Pass, Difference]:
        """And the difference without those files."""
        files, earlier = self.files, self.earlier
        if not files.added or not own.absences:
            return own, files
        missed = [listings.encode(each.entries(own.parts)) for each in own.absences]
        found, absences = self.source.reader.compare([*earlier, *missed]), []
        for absence, entries in zip(own.absences, found.kept[len(earlier) :], strict=True):
            if (rest := absence.without(entries)).kinds:
                absences.append(rest)
            if names := [entry.name for entry in entries if entry.kind]:
                line = f"The files {names} are back, and go on from where they were removed."
                self.account.say(line)
                part = with_entries(absence.as_part(own.parts), entries)
                with_them = own.with_parts([*own.by_part(), (part, absence.routes)])
                reading, _ = with_them.by_stream(self.source, *self.epoch_and_lap)[-1]
                routes = [self._reopened(reading, each, absence) for each in absence.routes]
                own = self._with_part(own, part, routes, absence.seen)
        return replace(own, absences=tuple(absences)), files._replace(added=found.added)

    def _reopened(self, reading: Reading, route: Route, absence: Absence) -> Route:
        """The windows that held files which are back. Their open blocks are others now."""
        windows = [at for at in route[:-1] if not is_gone(reading, at).all()]
        for at in windows:
            if at.start < at.stop and not _is_gone_in_block(reading, at).all():
                self.account.repeat_block(at, absence.seq_len)
        return *map(Position.restarted, windows), route[-1]

    def _with_part(self, own: Pass, part: Part, routes: Sequence[Route], seen: float = 0) -> Pass:
        """It gives its rows at the pace that lets it end with the others."""
        if not sum(entry.chunks for entry in part.entries):
            return own
        pace = sum(
            other.pace
            for other, others in own.by_part()
            if unopened_chunks(other, others, 0) or any(len(route) > 1 for route in others)
        )
        kept = _kept(self.files)
        unseen = 1 - own.done / EXTENT_SCALE / max(1, size_kept(self.files))
        new = [entry for entry in part.entries if entry.kind]
        size, left = self._guess_rows(new) * (1 - seen), self._guess_rows(kept) * unseen
        part = part._replace(pace=pace * max(1, size) / max(1, left) or 1.0)
        done = own.done + round(seen * EXTENT_SCALE * sum(entry.size for entry in new))
        if own.is_over and not own.limit:  # It is counted when it ends again.
            self.account.totals[Total.PASSES] -= 1
        own = own.with_parts([*own.by_part(), (part, routes)])
        return replace(own, done=done, is_over=False, limit=0.0, budget=0)

    def _guess_rows(self, entries: list[listings.ListedFile]) -> float:
        """Stored bytes would not do: the new files may be compressed, and the old ones not."""
        return guess_rows(replace(self.source, reader=self.source.reader.as_listed(entries)))

    def _without_removed(self, reading: Reading, at: Position, seq_len: int) -> Position:
        """A block that held records of a removed file is another now, and starts over."""
        has_lost = at.start < at.stop and is_gone(reading, at).any()
        if not (has_lost and _is_gone_in_block(reading, at).any()):
            return at
        self.account.repeat_block(at, seq_len)
        return at.restarted()


def _is_gone_in_block(reading: Reading, at: Position) -> NDArray[np.bool_]:
    """For each record of the open block, whether its file has been removed."""
    ranges = decode_ranges(at.ranges)
    ranges = ranges[ranges[:, COUNT] != UNFINISHED]
    lost = np.repeat(is_gone(reading, at)[ranges[:, CHUNK_SLOT]], ranges[:, COUNT])
    if reading.builder.shuffle:
        lost = lost[permutation(len(lost), derive(reading.key, *at.window, at.fill))]
    return lost[at.start : at.stop]


def is_gone(reading: Reading, at: Position) -> NDArray[np.bool_]:
    """For each chunk of a window, whether its file has been removed."""
    chunks = reading.deals[at.deal].chunks(at.seat, at.first, at.size)
    return np.array([index >= 0 and reading.reader.lacks(index) for index in chunks], bool)


def with_entries(part: Part, entries: list[listings.ListedFile]) -> Part:
    return part._replace(files=listings.encode(entries), entries=entries)


def size_kept(files: Difference) -> int:
    return sum(entry.size for entry in _kept(files))


def _kept(files: Difference) -> list[listings.ListedFile]:
    return [entry for entries in files.kept for entry in entries if entry.kind]
