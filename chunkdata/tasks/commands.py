"""The terms in which a task tells the commands what they need to know of it."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from chunkdata.arrays import Ints
from chunkdata.images.reference import Reference
from chunkdata.tasks.context import BlockContext

# As `seq_len`: nothing is cut.
UNLIMITED = 2**31 - 1


class RowKind(enum.Flag):
    """What a row of the data holds, as far as that shows without a tokenizer."""

    TEXT = enum.auto()  # a string, or one in the field "text"
    OTHER_TEXT = enum.auto()  # one that only `Shapes` finds: a number, or a field of `columns`
    CAPTION = enum.auto()  # a text and its images
    IDS = enum.auto()
    MASKED_IDS = enum.auto()  # with labels or a mask
    PROMPT = enum.auto()  # with no answer
    CONVERSATION = enum.auto()  # with an answer
    PAIR = enum.auto()  # a prompt, a chosen and a rejected answer


# Such rows need no tokenizer.
TOKENIZED = RowKind.IDS | RowKind.MASKED_IDS


class Lengths(NamedTuple):
    """Of each document, conversation or pair before any cut, for `inspect`."""

    tokens: Ints
    longest: Ints  # of its sequences
    samples: Ints  # the one that it came from
    images: Sequence[Reference] = ()  # of them all


class RowReader:
    """What `check` learns of rows without tokenizing them. This one finds nothing to report."""

    def account(self, row: Mapping[str, Any]) -> tuple[Any, list[str]]:
        """What a row trains, by which repeats are found, and the names that go unused."""
        return row, []

    def look_over(self, rows: Sequence[Any], context: BlockContext) -> Iterable[Reference]:
        """Rejects and counts what it can see that the task will. Gives the rows' images."""
        return ()
