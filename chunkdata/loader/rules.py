"""What all ranks plan by, and the sizes of steps and batches that follow from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from chunkdata.mixing import Blend
from chunkdata.stream.geometry import Sizing, StreamCount
from chunkdata.stream.source import Source


class Rules(NamedTuple):
    blend: Blend
    ranks: int
    batch_size: int
    accumulation_steps: int
    drop_last: bool
    streams: StreamCount
    adds_filler: bool = True  # to short batches. If not, a rank that gets no row has no batch.

    @property
    def step_rows(self) -> int:
        """Of one batch on each rank."""
        return self.ranks * self.batch_size

    @property
    def global_batch(self) -> int:
        return self.step_rows * self.accumulation_steps

    @property
    def least_last(self) -> int:
        """The rows that a last optimizer step gets, if need be from the one before it.

        It is the most ranks that can share the global batch and have two rows each. So all of
        those get one, and yet the rule does not depend on the ranks.
        """
        if self.adds_filler or self.drop_last:
            return 1
        rows = self.global_batch
        return rows // next((n for n in range(2, math.isqrt(rows) + 1) if not rows % n), rows)

    def batch_sizes(self, rows: int, is_last: bool, done: int = 0) -> list[int]:
        """Over all ranks, of an optimizer step that has `rows` left after `done` batches."""
        fewest = -(-rows // self.step_rows)
        count = fewest if is_last else self.accumulation_steps - done
        if not self.adds_filler:
            count = max(fewest, min(count, rows // self.ranks))
        kept = self.ranks if rows >= self.ranks * count else 0  # for each later batch
        sizes = []
        for later in reversed(range(count)):
            sizes.append(min(self.step_rows, rows - kept * later))
            rows -= sizes[-1]
        return sizes

    def sizings(self, sources: Sequence[Source]) -> list[Sizing]:
        # Nobody knows what weight a function will give a source later.
        least = 1 / len(sources) if self.blend.schedule else 0
        pairs = zip(sources, self.blend.shares(), strict=True)
        return [source.sizing(max(share, least), self.streams) for source, share in pairs]
