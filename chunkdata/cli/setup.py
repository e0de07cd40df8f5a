"""From the arguments to a reader and a task, which is guessed from the rows if none is named."""

import inspect
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from chunkdata.chat.shapes.rows import Shapes
from chunkdata.cli.findings import Findings, Found
from chunkdata.errors import BadSample, ChunkDataError, Doubtful, require, warn
from chunkdata.images.locating import MOST_PIXELS, ImageOptions
from chunkdata.images.processor import load_processor
from chunkdata.images.rows import from_members, place_images
from chunkdata.load import open_dataset
from chunkdata.readers.files import FileReader, Options
from chunkdata.readers.needs import Needs
from chunkdata.readers.opening import open_reader
from chunkdata.readers.origins import Origin
from chunkdata.readers.pieces import Piece
from chunkdata.readers.probing import probe
from chunkdata.recipe.tasks import TASKS
from chunkdata.tasks.preference import Preference
from chunkdata.tasks.pretrain import Pretrain
from chunkdata.tasks.protocol import Task

NO_SHAPE = (
    "Found no row of a known shape. Name the fields with --text-field NAME, or "
    "with --columns prompt=NAME --columns response=NAME."
)
_GUESSED_CHUNKS, _GUESSED_BYTES, _MOST_GUESSED_PIECES = 8, 32_000, 256

UNLIMITED = 2**31 - 1

_PRETRAIN_SEQ_LEN = 2048
_TASK_OPTIONS = (
    *("text_field", "packing", "eos_token_id", "allow_control_tokens", "columns"),
    *("chat_template", "renderer", "turns", "overflow", "keep_doubtful", "pack"),
    *("fields", "weighted", "id_rows", "ignore_fields"),
    *("image_root", "fetch_urls", "max_image_pixels"),
)


class UsageError(Exception):
    """The arguments are wrong, whatever the data is."""


class _Shape(NamedTuple):
    name: str
    tasks: tuple[str, ...]  # those that can use such a row, the likeliest first


_TEXT = _Shape("text", ("pretrain", "sft", "prompts"))
_TOKENS = _Shape("tokens", _TEXT.tasks)


class Setup:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        self._readers: list[FileReader] = []
        self.has_tokenizer = bool(args.tokenizer or args.processor)
        self._sees_images = bool(args.processor)
        with _as_usage_error():
            self.fields = dict(each.partition("=")[::2] for each in args.fields or ())
            self.shapes = self._shapes(self._sees_images)

    def _shapes(self, images: bool) -> Shapes:
        args = self.args
        return Shapes(dict(args.columns or ()), self.fields, args.task == "unpaired", images)

    @property
    def images(self) -> ImageOptions | None:
        """For reading the rows' images where there is no task."""
        if not self._sees_images:
            return None
        args = self.args
        most = args.max_image_pixels or MOST_PIXELS
        return ImageOptions.of(args.image_root, bool(args.fetch_urls), most)

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self.args, name)) is not None}

    def open(self, paths: str | list[str]) -> FileReader:
        names = [each.name for each in fields(Options) if each.name in self.args]
        with _as_usage_error():
            return open_reader(paths, **self.given("chunk_bytes", "storage_options", *names))

    def task(self, name: str | None, tokenized: bool) -> Task | None:
        """None if it needs a tokenizer and has none."""
        args = self.args
        if name is None:
            return None
        kind = TASKS[name]
        known = inspect.signature(kind).parameters
        options = self.given(*_TASK_OPTIONS)
        for option in options:
            if option not in known:
                raise UsageError(
                    f"--{option.replace('_', '-')} does not apply to the task {name}. "
                    "Leave it out, or choose another with --task."
                )
        if args.pack and not args.seq_len:
            raise UsageError("--pack needs --seq-len.")
        if not self.has_tokenizer and (not tokenized or kind is Preference):
            return None
        if args.columns:
            options["columns"] = dict(args.columns)
        if args.fields:
            options["fields"] = self.fields
        if "pack" in known and not args.seq_len:
            options["pack"] = False
        if kind is Pretrain and not self.has_tokenizer and args.eos_token_id is None:
            options["add_eos"] = False
        seq_len = args.seq_len or (_PRETRAIN_SEQ_LEN if kind is Pretrain else UNLIMITED)
        tokenizer = args.tokenizer
        if args.processor:
            tokenizer = load_processor(args.processor, args.trust_remote_code)
        elif tokenizer and args.trust_remote_code:
            transformers = require("transformers", "transformers", "--trust-remote-code")
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                tokenizer, trust_remote_code=True
            )
        with _as_usage_error():
            task: Task = kind(tokenizer, seq_len, **options)
        # A dataset learns the types of the fields, as it would for training.
        return open_dataset(self._readers[0], task).task if args.fields and self._readers else task

    @property
    def needed(self) -> str:
        """To make a task for these rows."""
        return "processor" if self._sees_images else "tokenizer"

    def needed_task(self, reader: FileReader) -> tuple[str, Task]:
        name, tokenized = self.choose([reader])
        if name is None:
            raise ChunkDataError(f"{NO_SHAPE} `chunkdata inspect` lists them.")
        task = self.task(name, tokenized)
        if task is None:
            needed = self.needed
            raise UsageError(f"These rows are not tokenized. Name a {needed} with --{needed}.")
        return name, task

    def choose(self, readers: list[FileReader]) -> tuple[str | None, bool]:
        """The task, asked for or fitting most rows; and whether the rows need no tokenizer."""
        self._readers = readers
        shapes: list[_Shape] = []
        rows = list(_some_rows(readers))
        self._look_for_images(rows)
        for row in rows:
            with suppress(BadSample):
                shapes.append(self.shape_of(row))
        votes = Counter(shape.tasks[0] for shape in shapes)
        name = self.args.task or ("pretrain" if self.args.text_field else None)
        tokenized = bool(shapes) and all(shape.name in ("tokens", "tokenized") for shape in shapes)
        return name or max(votes, key=votes.__getitem__, default=None), tokenized

    def _look_for_images(self, rows: list[Any]) -> None:
        args = self.args
        if self._sees_images or args.renderer or args.text_field:
            return
        if args.task in ("pretrain", "unpaired") or "media" in self.shapes.columns:
            return
        shapes = self._shapes(images=True)
        if any(_is_chat_with_images(row, shapes) for row in rows):
            self.shapes, self._sees_images = shapes, True
            if args.tokenizer:
                warn("Some rows have images, which need --processor in place of --tokenizer.")

    def shape_of(self, row: Any) -> _Shape:
        """Raises BadSample if it has none."""
        row = from_members(row) if self._sees_images else row
        text_field = self.args.text_field or "text"
        has_text = isinstance(row, Mapping) and isinstance(row.get(text_field), str)
        if self.args.text_field and isinstance(row, Mapping):
            if not has_text:
                raise _no_text(row, text_field)
            return _TEXT
        try:
            sample, rest = self.shapes.read(row)
        except BadSample:
            if has_text:
                return _TEXT
            raise
        if self._sees_images and sample.text is not None and rest.get("images") is not None:
            return _Shape("caption", ("sft", "prompts", "pretrain"))
        if sample.input_ids is not None:
            masked = sample.loss_mask is not None
            return (
                _Shape("tokenized", ("sft", "prompts", "pretrain", "unpaired"))
                if masked
                else _TOKENS
            )
        if sample.chosen:
            tasks: tuple[str, ...] = ("preference", "sft", "prompts", "unpaired")
        elif any(message["role"] == "assistant" for message in sample.conversation()):
            tasks = ("sft", "prompts", "unpaired")
        elif isinstance(row, str) or (has_text and not self.args.columns):
            return _TEXT  # such as synthetic text beside the prompt that made it
        elif sample.text is not None:
            # Chat tasks also take a number, or a field called "Text". Pretrain does not.
            if self.args.task in (None, "pretrain") and not self.args.columns:
                raise _no_text(row, text_field)
            tasks = ("sft", "prompts")
        else:
            return _Shape("prompt", ("prompts",))
        return _Shape(sample.format, tasks + ("pretrain",) * has_text)

    def misfits(self, name: str, found: list[Found]) -> Iterator[tuple[Origin, BadSample]]:
        """The rows that the named task will refuse, as far as that shows without a tokenizer."""
        for row, origin, _ in found:
            try:
                shape = self.shape_of(row)
                if name not in shape.tasks:
                    raise BadSample(
                        f"this row has the shape {shape.name}, which the task {name} cannot use. "
                        f"Remove it, or use --task {shape.tasks[0]}.",
                        "missing_field",
                    )
            except Doubtful:  # which is counted, and is no error
                continue
            except BadSample as error:
                yield origin, error


@contextmanager
def _as_usage_error() -> Iterator[None]:
    """The package's constructors raise ValueError for a wrong option."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from error


def _is_chat_with_images(row: Any, shapes: Shapes) -> bool:
    """A text beside an image may be meant for pretraining."""
    try:
        sample, rest = shapes.read(from_members(row))
        return sample.text is None and place_images(sample, rest)
    except BadSample as error:
        return error.reason == "image_count" and not isinstance(error, Doubtful)


def _no_text(row: Mapping[str, Any], field: str) -> BadSample:
    return BadSample(
        f"the field {field!r} holds no text; the row has {list(row)}. "
        "Mend the row, or name another field with --text-field.",
        "missing_field",
    )


def _some_rows(readers: list[FileReader]) -> Iterator[Any]:
    for reader in readers[:: max(1, len(readers) // _GUESSED_CHUNKS)]:
        # A chunk in the middle of a long record has none of its own, but the first chunk does.
        yield from _decoded(islice(_sound_pieces(reader, 0), 1))
        pieces_of, budget = partial(_sound_pieces, reader), _GUESSED_CHUNKS * _GUESSED_BYTES
        probed = probe(pieces_of, reader.chunk_extents(), budget, _GUESSED_CHUNKS)
        yield from _decoded(islice(probed, _MOST_GUESSED_PIECES))


def _sound_pieces(reader: FileReader, index: int) -> Iterator[Piece]:
    """Damage is reported by the reading that follows the guess."""
    with suppress(ChunkDataError):
        yield from reader.pieces(index, Needs(_GUESSED_BYTES))


def _decoded(pieces: Iterator[Piece]) -> Iterator[Any]:
    return (found.sample for piece in pieces for found in Findings().decode(piece))
