"""What rows hold, as far as that shows without a tokenizer, and so which tasks can use them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from chunkdata.chat.shapes.rows import Shapes
from chunkdata.cli.findings import Findings, Parsed, Selection
from chunkdata.errors import BadSample, ChunkDataError, Doubtful
from chunkdata.images.rows import from_members, place_images
from chunkdata.readers.files import FileReader
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import Origin
from chunkdata.readers.pieces import Piece
from chunkdata.readers.probing import probe
from chunkdata.tasks.protocol import TASKS, RowKind, Task

NO_SHAPE = (
    "Found no row of a known shape. Name the fields with --text-field NAME, or "
    "with --columns prompt=NAME --columns response=NAME."
)
_GUESSED_CHUNKS, _GUESSED_BYTES, _MOST_GUESSED_PIECES = 8, 32_000, 256


class Recognised(NamedTuple):
    shape: str  # as reports name it
    kind: RowKind
    has_text: bool = False  # beside the rest


_TEXT = Recognised("text", RowKind.TEXT)


def usual_task(kind: RowKind) -> str:
    return next(name for name, task in TASKS.items() if kind in task.guessed_for)


class KindFinder:
    def __init__(self, task: type[Task] | None, options: Mapping[str, Any], images: bool) -> None:
        """`task` is the task that was asked for, and `options` are those given for it."""
        self.sees_images = images
        self._text_field, self._columns = options.get("text_field"), options.get("columns", {})
        takes = task.takes if task else RowKind.TEXT
        self._wants_plain_text = RowKind.TEXT in takes and RowKind.OTHER_TEXT not in takes
        is_judged = bool(task and "desirable" in task.reads)
        self.shapes = Shapes(self._columns, options.get("fields", {}), is_judged, images)

    def of(self, row: Any) -> Recognised:
        """Raises BadSample if it has no known shape."""
        row = from_members(row) if self.sees_images else row
        text_field = self._text_field or "text"
        has_text = isinstance(row, Mapping) and isinstance(row.get(text_field), str)
        if self._text_field and isinstance(row, Mapping):
            if not has_text:
                raise _no_text(row, text_field)
            return _TEXT
        try:
            sample, rest = self.shapes.read(row)
        except BadSample:
            if has_text:
                return _TEXT
            raise
        if self.sees_images and sample.text is not None and rest.get("images") is not None:
            return Recognised("caption", RowKind.CAPTION)
        if sample.input_ids is not None and sample.loss_mask is not None:
            return Recognised("tokenized", RowKind.MASKED_IDS)
        if sample.input_ids is not None:
            return Recognised("tokens", RowKind.IDS)
        if sample.chosen:
            return Recognised(sample.format, RowKind.PAIR, has_text)
        if any(message["role"] == "assistant" for message in sample.conversation()):
            return Recognised(sample.format, RowKind.CONVERSATION, has_text)
        if isinstance(row, str) or (has_text and not self._columns):
            return _TEXT  # such as synthetic text beside the prompt that made it
        if sample.text is None:
            return Recognised("prompt", RowKind.PROMPT)
        if self._wants_plain_text and not self._columns:
            raise _no_text(row, text_field)
        return Recognised(sample.format, RowKind.OTHER_TEXT, has_text)

    def misfits(self, name: str, found: list[Parsed]) -> Iterator[tuple[Origin, BadSample]]:
        """The rows that the named task will refuse."""
        takes = TASKS[name].takes
        for row, origin, _ in found if takes else ():
            try:
                shape, kind, has_text = self.of(row)
                if kind not in takes and not (has_text and RowKind.TEXT in takes):
                    raise BadSample(
                        f"this row has the shape {shape}, which the task {name} cannot use. "
                        f"Remove it, or use --task {usual_task(kind)}.",
                        "missing_field",
                    )
            except Doubtful:  # which is counted, and is no error
                continue
            except BadSample as error:
                yield origin, error

    def is_chat_with_images(self, row: Any) -> bool:
        """A text beside an image may be meant for pretraining."""
        try:
            sample, rest = self.shapes.read(from_members(row))
            return sample.text is None and place_images(sample, rest)
        except BadSample as error:
            return error.reason == "image_count" and not isinstance(error, Doubtful)


def _no_text(row: Mapping[str, Any], field: str) -> BadSample:
    return BadSample(
        f"the field {field!r} holds no text; the row has {list(row)}. "
        "Mend the row, or name another field with --text-field.",
        "missing_field",
    )


def some_rows(readers: list[FileReader], selection: Selection) -> Iterator[Any]:
    """Enough to guess from."""
    for reader in readers[:: max(1, len(readers) // _GUESSED_CHUNKS)]:
        # A chunk in the middle of a long record has none of its own, but the first chunk does.
        yield from _decoded(islice(_sound_pieces(reader, 0), 1), selection)
        pieces_of, budget = partial(_sound_pieces, reader), _GUESSED_CHUNKS * _GUESSED_BYTES
        probed = probe(pieces_of, reader.chunk_extents(), budget, _GUESSED_CHUNKS)
        yield from _decoded(islice(probed, _MOST_GUESSED_PIECES), selection)


def _sound_pieces(reader: FileReader, index: int) -> Iterator[Piece]:
    """Damage is reported by the reading that follows the guess."""
    with suppress(ChunkDataError):
        yield from reader.pieces(index, Needs(_GUESSED_BYTES))


def _decoded(pieces: Iterator[Piece], selection: Selection) -> Iterator[Any]:
    return (found.sample for piece in pieces for found in Findings().decode(piece, selection))
