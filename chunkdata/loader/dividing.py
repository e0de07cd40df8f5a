"""Dividing a pass into streams: as it begins, and again after its files or settings have changed.

What is left of it is then dealt afresh. That is the chunks that no stream has opened, and the
windows that are open, which stay as they are.
"""

from collections.abc import Sequence
from dataclasses import replace

from chunkdata.loader.ledger import Pass
from chunkdata.stream.geometry import Profile, Sizing
from chunkdata.stream.order import Dealt
from chunkdata.stream.position import Route
from chunkdata.stream.source import Part

# A pass gets larger windows in mid-run once its source is due this much more memory.
_GROWTH = 1.5
# The open windows that are read at once may take so many times the cache. The others wait.
_MOST_CACHES = 4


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
