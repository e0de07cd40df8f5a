"""All that datasets and loaders know of a task, and the rows that it gives them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chunkdata.arrays import Ints, join_arrays, objects
from chunkdata.errors import BadSample
from chunkdata.readers.pieces import Needs, Origin, reject
from chunkdata.reporting import Tally
from chunkdata.tasks.batch import Batch

# The columns of `Rows.counts`.
SAMPLES, TOKENS, FILLED, TARGETS = range(4)


@dataclass(frozen=True)
class Rows:
    """A table: arrays whose first dimension is the row."""

    columns: dict[str, NDArray[Any]]
    counts: Ints

    @classmethod
    def of(
        cls,
        columns: dict[str, NDArray[Any]],
        *,
        samples: ArrayLike = 1,
        tokens: ArrayLike = 0,
        filled: ArrayLike | None = None,
        targets: ArrayLike = 0,
    ) -> "Rows":
        """For each row: the `samples` that begin in it, its `tokens`, the positions `filled` (more
        than `tokens` where rows overlap), and the `targets` that `num_items_in_batch` counts.
        """
        counts = np.empty((len(next(iter(columns.values()))), 4), np.int64)
        for column, values in enumerate(
            (samples, tokens, tokens if filled is None else filled, targets)
        ):
            counts[:, column] = values
        return cls(columns, counts)

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        columns = {
            name: _stacked([part.columns[name] for part in parts]) for name in parts[0].columns
        }
        return cls(columns, _stacked([part.counts for part in parts]))

    def only(self, chosen: Ints) -> "Rows":
        """Copies nothing if that is all of them, in order."""
        return self if np.array_equal(chosen, np.arange(len(self))) else self[chosen]

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: slice | Ints) -> "Rows":
        return Rows(
            {name: column[index] for name, column in self.columns.items()}, self.counts[index]
        )


def _stacked(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    first = arrays[0]
    if first.dtype.hasobject or len({(each.dtype, each.shape[1:]) for each in arrays}) > 1:
        return np.concatenate(arrays)
    return join_arrays(arrays, first.dtype).reshape(sum(map(len, arrays)), *first.shape[1:])


# All that datasets and loaders know of a task.

# Each block pads its last row: half a row in about 350 at 2,048 tokens, and in 60 at 32k.
_LEAST_BLOCK_BYTES = 3 << 20
_BLOCK_BYTES_PER_POSITION = 256

# For each length that a block was built at before: seq_len, stride, and a function that says which
# of the rows that were built then have been delivered.
Earlier = Sequence[tuple[int, int, Callable[[Rows], Ints]]]


_Task = TypeVar("_Task", bound="Task")


@dataclass
class BlockContext:
    """How a task accounts for the samples of one block, which it knows by their index."""

    origin: Callable[[int], Origin]
    tally: Tally
    on_error: str = "raise"
    track_origins: bool = False

    @classmethod
    def unheeded(cls) -> "BlockContext":
        """For building rows only to look at them. An origin's position is its sample's index."""
        return cls(lambda index: Origin("", "", index), Tally(), "skip", True)

    def among(self, indices: Sequence[int]) -> "BlockContext":
        """For only these samples, numbered anew."""
        return replace(self, origin=lambda index: self.origin(indices[index]))

    def reject(self, index: int, error: BadSample) -> None:
        """Raise with the sample's file and position, or count it under `on_error="skip"`."""
        reject(error, self.origin(index), self.on_error, self.tally)

    def origin_column(self, members: Iterable[Iterable[int]]) -> dict[str, NDArray[Any]]:
        """The origins of each row's samples. `members` is walked only if the user asked."""
        if not self.track_origins:
            return {}
        return {"origins": objects([[self.origin(int(i)) for i in row] for row in members])}


class Task(ABC):
    """Makes rows from samples, and batches from rows. It must be thread-safe and must pickle."""

    seq_len: int
    group_by_length = False

    @abstractmethod
    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        """The rows of one block, which may have no samples. A pure function of `samples`."""

    @abstractmethod
    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> list[Batch]:
        """Cut rows into batches of `sizes` rows, each filled to `batch_size` with masked rows."""

    @abstractmethod
    def items(self, rows: Rows) -> list[Any]:
        """The rows one by one, as iterating a `ChunkDataset` gives them."""

    @abstractmethod
    def collate(self, items: list[Any]) -> Batch:
        """A batch from such items: the `collate_fn` for a stock `DataLoader`."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Whatever decides the rows, as JSON values. Compared between ranks and on a resume."""

    def at_length(self: _Task, seq_len: int, stride: int) -> _Task:
        task = copy.copy(self)
        vars(task).update(seq_len=seq_len, stride=stride)
        return task

    def rebuild(self, samples: Sequence[Any], context: BlockContext, earlier: Earlier) -> Rows:
        """The rows of what is left of a block, whose other rows were delivered at other lengths."""
        left = list(range(len(samples)))
        for seq_len, stride, delivered in earlier:
            task = self.at_length(seq_len, stride)
            rows = task.build([samples[index] for index in left], BlockContext.unheeded())
            members = [{origin.position for origin in row} for row in rows.columns["origins"]]
            gone = set(delivered(rows).tolist())
            # A sample with several rows comes again in full, unless its task knows better.
            done = {place for row in gone for place in members[row]}.difference(
                *(each for row, each in enumerate(members) if row not in gone)
            )
            left = [index for place, index in enumerate(left) if place not in done]
        return self.build([samples[index] for index in left], context.among(left))

    def row_widths(self, rows: Rows) -> Ints:
        """What each row needs of a padded batch, for `group_by_length`."""
        return rows.counts[:, FILLED]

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


def items_of(task: Task | None, rows: Rows) -> list[Any]:
    return task.items(rows) if task else list(rows.columns["sample"].tolist())
