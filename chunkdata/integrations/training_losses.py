"""A mixture's training loss by source, from what a model returns while a trainer runs it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeGuard

import torch
from torch.nn.functional import cross_entropy, pad

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import WEIGHTS
from chunkdata.batch.weights import labels_of
from chunkdata.integrations.link import tell
from chunkdata.integrations.sources import sources_of
from chunkdata.loader.loader import ChunkLoader
from chunkdata.loader.losses import LossBySource
from chunkdata.models.forms import move

# So many logits are scored at once, which takes 256 MiB.
_SCORED_LOGITS = 1 << 25
_NEEDED = frozenset({"labels", "segment_ids", "source_ids"})


class TrainingLosses:
    def __init__(self, loader: ChunkLoader) -> None:
        self.loader = loader
        self._losses = LossBySource(loader) if is_worth_logging(loader) else None
        self._has_told = False

    @contextmanager
    def watching(self, models: Iterable[torch.nn.Module], batch: object) -> Iterator[None]:
        """Counts the first output of these models that is trained, and that fits the batch."""
        losses = self._losses
        if losses is not None and isinstance(batch, Batch):
            # A copy in either case, since a training step may take keys out of its batch.
            batch = with_labels(batch) if WEIGHTS in batch else batch.map(lambda tensor: tensor)
        if losses is None or not isinstance(batch, Batch) or not batch.keys() >= _NEEDED:
            yield
            return
        is_counted = False

        def count(model: Any, arguments: Any, output: Any) -> None:
            nonlocal is_counted
            if torch.compiler.is_compiling() or is_counted:
                return
            if (token_losses := _token_losses(output, batch)) is not None:
                losses.update(batch, token_losses)
                is_counted = True

        with ExitStack() as hooks:
            for model in models:
                hooks.enter_context(model.register_forward_hook(count))
            yield
        if not is_counted and not self._has_told:
            self._has_told = True
            tell(
                "The loss by source is not logged, since the training step shows no logits of its "
                "batch. If you have each token's loss, give it to chunkdata.LossBySource."
            )

    def take(self) -> dict[str, float]:
        """What to log of the batches since the last call. All ranks call it."""
        if self._losses is None:
            return {}
        means = self._losses.compute()
        self._losses.reset()
        return {f"loss/{name}": mean for name, mean in means.items()}


def is_worth_logging(loader: ChunkLoader) -> bool:
    return len(sources_of(loader)) > 1 and loader.task is not None


def with_labels(batch: Mapping[str, Any]) -> Batch:
    """A batch that has weights, as it would be without them."""
    plain = batch.map(lambda tensor: tensor) if isinstance(batch, Batch) else Batch(batch)
    plain["labels"] = labels_of(plain["input_ids"], plain.pop(WEIGHTS))
    if "shift_ids" in plain:
        plain["shift_labels"] = labels_of(plain.pop("shift_ids"), plain.pop("shift_weights"))
    return plain


def _token_losses(output: Any, batch: Batch) -> torch.Tensor | None:
    if not isinstance(output, Mapping):
        return None
    is_shifted = "shift_labels" in batch
    labels = batch["shift_labels" if is_shifted else "labels"]
    shapes = tuple(labels.shape), (1, labels.numel())

    # TRL's fused head makes no logits, but gives these.
    if "label_mask" in output and _is_trained(scores := output.get("log_probs")):
        fits = (len(scores), scores.shape[-1] + (not is_shifted)) in shapes
        return -scores.detach() if fits else None

    if not _is_trained(logits := output.get("logits")) or logits.shape[:-1] not in shapes:
        return None
    targets = move(labels, logits.device).reshape(logits.shape[:-1])
    if not is_shifted:
        targets = pad(targets[:, 1:], (0, 1), value=IGNORE_INDEX)
    size = max(1, _SCORED_LOGITS // logits.shape[-1])
    parts = (torch.split(each.flatten(0, 1), size) for each in (logits.detach(), targets))
    found = [cross_entropy(a.float(), b, reduction="none") for a, b in zip(*parts, strict=True)]
    losses = torch.cat(found).view(targets.shape)
    return losses if is_shifted else losses[:, :-1]


def _is_trained(value: Any) -> TypeGuard[torch.Tensor]:
    """A teacher's output is not. A subclass, such as DTensor, may hold a part of the vocabulary."""
    return type(value) is torch.Tensor and value.requires_grad
