"""From the arguments to a reader and a task."""

import inspect
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from chunkdata.cli.guessing import NO_SHAPE, Guesser
from chunkdata.common.checks import require
from chunkdata.errors import ChunkDataError
from chunkdata.readers.files import FileReader
from chunkdata.readers.opening import open_reader
from chunkdata.readers.options import Options
from chunkdata.recipe import TASKS
from chunkdata.tasks.preference import Preference
from chunkdata.tasks.pretrain import Pretrain
from chunkdata.tasks.protocol import Task

UNLIMITED = 2**31 - 1

_PRETRAIN_SEQ_LEN = 2048
_TASK_OPTIONS = (
    *("text_field", "packing", "eos_token_id", "allow_control_tokens", "columns"),
    *("chat_template", "renderer", "turns", "overflow", "pack"),
)


class UsageError(Exception):
    """The arguments are wrong, whatever the data is."""


class Setup:
    def __init__(self, args: Namespace) -> None:
        self.args = args
        with _as_usage_error():
            self.guesser = Guesser(args)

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
        if not args.tokenizer and (not tokenized or kind is Preference):
            return None
        if args.columns:
            options["columns"] = dict(args.columns)
        if "pack" in known and not args.seq_len:
            options["pack"] = False
        if kind is Pretrain and not args.tokenizer and args.eos_token_id is None:
            options["add_eos"] = False
        seq_len = args.seq_len or (_PRETRAIN_SEQ_LEN if kind is Pretrain else UNLIMITED)
        tokenizer = args.tokenizer
        if tokenizer and args.trust_remote_code:
            transformers = require("transformers", "transformers", "--trust-remote-code")
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                tokenizer, trust_remote_code=True
            )
        with _as_usage_error():
            task: Task = kind(tokenizer, seq_len, **options)
        return task

    def needed_task(self, reader: FileReader) -> tuple[str, Task]:
        name, tokenized = self.guesser.choose([reader])
        if name is None:
            raise ChunkDataError(f"{NO_SHAPE} `chunkdata inspect` lists them.")
        task = self.task(name, tokenized)
        if task is None:
            raise UsageError("These rows are not tokenized. Name a tokenizer with --tokenizer.")
        return name, task


@contextmanager
def _as_usage_error() -> Iterator[None]:
    """The package's constructors raise ValueError for a wrong option."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from error
