"""A batch's rows as text, for a terminal or a notebook."""

import base64
import html
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.weights import targets_of
from chunkdata.errors import ChunkDataError
from chunkdata.images.reference import Placed, Reference
from chunkdata.reporting import count, printable, say
from chunkdata.tokenizing.tokenizer import Tokenizer

LEGEND = "Lines with + are trained. \\n is a newline in the data."

_THUMBNAIL = 128, 128
_MOST_THUMBNAILS = 32


class _Line(NamedTuple):
    text: str
    is_trained: bool = False
    image: int | None = None  # its number in the batch


def describe_rows(batch: Mapping[str, torch.Tensor], tokenizer: Any) -> list[dict[str, Any]]:
    """Each row's padding and documents, and each document's runs of trained and untrained text.

    An image is a run of its own, with its number in the batch.
    """
    decode = _as_numbers if tokenizer is None else Tokenizer.of(tokenizer).decode
    ids, segments = batch["input_ids"].cpu().numpy(), batch["segment_ids"].cpu().numpy()
    trained = targets_of(batch).cpu().numpy() != IGNORE_INDEX

    images: Sequence[Placed] = getattr(batch, "images", ())

    def document(row: int, number: int) -> dict[str, Any]:
        part = row, segments[row] == number
        first, own = int(part[1].argmax()), {}
        for index, (its_row, column, image) in enumerate(images):
            # A batch keeps its list of images also where its user has cut the tensors.
            found = ids[part][column - first :][: len(image.ids)] if column >= first else ()
            if its_row == row and np.array_equal(found, image.ids):
                own[column - first] = index, image
        return {
            "input_ids": ids[part].tolist(),
            "trained_tokens": int(trained[part].sum()),
            "runs": list(_runs(ids[part], trained[part], decode, own)),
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


def _runs(
    ids: Any, trained: Any, decode: Callable[[Any], str], images: dict[int, tuple[int, Reference]]
) -> Iterator[dict[str, Any]]:
    """Cuts the whole text, since a run decoded alone may lose a space or split a character."""
    text = decode(ids := ids.tolist())
    ends = (start + len(image.ids) for start, (_, image) in images.items())
    edges = sorted({0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), *images, *ends, len(ids)})
    cuts = [len(commonprefix([text, decode(ids[:edge])])) for edge in edges]  # noqa: RUF071
    for (start, stop), (low, high) in zip(pairwise(edges), pairwise(cuts), strict=True):
        run = {"trained": bool(trained[start]), "tokens": stop - start, "text": text[low:high]}
        if start in images:
            number, image = images[start]
            size = f"{image.size[0]:,} x {image.size[1]:,} pixels, {count(stop - start, 'token')}"
            run |= {"text": f"{image.name}: {size}", "image": number}
        yield run


def _lines(rows: list[dict[str, Any]]) -> Iterator[_Line]:
    for number, row in enumerate(rows, 1):
        documents = row["documents"]
        tokens = sum(len(document["input_ids"]) for document in documents)
        padding = f", {row['padding']:,} of padding" if row["padding"] else ""
        yield _Line("")
        yield _Line(f"=== Row {number}: {count(tokens, 'token')}{padding}")
        for place, document in enumerate(documents, 1):
            name = document.get("origin", f"Document {place}")
            side = f"{document['side']}, " if "side" in document else ""
            size = count(len(document["input_ids"]), "token")
            yield _Line(f"--- {name}: {side}{size}, {document['trained_tokens']:,} trained")
            for each in document["runs"]:
                if "image" in each:
                    yield _Line(f"  # {each['text']}", image=each["image"])
                    continue
                *ended, last = each["text"].split("\n")
                for line in [f"{line}\n" for line in ended] + [last] * bool(last):
                    yield _Line(f"{'+' if each['trained'] else ' '} | {line}", each["trained"])
        if row.get("answer") is not None:
            yield _Line(f"--- Reference answer: {row['answer']}")


def _thumbnail(image: Reference) -> str:
    """A line of HTML. It is a new file, so nothing of the user's own reaches the page."""
    try:
        small = image.open()
    except ChunkDataError as error:
        return f"    {html.escape(printable(str(error)))}"
    small.thumbnail(_THUMBNAIL)
    small.info.clear()
    small.save(file := io.BytesIO(), "JPEG")
    return f'    <img src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'


class Shown:
    """Rows for a terminal or a notebook. For a log, `str` gives them as text."""

    def __init__(
        self, rows: list[dict[str, Any]], title: str = LEGEND, images: Sequence[Placed] = ()
    ) -> None:
        lines = _Line(title), *_lines(rows)
        self._lines = [each._replace(text=printable(each.text)) for each in lines]
        self._images = dict(enumerate(images[:_MOST_THUMBNAILS]))

    def __str__(self) -> str:
        return "\n".join(line.text for line in self._lines)

    def __repr__(self) -> str:
        return f"<{count(len(self._lines), 'line')} shown>"

    def _ipython_display_(self) -> None:
        """They have been displayed already."""

    def _repr_html_(self) -> str:
        lines = []
        for text, is_trained, number in self._lines:
            lines.append(f"<mark>{html.escape(text)}</mark>" if is_trained else html.escape(text))
            if number in self._images:
                lines.append(_thumbnail(self._images[number].image))
        # Notebooks do not look for formulas between dollar signs in a <pre>.
        return '<pre style="white-space: pre-wrap">' + "\n".join(lines) + "</pre>"

    def display(self) -> None:
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            forms = {"text/plain": str(self), "text/html": self._repr_html_()}
            ipython.display.display(forms, raw=True)
        else:
            for line in self._lines:
                say(line.text, highlight=line.is_trained)
