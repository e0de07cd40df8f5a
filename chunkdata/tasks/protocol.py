"""All that datasets, loaders, recipes and the commands know of a task."""

import copy
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from chunkdata.arrays import Ints
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import NOTHING, Carried
from chunkdata.batch.images import finished
from chunkdata.batch.segments import blanked
from chunkdata.batch.tensors import LateBatches
from chunkdata.images.locating import ImageOptions
from chunkdata.images.processor import Processor
from chunkdata.images.reference import Reference
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import Origin
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.rows import FILLED, TARGETS, TOKENS, Rows

# Each block pads its last row: half a row in about 350 at 2,048 tokens, and in 60 at 32k.
_LEAST_BLOCK_BYTES = 3 << 20
_BLOCK_BYTES_PER_POSITION = 256
# Ids, labels, positions and segments, as int64.
TENSOR_BYTES_PER_POSITION = 32

# For each length that a block was built at before: seq_len, stride, and a function that says which
# of the rows that were built then have been delivered.
Earlier = Sequence[tuple[int, int, Callable[[Rows], Ints]]]


# By the name that recipes and `--task` know them by.
TASKS: dict[str, type["Task"]] = {}
_USUAL_SEQ_LEN = 2048

_Task = TypeVar("_Task", bound="Task")
_Value = TypeVar("_Value")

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


class Task(ABC):
    """Makes rows from samples, and batches from rows. It must be thread-safe and must pickle.

    `class Mine(Task, task_name="mine")` gives it a name, which its subclasses do not take over.
    Its constructor is then `(tokenizer, seq_len, *, ...)`, by whose annotations recipes are read.
    """

    # The rows that it can use. With none, they have a shape of its own, which only it can judge.
    takes: ClassVar[RowKind] = RowKind(0)
    guessed_for: ClassVar[RowKind] = RowKind(0)  # those for which the commands choose it unasked
    takes_images: ClassVar[bool] = False
    # Which of a conversation's answer, labels, rejected and desirable it uses.
    reads: ClassVar[frozenset[str]] = frozenset()
    sides: ClassVar[tuple[str, ...]] = ()  # names for a sample's segments, if it has several
    splits_samples: ClassVar[bool] = False  # Whether a long one goes on in the next row.
    masks_tokens: ClassVar[bool] = False  # Whether its targets are a choice of its tokens.
    batch_type: ClassVar[type[Batch]] = Batch  # by which adapters know what they can train
    has_segments: ClassVar[bool] = True  # Whether its batches can be shown as text.
    can_be_stored: ClassVar[bool] = False  # by `tokenize`

    seq_len: int
    stride = 0  # Rows begin so many tokens apart, if they can overlap.
    runs_user_code = False
    pad_token_id: Any
    group_by_length = False
    processor: Processor | None = None  # if its samples may have images
    carried: Carried = NOTHING  # its fields and weights
    # Of rows, where that is known and may be far more than the record that they are made of.
    bytes_per_sample = 0
    # Each setting whose default has changed, with the value that it has where a state lacks it.
    released_defaults: ClassVar[Mapping[str, Any]] = {}
    unset: frozenset[str] = frozenset()  # those of them that the user has left to the default

    def __init_subclass__(cls, task_name: str | None = None) -> None:
        super().__init_subclass__()
        if task_name is None:
            return
        # A module that is loaded again may replace its own task.
        if str(owner := TASKS.get(name := task_name.lower(), cls)) != str(cls):
            raise ValueError(f"The task name {name!r} is that of {owner.__name__}. Choose another.")
        TASKS[name] = cls

    @abstractmethod
    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        """The rows of one block, which may have no samples. A pure function of `samples`."""

    @abstractmethod
    def batches(
        self, rows: Rows, sizes: Sequence[int], batch_size: int
    ) -> list[Batch] | LateBatches:
        """Cut rows into batches of `sizes` rows, each filled to `batch_size` with masked rows."""

    @abstractmethod
    def items(self, rows: Rows) -> list[Any]:
        """The rows one by one, as iterating a `ChunkDataset` gives them."""

    @abstractmethod
    def stack(self, items: list[Any]) -> Batch:
        """A batch from such items. Images stay references, as they do in `batches`."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Whatever decides the rows, as JSON values. Compared between ranks and on a resume."""

    def collate(self, items: list[Any]) -> Batch:
        """The `collate_fn` for a stock `DataLoader`."""
        return finished(self.stack(items), self.processor)

    @property
    def is_packed(self) -> bool:
        """Whether samples share rows of `seq_len` tokens."""
        return False

    def or_default(self, name: str, given: _Value | None, default: _Value) -> _Value:
        """For an option in `released_defaults`. If it is unset, a loaded state decides."""
        if given is None:
            self.unset |= {name}
        return default if given is None else given

    def with_settings(self: _Task, values: Mapping[str, Any]) -> _Task:
        """A copy with other values of `unset` options. Override it if they are no attributes."""
        task = copy.copy(self)
        vars(task).update(values)
        return task

    @property
    def lengths(self) -> tuple[int, int]:
        """As `at_length` takes them."""
        return self.seq_len, self.stride

    def why_not(self, seq_len: int) -> str | None:
        """What its source has that keeps a phase from giving its rows this length."""
        if self.runs_user_code:
            return "a task of your own, whose rows may depend on its length"
        return None

    def at_length(self: _Task, seq_len: int, stride: int) -> _Task:
        task = copy.copy(self)
        vars(task).update(seq_len=seq_len, stride=stride)
        return task

    def rebuild(self, samples: Sequence[Any], context: BlockContext, earlier: Earlier) -> Rows:
        """The rows of what is left of a block, whose other rows were delivered at other lengths."""
        left = list(range(len(samples)))
        for seq_len, stride, delivered in earlier:
            task = self.at_length(seq_len, stride)
            rows = task.build([samples[index] for index in left], context.among(left).aside())
            members = [{origin.position for origin in row} for row in rows.columns["origins"]]
            gone = set(delivered(rows).tolist())
            # A sample with several rows comes again in full, unless its task knows better.
            done = {place for row in gone for place in members[row]}.difference(
                *(each for row, each in enumerate(members) if row not in gone)
            )
            left = [index for place, index in enumerate(left) if place not in done]
        return self.build([samples[index] for index in left], context.among(left))

    def blanked(self, rows: Rows, are_gone: Sequence[Sequence[bool]]) -> Rows:
        """With padding in place of some documents. `are_gone` follows each row's `origins`."""
        if rows.segments is None or not self.is_packed:
            return rows.voided([*map(any, are_gone)])
        is_gone, counts = np.array([each for row in are_gone for each in row]), rows.counts.copy()
        overlaps = counts[:, FILLED] - counts[:, TOKENS]
        segments, lost = blanked(rows.segments, is_gone, overlaps, self.pad_token_id)
        counts[:, [TOKENS, FILLED, TARGETS]] -= lost
        return replace(rows, counts=counts, segments=segments)

    def row_widths(self, rows: Rows) -> Ints:
        """What each row needs of a padded batch, for `group_by_length`."""
        return rows.counts[:, FILLED]

    def row_ids(self, rows: Rows, row: int) -> ArrayLike:
        """What a resume compares of a row, to see that its block has not changed."""
        if rows.segments is not None:
            return rows.segments.ids(row, self.seq_len * self.is_packed, self.pad_token_id)
        ids: ArrayLike = rows.columns["ids"][row]
        return ids

    def row_bytes(self, rows: Rows) -> int:
        """What a row holds until it is handed out, which limits how far loaders look ahead."""
        payload = self.seq_len * self.carried.bytes_per_token
        if self.processor and len(rows):
            held = {id(image.stored): image.nbytes for image in self.images_in(rows)}
            payload += self.seq_len * np.dtype(object).itemsize + sum(held.values()) // len(rows)
        if rows.segments is None:
            return max(self.bytes_per_sample, self.seq_len * TENSOR_BYTES_PER_POSITION) + payload
        return self.seq_len * (rows.segments.buffers[0].ids.itemsize if len(rows) else 1) + payload

    def images_in(self, rows: Rows) -> Iterable[Reference]:
        """All that these rows keep in memory."""
        return ()

    def no_rows(self) -> Rows:
        return self.build([], BlockContext(lambda index: Origin("", "", index), Tally()))

    @property
    def layout(self) -> Hashable:
        """Tasks with equal layouts can put each other's rows in batches."""
        return type(self), repr(self.settings())

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def block_bytes(self) -> int:
        return max(_LEAST_BLOCK_BYTES, _BLOCK_BYTES_PER_POSITION * self.seq_len)

    @classmethod
    def for_command(cls, tokenizer: Any, seq_len: int | None, options: dict[str, Any]) -> "Task":
        """From a command's flags, which need not give a tokenizer or a length."""
        make: Callable[..., Task] = cls
        return make(tokenizer, seq_len or _USUAL_SEQ_LEN, **options)

    def measure(self, samples: Sequence[Any], context: BlockContext) -> Lengths:
        """The origins in `context` have their sample's index as their position."""
        rows = self.build(samples, context)
        owners = np.array([row[0].position for row in rows.columns["origins"]], np.int64)
        images = list(self.images_in(rows)) if self.processor and len(rows) else []
        return Lengths(rows.counts[:, TOKENS], self.row_widths(rows), owners, images)

    @property
    def row_reader(self) -> RowReader:
        return RowReader()

    @classmethod
    def bare_row_reader(cls, options: Mapping[str, Any], images: ImageOptions | None) -> RowReader:
        """As `row_reader`, where there is no tokenizer to make the task with."""
        return RowReader()


def items_of(task: Task | None, rows: Rows) -> list[Any]:
    rows = rows.real()
    return task.items(rows) if task else list(rows.columns["sample"].tolist())
