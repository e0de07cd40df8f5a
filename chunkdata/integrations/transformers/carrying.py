"""Fields and weights under a Trainer, which knows only a model's arguments.

Fields stay among the inputs of `compute_loss`, and are taken off as the model is called. Weights
are scaled to a mean of 1 over an optimizer step's targets. So Trainer's own count of those is also
the sum of their weights, and all its scaling for ranks and accumulation holds as it is.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from chunkdata.batch.fields import WEIGHTS
from chunkdata.batch.weights import of_next_tokens, router_loss, weighted_sum

_FOR_ITS_OWN_LOSS = "labels", "shift_labels", "num_items_in_batch"


def carried_inputs(
    batch: Mapping[str, torch.Tensor], names: Collection[str], shape: torch.Size
) -> dict[str, torch.Tensor]:
    """In the `shape` of the model's ids, which for some models are one row."""
    tensors = {name: batch[name] for name in names if name in batch}
    return {name: each.reshape(*shape, *each.shape[2:]) for name, each in tensors.items()}


def scale_weights(step: list[Any], accelerator: Any) -> None:
    """For the inputs of an optimizer step's batches. All ranks call it."""
    sums = [[each[WEIGHTS].count_nonzero(), each[WEIGHTS].sum()] for each in step]
    mine = torch.tensor(sums, dtype=torch.float32, device=accelerator.device).sum(0, keepdim=True)
    targets, weight = accelerator.gather(mine).sum(0).tolist()
    for inputs in step if targets else ():
        inputs[WEIGHTS] = inputs[WEIGHTS] * (targets / weight)


@contextmanager
def withholding(model: Any, names: Collection[str]) -> Iterator[None]:
    def without(module: Any, args: Any, inputs: dict[str, Any]) -> Any:
        return args, {name: each for name, each in inputs.items() if name not in names}

    with model.register_forward_pre_hook(without, with_kwargs=True):
        yield


@contextmanager
def weighing(model: Any, weights: torch.Tensor) -> Iterator[None]:
    """The model's loss weighs its targets."""
    taken: dict[str, Any] = {}

    def before(module: Any, args: Any, inputs: dict[str, Any]) -> Any:
        taken.clear()
        taken.update(inputs)
        own = () if inputs.get("fused_lm_head") else _FOR_ITS_OWN_LOSS
        return args, {name: each for name, each in inputs.items() if name not in (WEIGHTS, *own)}

    def after(module: Any, args: Any, output: Any) -> None:
        if taken.get("fused_lm_head"):  # TRL's head gives each target's score, and no logits.
            scores = output["log_probs"][:, 1 - weights.shape[1] :]
            output["log_probs"] = scores * weights[:, 1:].to(scores.device)
        elif "labels" in taken:
            count = taken.get("num_items_in_batch", weights.count_nonzero())
            logits = output["logits"][:, -weights.shape[1] :]  # Prompt tuning puts more in front.
            total = weighted_sum(logits, *map(of_next_tokens, (taken["labels"], weights)))
            loss = total / torch.as_tensor(count).to(total).clamp(min=1)
            output["loss"] = loss + router_loss(module, output, total.device)

    with (
        model.register_forward_pre_hook(before, with_kwargs=True),
        model.register_forward_hook(after),
    ):
        yield
