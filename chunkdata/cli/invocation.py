"""From the arguments to a reader and a task, which is guessed from the rows if none is named."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import Any, cast

from chunkdata.arguments import suggest
from chunkdata.cli.findings import Selection
from chunkdata.cli.kinds import NO_SHAPE, KindFinder, some_rows, usual_task
from chunkdata.errors import BadSample, ChunkDataError, require, warn
from chunkdata.images.locating import MOST_PIXELS, ImageOptions
from chunkdata.images.processor import load_processor
from chunkdata.load import open_dataset
from chunkdata.readers.files import FileReader
from chunkdata.readers.filters import Filters
from chunkdata.readers.opening import open_for
from chunkdata.readers.options import FormatOptions
from chunkdata.recipe.nodes import Node, YamlError
from chunkdata.recipe.options import hints_of
from chunkdata.tasks.protocol import TASKS, TOKENIZED, RowKind, Task

# Each applies to the tasks whose constructors have an option of that name.
_TASK_OPTIONS = (
    *("text_field", "packing", "eos_token_id", "allow_control_tokens", "columns"),
    *("chat_template", "renderer", "turns", "overflow", "keep_doubtful", "pack"),
    *("fields", "weighted", "id_rows", "ignore_fields"),
    *("image_root", "fetch_urls", "max_image_pixels"),
)


class UsageError(Exception):
    """The arguments are wrong, whatever the data is."""


class Invocation:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        self._readers: list[FileReader] = []
        self.has_tokenizer = bool(args.tokenizer or args.processor)
        self._asked = TASKS.get(args.task)
        self.options = self.given(*_TASK_OPTIONS)
        if args.columns:
            self.options["columns"] = dict(args.columns)
        if args.fields:
            self.options["fields"] = dict(each.partition("=")[::2] for each in args.fields)
        self._unflagged = dict(args.option or ())
        for name in sorted(self._unflagged.keys() & vars(args).keys()):
            raise UsageError(f"{name} has a flag of its own: --{name.replace('_', '-')}.")
        self._format_options = self._typed(hints_of(FormatOptions))
        with _as_usage_error():
            self.selection = Selection(Filters.of(args.filters))
            self.kinds = KindFinder(self._asked, self.options, bool(args.processor))

    @property
    def images(self) -> ImageOptions | None:
        """For reading the rows' images where there is no task."""
        if not self.kinds.sees_images:
            return None
        args = self.args
        most = args.max_image_pixels or MOST_PIXELS
        return ImageOptions.of(args.image_root, bool(args.fetch_urls), most)

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self.args, name)) is not None}

    def _typed(self, hints: dict[str, Any]) -> dict[str, Any]:
        """Those of `--option` that have these types. They are read as in a recipe."""
        given = {name: text for name, text in self._unflagged.items() if name in hints}
        try:
            return {
                name: Node("", 1, text, name).value(hints[name]) for name, text in given.items()
            }
        except YamlError as error:
            raise UsageError(f"--option {str(error).partition(': ')[2]}") from None

    def open(self, paths: str | list[str]) -> FileReader:
        names = [each.name for each in fields(FormatOptions) if each.name in self.args]
        options = self.given("chunk_bytes", "storage_options", *names) | self._format_options
        with _as_usage_error():
            return cast(FileReader, open_for(paths, self.selection.filters, **options))

    def task(self, name: str | None, tokenized: bool) -> Task | None:
        """None if it needs a tokenizer and has none."""
        args = self.args
        known = hints_of(TASKS[name]) if name else {}
        for option in sorted(self._unflagged.keys() - known.keys() - self._format_options.keys()):
            advice = suggest(option, known) if name else "Name the task with --task."
            raise UsageError(f"Neither the task nor a format has an option {option!r}. {advice}")
        if name is None:
            return None
        kind, options = TASKS[name], self.options | self._typed(known)
        for option in self.options:
            if option not in known:
                raise UsageError(
                    f"--{option.replace('_', '-')} does not apply to the task {name}. "
                    "Leave it out, or choose another with --task."
                )
        if args.pack and not args.seq_len:
            raise UsageError("--pack needs --seq-len.")
        if not self.has_tokenizer and not (tokenized and kind.takes & TOKENIZED):
            return None
        tokenizer = args.tokenizer
        if args.processor:
            tokenizer = load_processor(args.processor, args.trust_remote_code)
        elif tokenizer and args.trust_remote_code:
            transformers = require("transformers", "transformers", "--trust-remote-code")
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                tokenizer, trust_remote_code=True
            )
        with _as_usage_error():
            task = kind.for_command(tokenizer, args.seq_len, options)
        # A dataset learns the types of the fields, as it would for training.
        return open_dataset(self._readers[0], task).task if args.fields and self._readers else task

    @property
    def needed(self) -> str:
        """To make a task for these rows."""
        return "processor" if self.kinds.sees_images else "tokenizer"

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
        rows, found = list(some_rows(readers, Selection(self.selection.filters))), list[RowKind]()
        self._look_for_images(rows)
        for row in rows:
            with suppress(BadSample):
                found.append(self.kinds.of(row).kind)
        votes = Counter(map(usual_task, found))
        name = self.args.task or (usual_task(RowKind.TEXT) if self.args.text_field else None)
        tokenized = bool(found) and all(kind in TOKENIZED for kind in found)
        return name or max(votes, key=votes.__getitem__, default=None), tokenized

    def _look_for_images(self, rows: list[Any]) -> None:
        args, asked = self.args, self._asked
        if self.kinds.sees_images or args.renderer or args.text_field:
            return
        if (asked and not asked.takes_images) or "media" in self.kinds.shapes.columns:
            return
        seeing = KindFinder(asked, self.options, images=True)
        if any(map(seeing.is_chat_with_images, rows)):
            self.kinds = seeing
            if args.tokenizer:
                warn("Some rows have images, which need --processor in place of --tokenizer.")


@contextmanager
def _as_usage_error() -> Iterator[None]:
    """The package's constructors raise ValueError for a wrong option."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from error
