"""The tasks that users subclass, and their adapters to the protocol of ours.

A user's class does not derive from `Task`, so its names cannot collide with ours, and the protocol
stays free to change.
"""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from chunkdata.arguments import check_choice
from chunkdata.arrays import IGNORE_INDEX, slices_of
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import value_in
from chunkdata.chat.shapes.meanings import WEIGHT_NAMES
from chunkdata.chat.shapes.sample import Sample
from chunkdata.errors import BadSample, ChunkDataError, describe_failure
from chunkdata.hashing import digest
from chunkdata.readers.custom_format import FileFormat
from chunkdata.readers.needs import Needs
from chunkdata.readers.user_code import lock_for, settings_of
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.rows import Rows
from chunkdata.tasks.sequences import Example
from chunkdata.tasks.sft import SFT
from chunkdata.tokenizing.tokenizer import Tokenizer

UserRow = Mapping[str, Any]
Arrays = dict[str, NDArray[Any]]
T = TypeVar("T")

# Keeps a user's fields apart from the columns that the loader adds.
_FIELD = "field "
_NO_OTHERS = (
    "The loader pads, and makes the labels. Declare others on the class, as in "
    'class Mine(TokenTask, fields=["advantage"], weighted=True).'
)


class TokenTask(ABC):
    """A task for a causal language model: token ids, which are packed or padded as by `SFT`.

    Its public attributes are its settings, and a resume is refused if one has changed.

    Attributes:
        seq_len: Required. The most tokens in a row of a batch.
        pack: Whether sequences share rows. If not, a batch is padded to its longest.
        overflow: For more than `seq_len` tokens. "auto" keeps whole runs of targets, or else takes
            the sequence for doubtful. Or "truncate", "drop" or "error".
        pad_token_id: Padding is masked by position, so any valid id serves.

    `fields` and `weighted` are as for `SFT`, and are keywords of the class, as in
    `class Mine(TokenTask, weighted=True)`. A value is taken from the sequence, or else its sample.
    """

    seq_len: int
    pack: bool = True
    overflow: str = "auto"
    pad_token_id: int = 0
    # Not public attributes: any such name may be one that a subclass has for its own use.
    _chunkdata_carried: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(
        cls, *, fields: Any = None, weighted: bool | None = None, **others: Any
    ) -> None:
        super().__init_subclass__(**others)
        pairs = ("fields", fields), ("weighted", weighted)
        given = {name: value for name, value in pairs if value is not None}
        cls._chunkdata_carried = {**cls._chunkdata_carried, **given}

    @abstractmethod
    def encode(self, sample: Any) -> Iterable[UserRow]:
        """Yields a sample's sequences, the same each time, or raises `BadSample`.

        Each is a dict of `input_ids` and, unless all are trained, a `loss_mask` of that length.
        It may have the `fields`, and if the task is `weighted` a `weight`: one, or one a token.
        """


class ArrayTask(ABC):
    """A task whose rows are dicts of arrays of fixed shapes.

    Its public attributes are its settings, and a resume is refused if one has changed.

    Attributes:
        filler: Required. The row that fills up a short batch, and must add nothing to the loss.
            It gives each field's shape and dtype. One field is `input_ids`. All reach the batch,
            so there is no `fields` to name them in.
    """

    filler: UserRow

    @abstractmethod
    def encode(self, sample: Any) -> Iterable[UserRow]:
        """Yields a sample's rows, the same each time, or raises `BadSample`."""


AnyTask = Task | TokenTask | ArrayTask


def as_task(task: AnyTask | None) -> Task | None:
    if isinstance(task, TokenTask):
        return TokenAdapter(task)
    if isinstance(task, ArrayTask):
        return ArrayAdapter(task)
    if task is None or isinstance(task, Task):
        return task
    raise ValueError(f"task must be a task such as Pretrain(...), not {task!r}.{_advice(task)}")


def _advice(given: object) -> str:
    if isinstance(given, FileFormat):
        return " Pass a file format as format=."
    if isinstance(given, type) and issubclass(given, AnyTask):
        return f" Pass an instance: {given.__name__}(...)."
    return " A class of your own must derive from TokenTask or ArrayTask."


class _UserTask:
    """What both adapters need of a user's task: its settings, and its rows with their samples."""

    def __init__(self, user: TokenTask | ArrayTask, base: type, required: str) -> None:
        self._user, self.name = user, type(user).__name__
        if not hasattr(user, required):
            raise TypeError(f"{self.name} has no {required}. Set it in the class or in __init__.")
        self.tokenizer = _known_tokenizer(getattr(user, "tokenizer", None))
        without = [required, "tokenizer"] if self.tokenizer else [required]
        own = settings_of(user, base, without)
        if self.tokenizer:
            own["tokenizer"] = self.tokenizer.fingerprint
        self.settings = {"task": self.name} | {f"task.{name}": own[name] for name in own}

    def encode(
        self, samples: Sequence[Any], context: BlockContext, checked: Callable[[UserRow, Any], T]
    ) -> tuple[list[T], list[int]]:
        """The rows, and the index of each one's sample."""
        rows: list[T] = []
        owners: list[int] = []
        with lock_for(self._user):
            for index, sample in enumerate(samples):
                try:
                    made = [checked(row, sample) for row in self._rows_of(sample)]
                except BadSample as error:
                    context.reject(index, error)
                    continue
                except Exception as error:
                    raise ChunkDataError(
                        f"{context.origin(index).with_line()}: {self.name}.encode failed with "
                        f"{describe_failure(error)}"
                    ) from error
                if not made:
                    context.tally.left_out["no_rows"] += 1
                rows += made
                owners += [index] * len(made)
        return rows, owners

    def _rows_of(self, sample: Any) -> Iterable[UserRow]:
        # A reader may keep its samples, and user code often edits a dict in place.
        rows = self._user.encode(sample.copy() if type(sample) is dict else sample)
        if rows is None or isinstance(rows, Mapping):
            raise TypeError(f"it returned {type(rows).__name__}. Yield each row instead.")
        return rows


def _known_tokenizer(value: Any) -> Tokenizer | None:
    # A user's tokenizer may be made for its own data alone, and fail in any way on our probes.
    with suppress(Exception):
        if not isinstance(value, str) and hasattr(value, "encode"):
            return Tokenizer.of(value)
    return None


def _check_fields(row: Any, required: Collection[str], optional: Collection[str], why: str) -> None:
    if not isinstance(row, Mapping):
        raise TypeError(f"a row is a {type(row).__name__}. Yield dicts with {list(required)}.")
    if set(row) - set(optional) != set(required):
        others = f", and may have {list(optional)}" if optional else ""
        raise ValueError(
            f"a row has the fields {list(row)}. It needs {list(required)}{others}. {why}"
        )


def _converted(name: str, value: Any, dtype: np.dtype[Any], remedy: str) -> NDArray[Any]:
    """A copy, since a task may fill one buffer again and again. Only floats may be rounded."""
    given = np.asarray(value)
    if given.dtype.kind in "biuf":
        converted = given.astype(dtype)
        if dtype.kind == "f" or given.dtype == dtype or np.array_equal(converted, given):
            return converted
    raise ValueError(f"{name} holds values that {dtype} cannot: {given!r:.80}. {remedy}")


class TokenAdapter(SFT):
    """To `SFT`, a user's sequences are rows that are tokenized already."""

    runs_user_code = True
    released_defaults: ClassVar[Mapping[str, Any]] = {"task.overflow": "truncate"}

    def __init__(self, user: TokenTask) -> None:
        self._user = _UserTask(user, TokenTask, "seq_len")
        check_choice("pack", user.pack, (True, False))
        check_choice("overflow", user.overflow, ("auto", "truncate", "drop", "error"))
        super().__init__(
            None,
            user.seq_len,
            pack=user.pack,
            overflow=user.overflow,
            turns="all",
            keep_doubtful=user.overflow != "auto",
            pad_token_id=user.pad_token_id,
            **user._chunkdata_carried,
        )
        self.tokenizer = self._user.tokenizer
        self.unset = frozenset(["task.overflow"] if user.overflow == "auto" else [])

    def with_settings(self, values: Mapping[str, Any]) -> "TokenAdapter":
        if (overflow := values.get("task.overflow")) is None:
            return super().with_settings(values)
        return super().with_settings({"overflow": overflow, "keep_doubtful": overflow != "auto"})

    def __repr__(self) -> str:
        return f"{self._user.name}(seq_len={self.seq_len})"

    def settings(self) -> dict[str, Any]:
        # `adapt=True` refuses a change of "task.seq_len": the user's rows may depend on it.
        names = "seq_len", "pack", "overflow", "pad_token_id"
        options = {f"task.{name}": getattr(self, name) for name in names}
        return self._user.settings | options | {"seq_len": self.seq_len} | self.carried.settings()

    @property
    def needs(self) -> Needs:
        return Needs(tokenizer=self.tokenizer)

    def encode(self, samples: Sequence[Any], context: BlockContext) -> list[Example]:
        rows, owners = self._user.encode(samples, context, self._with_fields)
        examples = super().encode(rows, context.among(owners))
        return [example._replace(sample=owners[example.sample]) for example in examples]

    def _with_fields(self, row: UserRow, sample: Any) -> dict[str, Any]:
        names = self.carried.names
        weights = [name for name in WEIGHT_NAMES if name not in names] if self.weighted else []
        _check_fields(row, ["input_ids"], ["loss_mask", *sorted(names), *weights], _NO_OTHERS)
        sample = sample if isinstance(sample, Mapping) else {}
        given = {name: value_in(row if name in row else sample, name) for name in names}
        owner = sample if row.keys().isdisjoint(weights) else row
        given |= {name: value_in(owner, name) for name in weights}
        return _sequence(row) | {name: _copied(value) for name, value in given.items()}

    def _check(self, sample: Sample) -> None:
        """Any id will do: a task may have tokens of its own beyond its tokenizer's."""


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def _sequence(row: UserRow) -> Arrays:
    flat = "Give a flat list of token ids."
    ids = _converted("input_ids", row["input_ids"], np.dtype(np.int32), flat)
    if ids.ndim != 1 or ids.min(initial=0) < 0:
        raise ValueError(f"input_ids must be one sequence of ids from 0 up, not {ids!r:.80}.")
    mask = row.get("loss_mask", np.ones(len(ids), bool))
    mask = _converted("loss_mask", mask, np.dtype(bool), "Give 1 to train a token, and else 0.")
    if mask.shape != ids.shape:
        raise ValueError(f"loss_mask has the shape {mask.shape}, and input_ids {ids.shape}.")
    return {"input_ids": ids, "loss_mask": mask}


class ArrayAdapter(Task):
    has_segments = False
    runs_user_code = True

    def __init__(self, user: ArrayTask) -> None:
        self._user = _UserTask(user, ArrayTask, "filler")
        self._filler = _checked_filler(user.filler, f"{self._user.name}.filler")
        self.seq_len, self.tokenizer = self._filler["input_ids"].size, self._user.tokenizer
        self.bytes_per_sample = sum(each.nbytes for each in self._filler.values())

    def __repr__(self) -> str:
        return f"{self._user.name}({self.layout})"

    def settings(self) -> dict[str, Any]:
        own = {"seq_len": self.seq_len, "task.filler": self.layout}
        return self._user.settings | own

    @property
    def layout(self) -> Hashable:
        fields = (f"{name} {each.dtype}{list(each.shape)}" for name, each in self._filler.items())
        return f"{', '.join(fields)}, hash {digest(self._filler)}"

    @property
    def needs(self) -> Needs:
        return Needs(tokenizer=self.tokenizer)

    def build(self, samples: Sequence[Any], context: BlockContext) -> Rows:
        rows, owners = self._user.encode(samples, context, self._checked)
        columns = {
            _FIELD + name: np.array([row[name] for row in rows], like.dtype).reshape(
                len(rows), *like.shape
            )
            for name, like in self._filler.items()
        }
        # A resume checks the column "ids", which shows a task that has changed or is random.
        columns["ids"] = np.array([[_checksum(row)] for row in rows], np.int32).reshape(-1, 1)
        return Rows.of(
            columns | context.origin_column([owner] for owner in owners),
            samples=np.diff(owners, prepend=-1) > 0,
            tokens=[_tokens(row) for row in rows],
            targets=[_targets(row) for row in rows],
        )

    def _checked(self, row: UserRow, sample: Any) -> Arrays:
        _check_fields(row, self._filler, (), "Rows and the filler must have the same fields.")
        remedy = "Give numbers of the filler's dtype, or change that: -100.0 makes labels float."
        arrays = {}
        for name, like in self._filler.items():
            arrays[name] = _converted(name, row[name], like.dtype, remedy)
            if arrays[name].shape != like.shape:
                raise ValueError(
                    f"{name} has the shape {arrays[name].shape}, and the filler's has "
                    f"{like.shape}. Pad or cut it to that."
                )
        return arrays

    def batches(self, rows: Rows, sizes: Sequence[int], batch_size: int) -> list[Batch]:
        def tensor(name: str, span: slice) -> torch.Tensor:
            like, real = self._filler[name], rows.columns[_FIELD + name][span]
            array = np.empty((batch_size, *like.shape), like.dtype)
            array[: len(real)], array[len(real) :] = real, like
            return torch.from_numpy(array)

        spans = slices_of(sizes)
        return [Batch({name: tensor(name, span) for name in self._filler}) for span in spans]

    def items(self, rows: Rows) -> list[Any]:
        columns = {name: rows.columns[_FIELD + name] for name in self._filler}
        return [
            {name: torch.from_numpy(np.array(column[row])) for name, column in columns.items()}
            for row in range(len(rows))
        ]

    def stack(self, items: list[Any]) -> Batch:
        batch = Batch({name: torch.stack([item[name] for item in items]) for name in self._filler})
        batch["num_items_in_batch"] = torch.tensor(float(max(1, sum(map(_targets, items)))))
        return batch


def _checked_filler(filler: Any, title: str) -> Arrays:
    if not isinstance(filler, Mapping) or "input_ids" not in filler:
        raise ValueError(f"{title} must be a dict of arrays, one of them input_ids.")
    arrays = {}
    for name in sorted(filler):
        if name in ("num_items_in_batch", "source_ids"):
            raise ValueError(f"{title} has {name}, which the loader adds. Choose another name.")
        try:
            # By way of torch, Python's floats become float32.
            arrays[name] = torch.as_tensor(filler[name]).numpy().copy()
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{title}[{name!r}] must be numbers of a dtype that NumPy and torch share: {error}"
            ) from error
    if arrays["input_ids"].dtype.kind not in "iu" or not arrays["input_ids"].size:
        raise ValueError(f"{title}['input_ids'] must be at least one whole number.")
    if "labels" in arrays and _targets(arrays):
        raise ValueError(f"{title}['labels'] must all be {IGNORE_INDEX}, or filler is trained.")
    return arrays


def _targets(row: UserRow) -> int:
    return int((row["labels"] != IGNORE_INDEX).sum()) if "labels" in row else 1


def _tokens(row: Arrays) -> int:
    ids, mask = row["input_ids"], row.get("attention_mask")
    return ids.size if mask is None or mask.shape != ids.shape else int(np.count_nonzero(mask))


def _checksum(row: Arrays) -> int:
    """Of whole numbers only, since floats may be rounded otherwise on another machine."""
    return (
        zlib.crc32(b"".join(each.tobytes() for each in row.values() if each.dtype.kind != "f")) >> 1
    )
