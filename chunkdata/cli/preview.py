"""Show the first rows as the model will see them, in file order. Lines of trained tokens begin with
'+', and a rule begins each document."""

from argparse import Namespace
from typing import Any

from chunkdata.batch.showing import LEGEND, Shown
from chunkdata.cli import output
from chunkdata.cli.findings import Findings, Parsed, Selection, access_of
from chunkdata.cli.invocation import Invocation
from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.base import PieceReader
from chunkdata.readers.origins import in_lines
from chunkdata.reporting import count
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.rows import Rows
from chunkdata.tracing.steps import describe_row

_FIRST_BYTES, _MOST_BYTES = 128 << 10, 64 << 20


def run(args: Namespace) -> int:
    invocation = Invocation(args)
    reader = invocation.open(args.paths)
    name, task = invocation.needed_task(reader)
    rows, read, findings = _first_rows(reader, task, args.rows, invocation.selection)
    if refusal := invocation.selection.refusal:
        warn(refusal)
    counts = output.labelled_counts(output.tally_fields(findings.tally))
    notes = " ".join(f"{label}: {text}." for label, text in counts)
    if findings.bad:
        origin, error = findings.bad[0]
        bad = count(len(findings.bad), "bad row")
        notes += f" Skipped {bad}, such as {in_lines(origin)}: {error}"
    notes = notes and f"{count(read, 'sample')} read. {notes.strip()}"
    if not len(rows):
        raise ChunkDataError(f"There is no row to show. {notes}".strip())
    shown = [_describe(task, rows[n : n + 1]) for n in range(min(args.rows, len(rows)))]
    if args.json:
        output.print_json({"task": name, "rows": shown})
    else:
        Shown(shown, f"Task: {name}. {LEGEND}").display()
    if notes:
        warn(notes)
    return 0


def _first_rows(
    reader: PieceReader, task: Task, wanted: int, selection: Selection
) -> tuple[Rows, int, Findings]:
    """Builds from ever more data, since only the data's end may pad the last row that is shown."""
    needs = task.needs.of_all_columns(_FIRST_BYTES)
    pieces = (piece for index in range(len(reader)) for piece in reader.pieces(index, needs))
    decoding = Findings()
    found: list[Parsed] = []
    size, limit, ended = 0, _FIRST_BYTES, False
    while True:
        while size < limit and not ended:
            if piece := next(pieces, None):
                found += decoding.decode(piece, selection)
                size += int(piece.sizes.sum())
            ended = piece is None
        findings = Findings(decoding.bad.copy(), decoding.tally.copy(), access_of(reader))
        rows = findings.build(task, found)
        if ended or len(rows) > wanted or (size >= _MOST_BYTES and not len(rows)):
            return rows, len(found) + len(decoding.bad), findings
        limit = size * 4


def _describe(task: Task, row: Rows) -> dict[str, Any]:
    batch = task.batches(row, [1], 1)[0]
    return describe_row(task, batch, [str(in_lines(each)) for each in row.columns["origins"][0]])
