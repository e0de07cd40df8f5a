"""What a task is told of a block, and how it reports on the samples."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from chunkdata.arrays import objects
from chunkdata.errors import BadSample
from chunkdata.readers.origins import Origin, reject
from chunkdata.storage.access import Access
from chunkdata.tally import Tally


@dataclass
class BlockContext:
    """How a task accounts for the samples of one block, which it knows by their index."""

    origin: Callable[[int], Origin]
    tally: Tally
    on_error: str = "raise"
    track_origins: bool = False
    pass_key: int = 0  # from the seed and the pass, for random choices about a sample
    excluded: frozenset[Origin] = frozenset()
    access: Access | None = None  # to the files that samples name
    is_as_read: bool = False  # No transform has changed the samples.

    @classmethod
    def unheeded(cls) -> "BlockContext":
        """For building rows only to look at them. An origin's position is its sample's index."""
        return cls(lambda index: Origin("", "", index), Tally(), "skip", True)

    def aside(self) -> "BlockContext":
        """As `unheeded`, but the samples' images can be found."""

        def origin(index: int) -> Origin:
            return Origin(self.origin(index).source, "", index)

        return replace(BlockContext.unheeded(), origin=origin, access=self.access)

    def among(self, indices: Sequence[int]) -> "BlockContext":
        """For only these samples, numbered anew."""
        return replace(self, origin=lambda index: self.origin(indices[index]))

    def with_tally(self, tally: Tally) -> "BlockContext":
        return replace(self, tally=tally)

    def reject(self, index: int, error: BadSample) -> None:
        """Raise with the sample's file and position, or count it under `on_error="skip"`."""
        if (origin := self.origin(index)) in self.excluded:
            self.tally.left_out["excluded"] += 1
        else:
            reject(error, origin, self.on_error, self.tally)

    def origin_column(self, members: Iterable[Iterable[int]]) -> dict[str, NDArray[Any]]:
        """The origins of each row's samples. `members` is walked only if the user asked."""
        if not self.track_origins:
            return {}
        return {"origins": objects([[self.origin(int(i)) for i in row] for row in members])}
