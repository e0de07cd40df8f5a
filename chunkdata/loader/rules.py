"""What all ranks plan by, and the sizes of steps and batches that follow from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from chunkdata.data.blend import Blend, StepShape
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
    # In a stage, which is a run of phases of one shape: that, and the last of those phases.
    shape: StepShape = StepShape()
    last_phase: int = -1

    @property
    def step_rows(self) -> int:
        """Of one batch on each rank."""
        return self.ranks * self.batch_size

    @property
    def global_batch(self) -> int:
        return self.shape.global_batch or self.step_rows * self.accumulation_steps

    @property
    def grain(self) -> int:
        return self.blend.grain(self.global_batch)

    @property
    def seq_len(self) -> int:
        return self.shape.seq_len or self.blend.seq_len

    @property
    def end(self) -> int:
        """With phases: the stage ends with the optimizer step that reaches so many tokens."""
        return self.blend.phase_ends[self.last_phase]

    def in_stage(self, tokens: int) -> "Rules":
        """For the optimizer step that begins after so many tokens. The blend keeps its length."""
        blend, last = self.blend, self.blend.phase_at(tokens)
        if not blend.shapes:
            return self

        def filled(shape: StepShape) -> StepShape:
            return StepShape(
                shape.global_batch or self.global_batch, shape.seq_len or blend.seq_len
            )

        shape = filled(blend.shapes[last])
        while last + 1 < len(blend.shapes) and filled(blend.shapes[last + 1]) == shape:
            last += 1
        most = max(1, min(self.batch_size, self.batch_size * blend.seq_len // shape.seq_len))
        batches = -(-shape.global_batch // (self.ranks * most))
        size = -(-shape.global_batch // (self.ranks * batches))  # with the least filler
        return self._replace(
            batch_size=size, accumulation_steps=batches, shape=shape, last_phase=last
        )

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

    @property
    def rows_beyond(self) -> int:
        """How far past an optimizer step the planner must see, to know that it is no last one."""
        if self.drop_last:
            return self.global_batch
        # A source that has steps to itself keeps the rows for its last one back itself.
        return 1 if self.grain > 1 else self.least_last

    def batch_sizes(self, rows: int, is_last: bool, done: int = 0) -> list[int]:
        """Over all ranks, of an optimizer step that has `rows` left after `done` batches."""
        fewest = -(-rows // self.step_rows)
        count = fewest if is_last else max(fewest, self.accumulation_steps - done)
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
