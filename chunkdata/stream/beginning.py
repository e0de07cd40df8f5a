"""A source's first records in file order, which are the same for any seed and any ranks."""

from collections.abc import Iterator
from dataclasses import replace

from chunkdata.readers.base import PieceReader
from chunkdata.stream.blocks import Job
from chunkdata.stream.builder import Block, Builder

FIRST_RECORDS = 1000
_PIECE_BYTES = 256 << 10


def first_blocks(reader: PieceReader, builder: Builder) -> Iterator[tuple[Block, Job]]:
    """A bad sample is only counted. It is for the run to report, when it gets there."""
    builder = replace(builder, on_error="skip", shuffle=False)
    needs = builder.needs(_PIECE_BYTES if reader.weighs_bytes else FIRST_RECORDS)
    room = FIRST_RECORDS
    for chunk in range(0 if reader.is_one_shot else len(reader)):
        for piece in builder.pieces(reader, needs, chunk):
            job = Job.of(piece.split(room)[0] if len(piece.records) > room else piece, 0)
            yield builder.build(job), job
            if not (room := room - len(job.records)):
                return
