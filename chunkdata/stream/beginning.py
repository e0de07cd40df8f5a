"""A source's first records in file order, which are the same for any seed and any ranks."""

from collections.abc import Iterator
from dataclasses import replace

from chunkdata.readers.base import PieceReader
from chunkdata.reporting import count
from chunkdata.stream.blocks import Job
from chunkdata.stream.builder import Block, Builder
from chunkdata.tally import Tally
from chunkdata.tasks.protocol import Task

FIRST_RECORDS = 1000
_PIECE_BYTES = 256 << 10
# Of values that have been seen for all fields. A row of logits may take a megabyte.
_ENOUGH_BYTES = 8 << 20


def first_blocks(reader: PieceReader, builder: Builder) -> Iterator[tuple[Block, Job]]:
    """A bad sample is only counted. It is for the run to report, when it gets there."""
    builder = replace(builder, on_error="skip", shuffle=False)
    needs = builder.needs(_PIECE_BYTES, FIRST_RECORDS)
    room = FIRST_RECORDS
    for chunk in range(0 if reader.is_one_shot else len(reader)):
        for piece in builder.pieces(reader, needs, chunk):
            job = Job.of(piece.split(room)[0] if len(piece.records) > room else piece, 0)
            yield builder.build(job), job
            if not (room := room - len(job.records)):
                return


def with_settled_fields(task: Task, reader: PieceReader, builder: Builder) -> Task:
    """The task, knowing the dtype and shape that each of its fields has in this source."""
    watching, tally, records = task.carried.watching(), Tally(), 0
    watcher = replace(builder, task=task.with_settings({"carried": watching}))
    for block, job in first_blocks(reader, watcher):
        tally.add(block.mark.tally or Tally())
        records += len(job.records)
        if watching.has_seen(_ENOUGH_BYTES):
            break
    why = f"none of this source's first {count(records, 'row')} gave it. {tally.describe()}"
    if reader.is_one_shot:
        why = "this source can be read only once."
    return task.with_settings({"carried": watching.settled(why.strip())})
