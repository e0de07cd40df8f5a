"""What a block's rows still need once they are built: all that depends on the run so far.

They are held against the check value of a resumed state, put in the stream's waves, and freed of
excluded documents and of the rows that were delivered before the resume.
"""

import dataclasses

import numpy as np
from msgspec.structs import replace

from chunkdata.arrays import objects
from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.origins import Origin
from chunkdata.stream.builder import Block, Builder
from chunkdata.stream.mended import counted_block, is_mended
from chunkdata.stream.position import LENIENT, MENDED, Blanks, Mark, Position
from chunkdata.stream.waves import in_waves
from chunkdata.tasks.rows import SAMPLES, TOKENS, Rows


def finished(builder: Builder, block: Block, rows_before: int) -> Block:
    """`rows_before` counts its stream's rows."""
    mark, rows, task = _checked(builder, block), block.rows, builder.task
    at = mark.position
    if task and task.group_by_length and at.wave:
        at = at if at.row else replace(at, phase=rows_before % at.wave)
        rows = rows[in_waves(task.row_widths(rows), at.phase, at.wave)]
    mark = replace(mark, position=replace(at, check=block.check))
    if block.excluded:
        rows, blanks = _without(builder, block.excluded, rows)
        mark = replace(mark, blanks=blanks)
    return Block(mark, rows[at.row :] if at.row else rows)


def _checked(builder: Builder, block: Block) -> Mark:
    """A block that was open in a state has been counted, and must come out as it did."""
    mark, at = block.mark, block.mark.position
    if at.check and (at.row or not at.earlier):
        mark = replace(mark, tally=None)
    if not at.check or at.check.lstrip(LENIENT + MENDED) == block.check:
        return mark
    if is_mended(builder, at, block.check):
        mark = replace(mark, tally=counted_block(at))
    elif not at.check.startswith(LENIENT):
        raise changed(at, f"check value {block.check}")
    elif at.row:
        warn("A block that was open in the state has changed. It starts over, and repeats.")
    return replace(mark, position=replace(at, row=0))


def changed(at: Position, found: str) -> ChunkDataError:
    return ChunkDataError(
        f"The rows that were open when the state was saved are not the same now (stream {at.seat}, "
        f"fill {at.fill}, block {at.block}): now {found}, saved check value {at.check}. The data, "
        "reader, transform or task has changed, or is random. Restore them, let a transform take "
        "`rngs` for randomness, or load the state with force_override_state_dict=True."
    )


def _without(builder: Builder, excluded: frozenset[Origin], rows: Rows) -> tuple[Rows, Blanks]:
    """The rows with padding in place of these documents."""
    columns, task = dict(rows.columns), builder.task
    origins, before = columns.pop("origins").tolist(), rows.counts[:, TOKENS]
    if files := {each.source for each in excluded if not each.unit}:
        excluded |= {each for row in origins for each in row if each.source in files}
    are_gone = [[each in excluded for each in row] for row in origins]
    last_rows = {each: n for n, row in enumerate(origins) for each in row if each in excluded}
    if builder.track_origins:
        kept = ([each for each in row if each not in excluded] for row in origins)
        columns["origins"] = objects(list(kept))
    rows = dataclasses.replace(rows, columns=columns)
    if not last_rows:
        return rows, ()
    rows = task.blanked(rows, are_gone) if task else rows.voided([*map(any, are_gone)])
    documents = np.bincount([*last_rows.values()], minlength=len(rows))
    rows.counts[:, SAMPLES] -= documents
    table = np.column_stack([range(len(rows)), before - rows.counts[:, TOKENS], documents])
    return rows, tuple(map(tuple, table[table[:, 1:].any(1)].tolist()))
