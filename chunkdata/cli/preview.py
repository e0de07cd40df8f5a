"""Show the first rows as the model will see them, in file order. Lines of trained tokens begin with
'+', and a rule begins each document."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np

from chunkdata.cli import output
from chunkdata.cli.reading import Findings, Found, all_pieces
from chunkdata.cli.setup import Setup
from chunkdata.common.arrays import IGNORE_INDEX
from chunkdata.errors import ChunkDataError, warn
from chunkdata.readers.base import PieceReader
from chunkdata.readers.origins import in_lines
from chunkdata.readers.pieces import Needs
from chunkdata.tasks.preference import Preference
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.rows import Rows

_FIRST_BYTES, _MOST_BYTES = 128 << 10, 64 << 20


def run(args: Namespace) -> int:
    setup = Setup(args)
    reader = setup.open(args.paths)
    name, task = setup.needed_task(reader)
    rows, read, findings = _first_rows(reader, task, args.rows)
    notes = " ".join(
        f"{kind.replace('_', ' ').capitalize()}: {output.listing(counts)}."
        for kind, counts in output.tally_fields(findings.tally).items()
        if counts
    )
    if findings.bad:
        origin, error = findings.bad[0]
        bad = output.count(len(findings.bad), "bad row")
        notes += f" Skipped {bad}, such as {in_lines(origin)}: {error}"
    notes = notes and f"{output.count(read, 'sample')} read. {notes.strip()}"
    if not len(rows):
        raise ChunkDataError(f"There is no row to show. {notes}".strip())
    shown = [_describe(task, rows[n : n + 1]) for n in range(min(args.rows, len(rows)))]
    if args.json:
        output.print_json({"task": name, "rows": shown})
    else:
        _show(name, shown)
    if notes:
        warn(notes)
    return 0


def _first_rows(reader: PieceReader, task: Task, wanted: int) -> tuple[Rows, int, Findings]:
    """Builds from ever more data, since only the data's end may pad the last row that is shown."""
    pieces = all_pieces(reader, Needs(_FIRST_BYTES, None, task.needs.eos_token_id))
    decoding = Findings()
    found: list[Found] = []
    size, limit, ended = 0, _FIRST_BYTES, False
    while True:
        while size < limit and not ended:
            if piece := next(pieces, None):
                found += decoding.decode(piece)
                size += int(piece.sizes.sum())
            ended = piece is None
        findings = Findings(decoding.bad.copy(), decoding.tally.copy())
        rows = findings.build(task, found)
        if ended or len(rows) > wanted or (size >= _MOST_BYTES and not len(rows)):
            return rows, len(found) + len(decoding.bad), findings
        limit = size * 4


def _describe(task: Task, row: Rows) -> dict[str, Any]:
    (batch,) = task.batches(row, [1], 1)
    tokenizer = getattr(task, "tokenizer", None)
    decode = tokenizer.decode if tokenizer else lambda ids: "".join(f"{each} " for each in ids)
    ids, segments = batch["input_ids"].numpy(), batch["segment_ids"].numpy()
    if "labels" in batch:
        trained = batch["labels"].numpy() != IGNORE_INDEX
    else:
        trained = np.asarray(batch.get("completion_mask", np.zeros_like(ids))) != 0
    origins = row.columns["origins"][0]
    sides = ("chosen", "rejected") if isinstance(task, Preference) else ("",)
    labels = [(origin, side) for origin in origins for side in sides]
    parts = [
        (line, segments[line] == number)
        for line in range(len(ids))
        for number in range(1, segments[line].max() + 1)
    ]
    documents = [
        {
            "origin": str(in_lines(origin)),
            **({"side": side} if side else {}),
            "input_ids": ids[part].tolist(),
            "trained_tokens": int(trained[part].sum()),
            "runs": list(_runs(ids[part].tolist(), trained[part], decode)),
        }
        for (origin, side), part in zip(labels, parts, strict=True)
    ]
    described = {"documents": documents, "padding": int((segments == 0).sum())}
    if answers := getattr(batch, "answers", None):
        described["answer"] = answers[0]
    return described


def _runs(ids: list[int], trained: Any, decode: Callable[[Any], str]) -> Iterator[dict[str, Any]]:
    """Cuts the whole text, since a run decoded alone may lose a space or split a character."""
    text = decode(ids)
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
    cuts = [len(commonprefix([text, decode(ids[:edge])])) for edge in edges]  # noqa: RUF071
    for (start, stop), (low, high) in zip(pairwise(edges), pairwise(cuts), strict=True):
        yield {"trained": bool(trained[start]), "tokens": stop - start, "text": text[low:high]}


def _show(name: str, rows: list[dict[str, Any]]) -> None:
    say, count = output.say, output.count
    say(f"Task: {name}. Lines with + are trained. \\n is a newline in the data.")
    for number, row in enumerate(rows, 1):
        documents = row["documents"]
        tokens = sum(len(document["input_ids"]) for document in documents)
        padding = f", {row['padding']:,} of padding" if row["padding"] else ""
        say()
        say(f"=== Row {number}: {count(tokens, 'token')}{padding}")
        for document in documents:
            side = f"{document['side']}, " if "side" in document else ""
            say(
                f"--- {document['origin']}: {side}{count(len(document['input_ids']), 'token')}, "
                f"{document['trained_tokens']:,} trained"
            )
            for each in document["runs"]:
                *ended, last = each["text"].split("\n")
                for line in [f"{line}\n" for line in ended] + [last] * bool(last):
                    say(f"{'+' if each['trained'] else ' '} | {line}", highlight=each["trained"])
        if row.get("answer") is not None:
            say(f"--- Reference answer: {row['answer']}")
