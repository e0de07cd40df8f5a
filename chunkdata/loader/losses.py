"""The loss of each source of a mixture."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.fields import WEIGHTS
from chunkdata.batch.weights import labels_of
from chunkdata.loader.loader import ChunkLoader, engine_of
from chunkdata.models.forms import move
from chunkdata.processes import process_group_started


class LossBySource:
    """The mean loss of a target, for each source of a loader, over all ranks.

    Args:
        group: The ranks that call `compute` together. By default the loader's; or all processes,
            if the batches are sequence shards, whose other columns lie outside the loader's group.
    """

    def __init__(self, loader: ChunkLoader, *, group: "dist.ProcessGroup | None" = None) -> None:
        if not isinstance(loader, ChunkLoader):
            raise ValueError(f"loader must be a ChunkLoader, not a {type(loader).__name__}.")
        engine = engine_of(loader)
        if engine.blend.join:
            raise ValueError("Each row of a ParallelDataset is of all its sources, not of one.")
        self._connection, self._group = engine.connection, group
        self._names = list(engine.blend.sources)
        self._has_shards = False
        self._sums: torch.Tensor | None = None  # [loss or targets, source], beside the losses

    def update(self, batch: Mapping[str, torch.Tensor], token_losses: torch.Tensor) -> None:
        """Add a batch's unreduced losses, without waiting for their device.

        They are `[B, T-1]`, for `labels[:, 1:]`; or for a shard `[B, T]`, for its `shift_labels`.
        They may be flat, or those of the batch as one row. What is no target may hold anything.
        """
        device = token_losses.device
        losses, labels = _aligned(batch, token_losses.detach())
        if len(self._names) > 1:
            sources = move(_sources_of(batch, len(labels)), device)
        else:
            sources = torch.zeros(1, dtype=torch.int64, device=device)
        wide = torch.float32 if device.type == "mps" else torch.float64  # It has no doubles.
        is_target = move(labels, device) != IGNORE_INDEX
        if not (is_shifted := _is_shifted(batch)):
            is_target[:, 0] = False
        cells = torch.stack([losses.where(is_target, 0), is_target])
        by_row = cells.view(2, len(sources), -1).sum(2, dtype=wide)
        # A product with zeros would spread one source's NaN to all.
        is_of = sources == torch.arange(len(self._names), device=device)[:, None]
        sums = by_row[:, None].where(is_of, 0).sum(2)
        self._sums = sums if self._sums is None else self._sums + sums
        self._has_shards |= getattr(batch, "_is_shard", is_shifted)

    def compute(self) -> dict[str, float]:
        """Of all batches since `reset`, for the sources that had targets. All ranks call it."""
        sums = torch.zeros(2, len(self._names), dtype=torch.float64)
        if self._sums is not None:
            sums += self._sums.cpu()
        _, ranks = self._connection.find_ranks()
        is_shared = self._group is not None or self._has_shards or ranks > 1
        if is_shared and process_group_started():
            group = self._group or (None if self._has_shards else self._connection.group)
            sums = sums.to(self._device_for(group))
            dist.all_reduce(sums, group=group)
        totals = zip(self._names, *sums.tolist(), strict=True)
        return {name: loss / targets for name, loss, targets in totals if targets}

    def reset(self) -> None:
        self._sums = None

    def _device_for(self, group: "dist.ProcessGroup | None") -> torch.device:
        """One that the group's backend takes."""
        kinds = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
        if "cpu" in kinds:
            return torch.device("cpu")
        if self._sums is not None and self._sums.device.type in kinds:
            return self._sums.device
        return torch.device(kinds[0])


def _is_shifted(batch: Mapping[str, torch.Tensor]) -> bool:
    return "shift_labels" in batch or "shift_ids" in batch


def _aligned(
    batch: Mapping[str, torch.Tensor], losses: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Losses and labels of one shape, with each loss in the place of the label that it is for."""
    name = "shift_labels" if _is_shifted(batch) else "labels"
    if WEIGHTS in batch and name not in batch:
        keys = ("shift_ids", "shift_weights") if _is_shifted(batch) else ("input_ids", WEIGHTS)
        batch = {name: labels_of(*(batch[key] for key in keys))}
    if name not in batch:
        raise ValueError(f"The batch has no labels to tell its targets by, only {list(batch)}.")
    labels, first = batch[name], int(name == "labels")
    for rows in (len(labels), 1):
        width = labels.numel() // rows - first
        if losses.shape in ((rows, width), (rows * width,)):
            padded = torch.nn.functional.pad(losses.reshape(rows, width), (first, 0))
            return padded, labels.reshape(rows, -1)
    targets = "labels[:, 1:]" if first else name
    raise ValueError(
        f"token_losses has the shape {list(losses.shape)}. It needs one loss for each of the "
        f"batch's {targets}, which are {[len(labels), labels.shape[-1] - first]}, as "
        'cross_entropy gives them with reduction="none".'
    )


def _sources_of(batch: Mapping[str, torch.Tensor], rows: int) -> torch.Tensor:
    if "source_ids" not in batch:
        raise ValueError(
            "The batch has no source_ids. Pass the loader's batch, not the result of "
            "for_model. With a collate_fn, add torch.tensor(loader.source_ids) under that key."
        )
    sources = batch["source_ids"].flatten()
    if rows not in (1, len(sources)) or batch["input_ids"].numel() % len(sources):
        raise ValueError(
            f"The batch has {len(sources)} source_ids for rows of the shape "
            f"{list(batch['input_ids'].shape)}. Keep one for each row, and keep the padding."
        )
    return sources
