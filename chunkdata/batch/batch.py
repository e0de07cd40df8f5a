"""The batch, and its way into a model."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.fields import WEIGHTS
from chunkdata.batch.showing import Shown, describe_rows
from chunkdata.batch.weights import UNWEIGHED, of_next_tokens, router_loss, targets_of, weighted_sum
from chunkdata.errors import ChunkDataError
from chunkdata.images.blank import blank_image_for
from chunkdata.images.processor import Handle
from chunkdata.images.reference import Placed
from chunkdata.models.causal_loss import mend_loss
from chunkdata.models.forms import Form, arrange, move, segment_bounds
from chunkdata.models.image_forms import arrange_images
from chunkdata.models.image_isolation import image_form_for, refuse_blind
from chunkdata.models.inspecting import core_of, is_vouched_for
from chunkdata.models.isolation import form_for
from chunkdata.processes import process_group_started

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_MODEL_INPUTS = "input_ids", "labels", "shift_labels", "position_ids", "attention_mask"
_Batch = TypeVar("_Batch", bound="Batch")
_COUNT = "num_items_in_batch"
_BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
# A model reads these in Python, which would wait for a GPU.
_ON_HOST = "use_cache", "max_length_q", "max_length_k"

_FLEX_BLOCK = 128


class _Lent(threading.local):
    """The keys that the last call of `items()` gave out, by their ids, and that batch."""

    keys: Mapping[int, str] = {}
    batch: "weakref.ref[Batch]"


# DDP, FSDP and Lightning move or cast a batch's `items()`, and fill a new batch with them. Only
# the keys pass unchanged, so `items()` gives out copies of them, by which the new batch knows its
# source. FSDP makes a plain dict of any dict but an OrderedDict.
_lent = _Lent()
_put: Any = OrderedDict.__setitem__


class Batch(OrderedDict[str, torch.Tensor]):
    """A dict of tensors. Attributes hold what is not needed for training, such as `origins`."""

    # For each row, where each of its documents came from. Needs `track_origins=True`.
    origins: list[list[Any]] | None = None
    images: Sequence[Placed] = ()  # in the order of their tokens
    image_keys: Sequence[str] = ()  # of the tensors that the processor has made for them
    skipped: Sequence[str] = ()  # for each sample that trains nothing, its image's fault
    handle: Handle | None = None  # of the processor, if a task has one
    # By name, a tensor of this batch and the one that it was moved or cut from.
    _sources: Mapping[str, tuple[torch.Tensor, torch.Tensor]] = {}
    _is_shard = False

    if not TYPE_CHECKING:
        # These give a plain dict, where OrderedDict's would give a batch with no attributes.
        copy, __or__, __ror__, __repr__ = dict.copy, dict.__or__, dict.__ror__, dict.__repr__

    def __init__(self, items: Any = (), /, **tensors: torch.Tensor) -> None:
        self.update(dict(items, **tensors))

    @classmethod
    def of_new(cls: type[_Batch], tensors: dict[str, torch.Tensor]) -> _Batch:
        """For keys that no batch has lent. The loader makes one a step, and this is quicker."""
        batch = cls.__new__(cls)
        for name in tensors:
            _put(batch, name, tensors[name])
        return batch

    def __setitem__(self, name: str, tensor: torch.Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling() and id(name) in _lent.keys:
            tensor = self._inherit(name, tensor)
        super().__setitem__(name, tensor)

    def items(self) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return [(name, self[name]) for name in self.keys()]  # torch 2.6 cannot trace more.
        copies = {_copy_of(name): tensor for name, tensor in super().items()}
        _lent.keys = {id(a): a for a, b in zip(copies, self, strict=True) if a is not b}
        _lent.batch = weakref.ref(self)
        return copies.items()

    def _inherit(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Take over from the batch that lent this key, and give the tensor to store."""
        source = _lent.batch()
        if source is None or source is self or name not in source:
            return tensor
        if not self and not self.__dict__:
            self.__dict__.update(source.__dict__)
        if not (torch.is_tensor(tensor) and torch.is_tensor(before := source[name])):
            return tensor
        if name in (_COUNT, WEIGHTS, "shift_weights") and tensor.itemsize < 4:
            return before.to(tensor.device)  # float16 overflows, and bfloat16 rounds.
        if name == "position_ids" and self._is_shard and tensor.shape == before.shape:
            # The bounds are those of the whole rows, which a shard's own positions do not tell.
            self._sources = {**self._sources, name: (tensor, source._source(name))}
        return tensor

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        distinct = {id(tensor): tensor for tensor in self.values()}  # Some have two names.
        results = {key: function(tensor) for key, tensor in distinct.items()}
        mapped = type(self)({name: results[id(self[name])] for name in self})
        mapped.__dict__.update(self.__dict__)
        return mapped

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """The batch on `device`, with its attributes."""
        moved = self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        for name in _ON_HOST:
            if name in self:
                moved[name] = self[name]
        return moved._made_from(self)

    def pin_memory(self) -> "Batch":
        return self.map(torch.Tensor.pin_memory)._made_from(self)

    def _made_from(self, other: "Batch") -> "Batch":
        names = self.keys() & {"position_ids", _COUNT}
        self._sources = {name: (self[name], other._source(name)) for name in names}
        return self

    def _source(self, name: str) -> torch.Tensor:
        """The tensor as the loader gave it: whole, and readable without waiting for a GPU."""
        own, source = self._sources.get(name, (None, self[name]))
        return source if own is self[name] else self[name]

    def for_model(self, model: torch.nn.Module) -> dict[str, Any]:
        """Keyword arguments for a transformers model, wrapped or not, that keep documents apart."""
        if WEIGHTS in self:
            raise ChunkDataError(UNWEIGHED)
        names = *_MODEL_INPUTS, *self.image_keys
        inputs: dict[str, Any] = {name: self[name] for name in names if name in self}
        if "attention_mask" in self and not self._is_shard:
            # Some attention kernels fail on a filler row with nothing to attend to.
            mask = self["attention_mask"]
            inputs["attention_mask"] = mask | ~mask.any(1, keepdim=True)
        device = next(model.parameters(), self["input_ids"]).device
        if device.type != "meta":
            inputs = {name: move(tensor, device) for name, tensor in inputs.items()}
        if "labels" in self and mend_loss(model):
            inputs.setdefault("shift_labels", _shifted(inputs["labels"]))
        if "labels" in self and _COUNT in self:
            # Not a tensor, which FSDP, DeepSpeed and Fabric would cast to half precision.
            inputs[_COUNT] = float(self._source(_COUNT))
        if self.images:
            inputs = _untraced(self._with_images)(inputs, model)
        elif "position_ids" in self and "attention_mask" not in self:
            form = _untraced(form_for)(model, self["input_ids"].shape[-1])
            if self._is_shard and Form.ONE_ROW in form:
                raise ChunkDataError(
                    "This model keeps packed documents apart only in a batch of one whole row, "
                    "which a shard is not. Train it without context parallelism."
                )
            inputs = arrange(inputs, form, self._source("position_ids"))
        if self._is_shard and not is_vouched_for(model):
            raise ChunkDataError(
                "This is a shard of a batch, so the model's attention must reach the other ranks' "
                "columns and keep documents apart there, as transformers' own does not. If it "
                "does, set model.isolates_documents = True."
            )
        if self.handle and not self.images and process_group_started():
            inputs |= _untraced(blank_image_for)(model, self.handle, inputs["input_ids"].device)
        # With a cache, transformers no longer looks for packed documents.
        return inputs | {"use_cache": False}

    def weighted_loss(self, model: torch.nn.Module) -> torch.Tensor:
        """For a task that is `weighted`: runs the model, and gives this batch's share of the loss.

        That is the targets' cross-entropy times their weights, over `num_items_in_batch`. A
        router's loss is added as the model itself adds it.
        """
        plain = self.map(lambda tensor: tensor)
        if (weights := plain.pop(WEIGHTS, None)) is None:
            raise ValueError("This batch has no target_weights. Give its task weighted=True.")
        if "shift_ids" in self:
            targets = self["shift_ids"], self["shift_weights"]
        else:
            targets = of_next_tokens(self["input_ids"]), of_next_tokens(weights)
        output = model(**plain.for_model(model))
        logits = output if torch.is_tensor(output) else output["logits"]
        loss = weighted_sum(logits, *targets) / float(self._source(_COUNT))
        return loss + router_loss(model, output, loss.device)

    def _with_images(self, inputs: dict[str, Any], model: torch.nn.Module) -> dict[str, Any]:
        if self.handle is None:
            raise ChunkDataError(
                "This batch has images, but not their pixels. Take batches from a ChunkLoader, or "
                "from the task's collate."
            )
        refuse_blind(model, self.image_keys)
        if "attention_mask" in self:
            return inputs
        form = image_form_for(model, self["input_ids"].shape[-1], self.handle.processor)
        positions = self._source("position_ids")
        return arrange_images(inputs, form, core_of(model), positions, self.images)

    def train_nothing_of(self, row: int, column: int) -> None:
        """Takes the targets from the sample that has this token."""
        own = self["segment_ids"][row] == self["segment_ids"][row, column]
        for name, nothing in (("labels", IGNORE_INDEX), (WEIGHTS, 0)):
            if name in self:
                self[name][row, own] = nothing

    def varlen_arguments(self) -> dict[str, Any]:
        """Segment bounds over the flattened batch, named as transformers names them."""
        return segment_bounds(self._source("position_ids"), self["position_ids"].device)

    def additive_mask(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """`[batch, 1, length, length]`: 0 where a query may see a key, else the lowest value."""
        segments = self["segment_ids"]
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        mask = torch.zeros(visible.shape, dtype=dtype, device=segments.device)
        return mask.masked_fill_(~visible, torch.finfo(dtype).min)[:, None]

    def flex_mask(self) -> "BlockMask":
        """The same mask for `flex_attention`, made from the ends of its blocks alone."""
        from torch.nn.attention.flex_attention import BlockMask

        segments = self["segment_ids"]
        length = segments.shape[1]

        def visible(row: Any, head: Any, query: Any, key: Any) -> Any:
            return (query >= key) & (segments[row, query] == segments[row, key])

        def listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            marks = blocks[:, None].int()
            return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()

        # A segment is one stretch of its row. Queries go down these tables, and keys across.
        starts = torch.arange(0, length, _FLEX_BLOCK, device=segments.device)
        ends = starts + _FLEX_BLOCK
        first, last = segments[:, starts], segments[:, ends.clamp(max=length) - 1]
        some = (first[:, :, None] == last[:, None]).tril(-1) | (starts[:, None] == starts)
        full = (last[:, :, None] == first[:, None]).tril(-1) & (ends <= length)[:, None]
        return BlockMask.from_kv_blocks(
            *listed(some & ~full), *listed(full), _FLEX_BLOCK, visible, (length, length)
        )

    def shard_sequence(self, rank: int, size: int, *, balanced: bool = False) -> "Batch":
        """This rank's columns, for context parallelism over `size` ranks.

        `shift_labels` holds each column's next token and is made before the cut, so no target is
        lost. `balanced` takes part `rank` of `2 * size` and its mirror, to even out the attention.
        """
        shape, parts = self["input_ids"].shape, size * (1 + balanced)
        if not 0 <= rank < size:
            raise ValueError(f"rank must be at least 0 and below size={size}, not {rank}.")
        if self._is_shard:
            raise ValueError("This batch is a shard already. Cut the whole batch, once.")
        if self.images:
            raise ChunkDataError(
                "A batch with images cannot be cut into columns, since a model needs all tokens of "
                "an image together. Train it without context parallelism."
            )
        if shape[1] % parts:
            raise ValueError(
                f"Rows of {shape[1]} tokens do not divide into {parts} equal parts. Make seq_len, "
                f"and with pack=False also pad_to_multiple_of, a multiple of {parts}."
            )
        chosen = (rank, parts - 1 - rank) if balanced else (rank,)

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.shape[:2] != shape:
                return tensor
            return torch.cat([tensor.chunk(parts, 1)[part] for part in chosen], 1)

        tensors = {name: self[name] for name in self if name not in _BOUNDS}
        if WEIGHTS in self:
            tensors["shift_ids"] = of_next_tokens(self["input_ids"])
            tensors["shift_weights"] = of_next_tokens(self[WEIGHTS])
        else:
            tensors["shift_labels"] = _shifted(targets_of(self))
        # Not of this batch's own class, whose methods take whole rows.
        shard = Batch(tensors).map(cut)
        shard.origins, shard._is_shard = self.origins, size > 1
        return shard._made_from(self)

    def show(self, tokenizer: Any) -> Shown:
        """Prints the rows as text with the targets marked, or displays them in a notebook."""
        rows = describe_rows(self, tokenizer)
        for row, origins in zip(rows, self.origins or (), strict=False):
            if len(origins) == len(row["documents"]):
                for document, origin in zip(row["documents"], origins, strict=True):
                    document["origin"] = origin
        shown = Shown(rows, images=self.images)
        shown.display()
        return shown


def _copy_of(name: Any) -> Any:
    """An equal string that is another object. Python shares those of one character."""
    return f"{name} "[:-1] if type(name) is str else name


def _shifted(labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)


def _untraced(function: Callable[..., Any]) -> Any:
    """The compiler must not trace a look at the model, let alone a probe."""
    compiler: Any = torch.compiler
    return compiler.disable(function) if compiler.is_compiling() else function
