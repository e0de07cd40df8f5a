"""All that datasets and loaders know of a task, and the rows that it gives them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chunkdata.arrays import Ints, join_arrays, objects
from chunkdata.batch.batch import Batch
from chunkdata.batch.blanking import blanked
from chunkdata.batch.fields import NOTHING, Carried
from chunkdata.batch.segments import Segments
from chunkdata.batch.tensors import LateBatches
from chunkdata.errors import BadSample
from chunkdata.images.processor import Processor
from chunkdata.images.reference import Reference
from chunkdata.readers.needs import Needs
from chunkdata.readers.origins import Origin, reject
from chunkdata.reporting import Tally
from chunkdata.storage.access import Access

# The columns of `Rows.counts`.
SAMPLES, TOKENS, FILLED, TARGETS = range(4)
# As FILLED: nothing is left of the row. It keeps its place in a step, and is in no batch.
VOID = -1


@dataclass(frozen=True)
class Rows:
    """A table: arrays whose first dimension is the row."""

    columns: dict[str, NDArray[Any]]
    counts: Ints
    segments: Segments | None = None  # the tokens, of a task whose tensors are made late

    @classmethod
    def of(
        cls,
        columns: dict[str, NDArray[Any]],
        segments: Segments | None = None,
        *,
        samples: ArrayLike = 1,
        tokens: ArrayLike = 0,
        filled: ArrayLike | None = None,
        targets: ArrayLike = 0,
    ) -> "Rows":
        """For each row: the `samples` that begin in it, its `tokens`, the positions `filled` (more
        than `tokens` where rows overlap), and the `targets` that `num_items_in_batch` counts.
        """
        rows = next(iter(columns.values())) if segments is None else segments
        counts = np.empty((len(rows), 4), np.int64)
        for column, values in enumerate(
            (samples, tokens, tokens if filled is None else filled, targets)
        ):
            counts[:, column] = values
        return cls(columns, counts, segments)

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        columns = {
            name: _stacked([part.columns[name] for part in parts]) for name in parts[0].columns
        }
        tables = [part.segments for part in parts if part.segments is not None]
        counts = join_arrays([part.counts for part in parts], np.int64).reshape(-1, 4)
        return cls(columns, counts, Segments.concatenate(tables) if tables else None)

    def only(self, chosen: Ints) -> "Rows":
        """Copies nothing if that is all of them, in order."""
        return self if np.array_equal(chosen, np.arange(len(self))) else self[chosen]

    def voided(self, is_void: ArrayLike) -> "Rows":
        counts = self.counts.copy()
        counts[np.asarray(is_void), TOKENS:] = 0
        counts[np.asarray(is_void), FILLED] = VOID
        return replace(self, counts=counts)

    def real(self) -> "Rows":
        """Without those that are void."""
        return self.only(np.flatnonzero(self.counts[:, FILLED] != VOID))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: slice | Ints) -> "Rows":
        columns = {name: column[index] for name, column in self.columns.items()}
        segments = None if self.segments is None else self.segments[index]
        return Rows(columns, self.counts[index], segments)


def _stacked(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    first = arrays[0]
    if first.dtype.hasobject or len({(each.dtype, each.shape[1:]) for each in arrays}) > 1:
        return np.concatenate(arrays)
    return join_arrays(arrays, first.dtype).reshape(sum(map(len, arrays)), *first.shape[1:])


# Each block pads its last row: half a row in about 350 at 2,048 tokens, and in 60 at 32k.
_LEAST_BLOCK_BYTES = 3 << 20
_BLOCK_BYTES_PER_POSITION = 256
# Ids, labels, positions and segments, as int64.
TENSOR_BYTES_PER_POSITION = 32

# For each length that a block was built at before: seq_len, stride, and a function that says which
# of the rows that were built then have been delivered.
Earlier = Sequence[tuple[int, int, Callable[[Rows], Ints]]]


_Task = TypeVar("_Task", bound="Task")
_Value = TypeVar("_Value")


@dataclass
class BlockContext:
    """How a task accounts for the samples of one block, which it knows by their index."""

    origin: Callable[[int], Origin]
    tally: Tally
    on_error: str = "raise"
    track_origins: bool = False
    pass_key: int = 0  # from the seed and the pass, for random choices about a sample
    excluded: frozenset[Origin] = frozenset()
    access: Access | None = None  # to the files that samples name
    is_as_read: bool = False  # No transform has changed the samples.

    @classmethod
    def unheeded(cls) -> "BlockContext":
        """For building rows only to look at them. An origin's position is its sample's index."""
        return cls(lambda index: Origin("", "", index), Tally(), "skip", True)

    def aside(self) -> "BlockContext":
        """As `unheeded`, but the samples' images can be found."""

        def origin(index: int) -> Origin:
            return Origin(self.origin(index).source, "", index)

        return replace(self.unheeded(), origin=origin, access=self.access)

    def among(self, indices: Sequence[int]) -> "BlockContext":
        """For only these samples, numbered anew."""
        return replace(self, origin=lambda index: self.origin(indices[index]))

    def with_tally(self, tally: Tally) -> "BlockContext":
        context = copy.copy(self)
        context.tally = tally
        return context

    def reject(self, index: int, error: BadSample) -> None:
        """Raise with the sample's file and position, or count it under `on_error="skip"`."""
        if (origin := self.origin(index)) in self.excluded:
            self.tally.left_out["excluded"] += 1
        else:
            reject(error, origin, self.on_error, self.tally)

    def origin_column(self, members: Iterable[Iterable[int]]) -> dict[str, NDArray[Any]]:
        """The origins of each row's samples. `members` is walked only if the user asked."""
        if not self.track_origins:
            return {}
        return {"origins": objects([[self.origin(int(i)) for i in row] for row in members])}


class Task(ABC):
    """Makes rows from samples, and batches from rows. It must be thread-safe and must pickle."""

    seq_len: int
    pad_token_id: Any
    group_by_length = False
    processor: Processor | None = None  # if its samples may have images
    carried: Carried = NOTHING  # its fields and weights
    # Of rows, where that is known and may be far more than the record that they are made of.
    bytes_per_sample = 0
    # Each setting whose default has changed, with the value that it has where a state lacks it.
    released_defaults: ClassVar[Mapping[str, Any]] = {}
    unset: frozenset[str] = frozenset()  # those of them that the user has left to the default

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
    def collate(self, items: list[Any]) -> Batch:
        """A batch from such items: the `collate_fn` for a stock `DataLoader`."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Whatever decides the rows, as JSON values. Compared between ranks and on a resume."""

    def without_pixels(self, items: list[Any]) -> Batch:
        """As `collate`, but images stay references, as they do in `batches`."""
        return self.collate(items)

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
        """As `at_length` takes them. The stride is 0 where rows cannot overlap."""
        return self.seq_len, getattr(self, "stride", 0)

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
        if rows.segments is None or not getattr(self, "pack", True):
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


def items_of(task: Task | None, rows: Rows) -> list[Any]:
    rows = rows.real()
    return task.items(rows) if task else list(rows.columns["sample"].tolist())
