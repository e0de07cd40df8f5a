"""The policy for doubtful rows: a few are left out, but a source of mostly such rows is refused.

A task or a decoder raises `Doubtful`, and `reject` counts it. The verdict here rests on the first
records in file order, so it is the same for any seed and any ranks. They are read for it only if
a stream's first block has a doubtful row, so clean data pays nothing.
"""

from dataclasses import dataclass
from functools import cached_property

from chunkdata.errors import ChunkDataError
from chunkdata.readers.base import PieceReader
from chunkdata.reporting import count
from chunkdata.stream.beginning import FIRST_RECORDS, first_blocks
from chunkdata.stream.builder import Block, Builder
from chunkdata.stream.splits import SplitGuard
from chunkdata.tally import UNKNOWN_COLUMN, Tally


@dataclass
class Judge:
    reader: PieceReader
    builder: Builder

    @cached_property
    def splits(self) -> SplitGuard:
        return SplitGuard(self.reader, self.builder)

    def watch(self, is_first_pass: bool, block: Block) -> None:
        """For each block as it is built. Doubts raise only at the start of a stream."""
        self.splits.check(block.splits)
        at, tally = block.mark.position, block.mark.tally
        if at.deal or at.first or at.fill or at.start or at.check:
            return
        if not tally or not tally.needs_judging:
            return
        own = refusal(tally, at.stop)
        if self.reader.is_one_shot:  # It cannot be read again.
            if own:
                raise ChunkDataError(own)
        elif is_first_pass or own:  # A run may also begin at a later epoch.
            self.check()

    def check(self) -> None:
        if not self.reader.is_one_shot and self._verdict:
            raise ChunkDataError(self._verdict)

    @cached_property
    def _verdict(self) -> str | None:
        tally, rows = Tally(), 0
        for block, job in first_blocks(self.reader, self.builder):
            self.splits.check(block.splits)
            tally.add(block.mark.tally or Tally())
            rows += len(job.records)
            sound = rows - tally.left_out.total() - tally.changed[UNKNOWN_COLUMN]
            if 2 * sound >= FIRST_RECORDS:
                break
        return refusal(tally, rows)


def refusal(tally: Tally, rows: int) -> str | None:
    rows -= tally.left_out["transform"] + tally.left_out["filters"]
    if tally.changed[UNKNOWN_COLUMN] >= max(1, rows - tally.left_out["bad_record"]):
        return tally.examples[UNKNOWN_COLUMN]
    if 2 * tally.doubts.total() <= rows:
        return None
    examples = " ".join(tally.examples[reason] for reason, _ in tally.doubts.most_common(3))
    return (
        f"{tally.doubts.total():,} of this source's first {count(rows, 'row')} would be left out "
        f"as doubtful: {dict(tally.doubts)}. {examples}"
    )
