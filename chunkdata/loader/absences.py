"""Where a pass stood when files were removed, so that they go on from there if they come back.

The streams move on over the holes that such files leave. Files that come back become a part of
their own, with the order and the routes of then, in which all other files are the holes:

    as b is removed     a1 b1 a2 | b2 a3   b3      the bar is where the stream stands
    meanwhile           a1 .  a2   .  a3 | .
    the new part        .  b1 .  | b2 .    b3
"""

from collections.abc import Sequence

from msgspec import Struct, structs

from chunkdata.readers.listings import Entry
from chunkdata.stream.order import Dealt
from chunkdata.stream.position import Route
from chunkdata.stream.source import Part


class Absence(Struct, frozen=True):
    """Of the files that one part lost at one resume."""

    part: int
    kinds: tuple[tuple[int, str], ...]  # their places in its listing, and what was blanked there
    # As they were then:
    hand: int
    history: tuple[Dealt, ...]
    routes: tuple[Route, ...]
    seq_len: int
    seen: float  # the share of the pass

    def entries(self, parts: Sequence[Part]) -> list[Entry]:
        """Its part's listing, with only these files in it."""
        kinds, entries = dict(self.kinds), parts[self.part].entries
        return [each._replace(kind=kinds.get(place, "")) for place, each in enumerate(entries)]

    def as_part(self, parts: Sequence[Part]) -> Part:
        follows = parts[self.part].follows
        follows = self.part if follows is None else follows
        return Part(len(self.routes), self.hand, self.history, follows=follows)

    def without(self, back: Sequence[Entry]) -> "Absence":
        return structs.replace(self, kinds=tuple(k for k in self.kinds if not back[k[0]].kind))
