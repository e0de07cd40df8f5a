"""One pass over one source, and how it is divided into streams.

That happens as it begins, and again after its files or settings have changed. What is left of it is
then dealt afresh: the chunks that no stream has opened, and the open windows as they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import Struct, structs

from chunkdata.arrays import Ints
from chunkdata.readers.listings import ListedFile
from chunkdata.stream.geometry import Geometry, Profile, Sizing
from chunkdata.stream.order import Dealt
from chunkdata.stream.position import Mark, Position, Route, advance
from chunkdata.stream.reading import Reading
from chunkdata.stream.source import Part, Source
from chunkdata.tally import Tally

# A pass gets larger windows in mid-run once its source is due this much more memory.
_GROWTH = 1.5
# The open windows that are read at once may take so many times the cache. The others wait.
_MOST_CACHES = 4


class Absence(Struct, frozen=True):
    """Where a part stood when it lost some files, should they come back (`changed_files.py`)."""

    part: int
    kinds: tuple[tuple[int, str], ...]  # their places in its listing, and what was blanked there
    # As they were then:
    hand: int
    history: tuple[Dealt, ...]
    routes: tuple[Route, ...]
    seq_len: int
    seen: float  # the share of the pass

    def entries(self, parts: Sequence[Part]) -> list[ListedFile]:
        """Its part's listing, with only these files in it."""
        kinds, entries = dict(self.kinds), parts[self.part].entries
        return [each._replace(kind=kinds.get(place, "")) for place, each in enumerate(entries)]

    def as_part(self, parts: Sequence[Part]) -> Part:
        follows = parts[self.part].follows
        follows = self.part if follows is None else follows
        return Part(len(self.routes), self.hand, self.history, follows=follows)

    def without(self, back: Sequence[ListedFile]) -> "Absence":
        return structs.replace(self, kinds=tuple(k for k in self.kinds if not back[k[0]].kind))


@dataclass(frozen=True)
class Pass:
    """One pass over one source. Its streams are those of its parts, end to end."""

    parts: tuple[Part, ...] = ()  # none until it begins
    routes: tuple[Route, ...] = ()
    given: tuple[int, ...] = ()  # each stream's rows since the streams last changed
    geometry: Geometry | None = None  # of each stream
    budget: int = 0  # the cache that it was divided for; 0 if it must be divided anew
    order: str = ""  # hash of the order, if a sampler subclass made it,
    order_ranks: int = 1  # and the ranks that it made it for
    done: int = 0  # in the unit of `Mark.extent`
    is_over: bool = False  # and no other follows in this epoch
    limit: float = 0.0  # the `max_passes` that has ended it early, if one has
    lengths: tuple[int, int] | None = None  # of the task that its open blocks were built by
    absences: tuple[Absence, ...] = ()
    # Each stream's blocks that are built but not wholly delivered. Never saved.
    offered: tuple[tuple[Mark, ...], ...] = ()

    @property
    def has_begun(self) -> bool:
        return any(len(route) > 1 or route[0].first or route[0].deal for route in self.routes)

    def by_part(self) -> list[tuple[Part, Sequence[Route]]]:
        ends = np.cumsum([part.streams for part in self.parts]).tolist()
        pairs = zip(self.parts, ends, strict=True)
        return [(part, self.routes[end - part.streams : end]) for part, end in pairs]

    def with_parts(self, parts: Sequence[tuple[Part, Sequence[Route]]]) -> "Pass":
        routes = tuple(route for _, own in parts for route in own)
        given = (0,) * len(routes)
        return replace(self, parts=tuple(part for part, _ in parts), routes=routes, given=given)

    def with_positions(self, change: Callable[[Position], Position]) -> "Pass":
        """For those of its open windows."""
        routes = tuple((*map(change, route[:-1]), route[-1]) for route in self.routes)
        return replace(self, routes=routes)

    def by_stream(self, source: Source, epoch: int, lap: int) -> list[tuple[Reading, Route]]:
        """How each stream's part is read, and its route."""
        assert self.geometry is not None
        parts = (
            source.reading(part, self.geometry, epoch, lap, number, order_ranks=self.order_ranks)
            for number, part in enumerate(self.parts)
        )
        readings = [each for each in parts for _ in range(each.deals[-1].seats)]
        return [*zip(readings, self.routes, strict=True)]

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
                if mark.tally or mark.blanks:
                    mark.count_into(tally, rows)
                if not (count := count - rows):
                    break
            routes[stream], offered[stream] = advance(routes[stream], mark, rows), marks[used:]
            if rows < left:
                rest = structs.replace(mark, position=routes[stream][0], tally=None)
                offered[stream] = rest, *marks[used:]
        return replace(self, routes=tuple(routes), given=given, done=done, offered=tuple(offered))


def at_lengths(own: Pass, lengths: tuple[int, int] | None) -> Pass:
    """Each open block notes what it has delivered, and its rest is packed anew."""
    if (before := own.lengths) and before != lengths:
        if not own.has_begun:
            return Pass(lengths=lengths)
        own = replace(own.with_positions(lambda at: at.repacked(*before)), budget=0)
    return replace(own, lengths=lengths)


def needs_dividing(own: Pass, sizing: Sizing) -> bool:
    if own.budget and sizing.reader.is_one_shot:  # Its open window could not be read again.
        return False
    return not own.is_over and sizing.budget > _GROWTH * own.budget


def divided(own: Pass, sizing: Sizing, profile: Profile) -> Pass:
    """Its parts share the streams by their pace, and so they share one cache."""
    streams, hand, geometry = sizing.divide(profile, len(own.parts) or 1)
    parts: list[tuple[Part, Sequence[Route]]] = [(first := Part(streams, hand), first.unopened())]
    if own.geometry:
        at_once = max(1, _MOST_CACHES * sizing.cache // own.geometry.cache)
        spare, pace, parts = streams - len(own.parts), sum(part.pace for part in own.parts), []
        for part, routes in own.by_part():
            windows = min(at_once, sum(len(route) > 1 for route in routes))
            busy = max(1, windows, unopened_chunks(part, routes, len(sizing.reader)))
            share = min(1 + round(spare * part.pace / pace), busy)
            parts.append(_dealt_again(part, routes, share, hand, min(at_once, share)))
    return replace(own.with_parts(parts), geometry=geometry, budget=sizing.budget)


def unopened_chunks(part: Part, routes: Sequence[Route], all_chunks: int) -> int:
    chunks = sum(entry.chunks for entry in part.entries) if part.files else all_chunks
    earlier = sum(sum(each.opened) for each in part.history)
    return max(0, chunks - earlier - sum(route[-1].first for route in routes))


def _dealt_again(
    part: Part, routes: Sequence[Route], streams: int, hand: int, readers: int
) -> tuple[Part, Sequence[Route]]:
    """The open windows go to the first `readers` streams."""
    queues = [route[:-1] for route in routes if len(route) > 1]
    if (part.streams, part.hand) == (streams, hand) and len(queues) <= readers:
        return part, routes
    history = *part.history, Dealt(tuple(route[-1].first for route in routes), part.hand)
    part = part._replace(streams=streams, hand=hand, history=history)
    dealt = part.unopened()
    for seat in range(readers):
        windows = [at for queue in queues[seat::readers] for at in queue]
        dealt[seat] = *sorted(windows, key=part.turn_of), *dealt[seat]
    return part, dealt
