"""A source: a dataset's settings fixed for one epoch, and the streams that it can open."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from chunkdata.randomness import derive
from chunkdata.readers.base import PieceReader
from chunkdata.readers.listings import ListedFile
from chunkdata.readers.needs import Needs
from chunkdata.readers.shelves import Shelf
from chunkdata.stream.builder import Builder, PiecesOf
from chunkdata.stream.excluding import Excluded
from chunkdata.stream.geometry import (
    ONE_STREAM,
    Division,
    Geometry,
    Profile,
    Sizing,
    StreamCount,
)
from chunkdata.stream.judging import Judge
from chunkdata.stream.order import Dealt, Order, SeededOrder, replay_deals
from chunkdata.stream.position import Position, Route
from chunkdata.stream.profiling import Profiler
from chunkdata.stream.reading import Reading
from chunkdata.stream.window import StartRead, read_in_place


class Part(NamedTuple):
    """Files that joined a pass together: those it began with, and those of each later addition."""

    streams: int
    hand: int = 1
    history: tuple[Dealt, ...] = ()
    pace: float = 1.0  # the rows that it gives, against those of the other parts
    files: str = ""  # as `PieceReader.listing` has them; empty for the reader's own
    entries: Sequence[ListedFile] = ()  # those files, as they were found on loading. Never saved.
    follows: int | None = None  # for files that came back, the part whose order they had

    def unopened(self) -> list[Route]:
        return [(Position(len(self.history), seat),) for seat in range(self.streams)]

    def turn_of(self, at: Position) -> tuple[int, int, int]:
        """Unshuffled windows come in this order."""
        hand = self.history[at.deal].hand if at.deal < len(self.history) else self.hand
        return at.deal, at.first // hand, at.seat


@dataclass(frozen=True)
class Source:
    reader: PieceReader
    builder: Builder
    cache: int  # in the reader's unit
    seed: int
    # The sampler's order for an epoch, a number of ranks and a number of chunks.
    order: Callable[[int, int, int], Order]
    excluded: Excluded | None = None

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.reader, self.builder)

    @property
    def shelf(self) -> tuple[Shelf, Needs]:
        """Where its documents are found by their names."""
        return Shelf(self.reader), self.builder.needs()

    def sizing(self, share: float = 1, count: StreamCount = ONE_STREAM) -> Sizing:
        task, transform, shuffle = self.builder.task, self.builder.transform, self.builder.shuffle
        return Sizing(self.reader, task, transform is not None, shuffle, self.cache, share, count)

    def profile(
        self,
        sizing: Sizing,
        start_read: StartRead = read_in_place,
        pieces_of: PiecesOf | None = None,
    ) -> Profile:
        return Profiler(sizing, self.builder, start_read, pieces_of).profile()

    def division(self, sizing: Sizing) -> Division:
        """As a new pass gets it."""
        return sizing.divide(self.profile(sizing))

    def geometry(self, share: float = 1) -> Geometry:
        """Of a stream that has this share of the cache to itself."""
        return self.sizing(share).divide(Profile()).geometry

    def reading(
        self,
        part: Part,
        geometry: Geometry,
        epoch: int,
        lap: int = 0,
        number: int = 0,
        *,
        order_ranks: int = 1,
        is_alone: bool = False,
    ) -> Reading:
        """That of part `number`. `lap` counts the passes of a cycling source within an epoch.

        A sampler subclass is asked for its order on `order_ranks` ranks. A stream that `is_alone`
        takes no turns with the others.
        """
        reader = self.reader.as_listed(part.entries) if part.files else self.reader
        key, shuffle = derive(self.seed, _epoch_of(epoch, lap), "cache"), self.builder.shuffle
        if ordered_as := number if part.follows is None else part.follows:
            key = derive(key, "part", ordered_as)
            order: Order = SeededOrder(len(reader), key if shuffle else None)
        else:
            order = self.order_of(part, epoch, lap, order_ranks)
        deals = replay_deals(order, part.history, part.streams, part.hand)
        by_hands = not shuffle and not is_alone
        watch = partial(self.judge.watch, not (epoch or lap or number))
        options = self.cache, by_hands, watch, self.excluded
        return Reading(reader, self.builder, deals, geometry, key, *options)

    def order_of(self, part: Part, epoch: int, lap: int, ranks: int) -> Order:
        """The sampler's, for the first part of a pass."""
        chunks = sum(entry.chunks for entry in part.entries) if part.files else len(self.reader)
        return self.order(_epoch_of(epoch, lap), ranks, chunks)

    def has_rows(self) -> bool:
        """Reads as far as the first."""
        blocks = self.reading(Part(1), self.geometry(), 0).blocks((Position(0, 0),))
        return any(len(block.rows) for block in blocks)


def _epoch_of(epoch: int, lap: int) -> int:
    return derive(epoch, lap) % 2**31 if lap else epoch
