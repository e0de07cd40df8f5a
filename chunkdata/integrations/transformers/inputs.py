"""What a batch becomes on its way to `compute_loss`."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import WEIGHTS
from chunkdata.errors import ChunkDataError
from chunkdata.integrations.training_losses import with_labels
from chunkdata.loader.loader import ChunkLoader

# Beside what `for_model` gives, these would make a model fail, or reach its vision tower.
_FOR_A_PLAIN_CALL = (
    *("inputs_embeds", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)


class ModelInputs(dict[str, Any]):
    """A model's arguments, and the batch that they were made of."""

    batch: Mapping[str, Any] | None = None


class _Masks(dict[str, torch.Tensor]):
    """One for each kind of layer. Trainers count a batch's tokens as `attention_mask.sum()`."""

    def sum(self) -> torch.Tensor:
        mask = next(iter(self.values()))
        return torch.tensor(len(mask) * mask.shape[-1], device=mask.device)


def model_inputs(
    batch: Mapping[str, Any], model: Any, fields: Collection[str], keeps_unused: bool
) -> ModelInputs:
    """With the batch's `fields` and weights; and with its other keys too, if `keeps_unused`."""
    own = batch if isinstance(batch, Batch) else Batch(batch)
    if WEIGHTS in batch:
        own = with_labels(batch)
    inputs = own.for_model(model)
    if isinstance(masks := inputs.get("attention_mask"), dict):
        inputs["attention_mask"] = _Masks(masks)
    inputs |= _carried_inputs(batch, {*fields, WEIGHTS}, inputs["input_ids"].shape)
    if keeps_unused or not isinstance(batch, Batch):
        unwanted = _FOR_A_PLAIN_CALL if own.images else ()
        inputs = {name: batch[name] for name in batch if name not in unwanted} | inputs
    # Trainer counts the same targets by itself, in the unit that its own scaling expects.
    inputs.pop("num_items_in_batch", None)
    made = ModelInputs(inputs)
    made.batch = own if WEIGHTS in batch else batch
    return made


def _carried_inputs(
    batch: Mapping[str, torch.Tensor], names: Collection[str], shape: torch.Size
) -> dict[str, torch.Tensor]:
    """In the `shape` of the model's ids, which for some models are one row."""
    tensors = {name: batch[name] for name in names if name in batch}
    return {name: each.reshape(*shape, *each.shape[2:]) for name, each in tensors.items()}


def has_targets(inputs: Any) -> bool:
    """Only a task's rows, which came through `for_model`, are known to have a label a token."""
    return isinstance(inputs, Mapping) and "labels" in inputs and inputs.get("use_cache") is False


def has_weights(inputs: Any) -> bool:
    return has_targets(inputs) and WEIGHTS in inputs


def is_repacked(loader: ChunkLoader, batch: Any) -> bool:
    """Whether a `collate_fn` made this batch from packed rows, which have yet to be isolated."""
    packs = any(getattr(loader.task, name, False) for name in ("pack", "isolate_documents"))
    if not (packs and loader.collate_fn and isinstance(batch, Mapping) and "input_ids" in batch):
        return False
    mask = batch.get("attention_mask")
    if mask is not None and len(mask.shape) == 4:  # It says itself what a token may see.
        return False
    if mask is not None or "position_ids" not in batch:
        raise ChunkDataError(
            "The task packs several documents into a row, and with this collate_fn they would see "
            "each other. Keep the rows' position_ids and add no attention_mask; or pass pack=False "
            "to the task, or isolate_documents=False to Pretrain."
        )
    return True
