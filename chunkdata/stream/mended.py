"""Going on from a position of an earlier release, where a rule has been mended since.

the same records and rows       it goes on exactly
the same records, other rows    the block starts over
perhaps other records           the window starts over, as nobody knows which were seen
"""

from collections import deque

from msgspec.structs import replace

from chunkdata.stream.blocks import Job
from chunkdata.stream.builder import Builder
from chunkdata.stream.position import MENDED, Position
from chunkdata.tally import Tally

# No release has numbered the records of these formats in another way. "" is data in memory.
SAME_RECORDS = frozenset({"", "jsonl", "json", "parquet", "arrow", "webdataset", "raw", "custom"})


def is_mended(builder: Builder, at: Position, check: str) -> bool:
    """Whether a mended rule can be why a block has another check value than in the state."""
    if not at.check.startswith(MENDED) or at.check == MENDED + check:
        return False
    # If the samples were read alike and only their number differs, it is the transform.
    is_read_alike = at.check.partition("-")[2] == check.partition("-")[2]
    return bool(builder.task or builder.filters or not builder.transform or not is_read_alike)


def window_again(at: Position) -> Position:
    return Position(*at.window, check=MENDED)


def counted_block(at: Position) -> Tally | None:
    return _repeats("repeated_rows", at.row, "block")


def counted_fill(jobs: deque[Job]) -> deque[Job]:
    """Of a window that starts over: any of its records may have been seen."""
    if jobs and (tally := _repeats("maybe_repeated_records", jobs[0].mark.records, "window")):
        tally.add(jobs[0].mark.tally or Tally())
        jobs[0] = jobs[0]._replace(mark=replace(jobs[0].mark, tally=tally))
    return jobs


def _repeats(reason: str, count: int, unit: str) -> Tally | None:
    tally = Tally()
    tally.changed[reason] = count
    tally.examples[reason] = (
        f"An earlier release of chunkdata saved the state, and a {unit} that was open in it gives "
        "other rows now: a rule has been mended since, unless the transform has changed. It starts "
        f"over, so nothing is lost. stats.changed[{reason!r}] counts what repeats."
    )
    return tally if count else None
