"""A batch's rows as text, for a terminal or a notebook."""

import html
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np
import torch

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.reporting import count, printable, say
from chunkdata.tasks.targets import targets_of
from chunkdata.tokenizing.tokenizer import Tokenizer

LEGEND = "Lines with + are trained. \\n is a newline in the data."


def describe_rows(batch: Mapping[str, torch.Tensor], tokenizer: Any) -> list[dict[str, Any]]:
    """Each row's padding and documents, and each document's runs of trained and untrained text."""
    decode = _as_numbers if tokenizer is None else Tokenizer.of(tokenizer).decode
    ids, segments = batch["input_ids"].cpu().numpy(), batch["segment_ids"].cpu().numpy()
    trained = targets_of(batch).cpu().numpy() != IGNORE_INDEX

    def document(row: int, number: int) -> dict[str, Any]:
        part = row, segments[row] == number
        return {
            "input_ids": ids[part].tolist(),
            "trained_tokens": int(trained[part].sum()),
            "runs": list(_runs(ids[part].tolist(), trained[part], decode)),
        }

    return [
        {
            "documents": [document(row, number) for number in np.unique(numbers) if number],
            "padding": int((numbers == 0).sum()),
        }
        for row, numbers in enumerate(segments)
    ]


def _as_numbers(ids: Any) -> str:
    return "".join(f"{each} " for each in ids)


def _runs(ids: list[int], trained: Any, decode: Callable[[Any], str]) -> Iterator[dict[str, Any]]:
    """Cuts the whole text, since a run decoded alone may lose a space or split a character."""
    text = decode(ids)
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
    cuts = [len(commonprefix([text, decode(ids[:edge])])) for edge in edges]  # noqa: RUF071
    for (start, stop), (low, high) in zip(pairwise(edges), pairwise(cuts), strict=True):
        yield {"trained": bool(trained[start]), "tokens": stop - start, "text": text[low:high]}


def _lines(rows: list[dict[str, Any]]) -> Iterator[tuple[str, bool]]:
    for number, row in enumerate(rows, 1):
        documents = row["documents"]
        tokens = sum(len(document["input_ids"]) for document in documents)
        padding = f", {row['padding']:,} of padding" if row["padding"] else ""
        yield "", False
        yield f"=== Row {number}: {count(tokens, 'token')}{padding}", False
        for place, document in enumerate(documents, 1):
            name = document.get("origin", f"Document {place}")
            side = f"{document['side']}, " if "side" in document else ""
            size = count(len(document["input_ids"]), "token")
            yield f"--- {name}: {side}{size}, {document['trained_tokens']:,} trained", False
            for each in document["runs"]:
                *ended, last = each["text"].split("\n")
                for line in [f"{line}\n" for line in ended] + [last] * bool(last):
                    yield f"{'+' if each['trained'] else ' '} | {line}", each["trained"]
        if row.get("answer") is not None:
            yield f"--- Reference answer: {row['answer']}", False


class Shown:
    """Rows for a terminal or a notebook. For a log, `str` gives them as text."""

    def __init__(self, rows: list[dict[str, Any]], title: str = LEGEND) -> None:
        self._lines = [(printable(line), mark) for line, mark in [(title, False), *_lines(rows)]]

    def __str__(self) -> str:
        return "\n".join(line for line, _ in self._lines)

    def __repr__(self) -> str:
        return f"<{count(len(self._lines), 'line')} shown>"

    def _ipython_display_(self) -> None:
        """They have been displayed already."""

    def _repr_html_(self) -> str:
        lines = (
            f"<mark>{html.escape(line)}</mark>" if mark else html.escape(line)
            for line, mark in self._lines
        )
        # Notebooks do not look for formulas between dollar signs in a <pre>.
        return '<pre style="white-space: pre-wrap">' + "\n".join(lines) + "</pre>"

    def display(self) -> None:
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            forms = {"text/plain": str(self), "text/html": self._repr_html_()}
            ipython.display.display(forms, raw=True)
        else:
            for line, mark in self._lines:
                say(line, highlight=mark)
