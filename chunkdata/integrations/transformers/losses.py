"""A loss for each target: in the gradient, in an evaluation, and in the log of a mixture.

Fields stay among the inputs of `compute_loss`, and are taken off as the model is called. Weights
are scaled to a mean of 1 over an optimizer step's targets. So Trainer's own count of those is also
the sum of their weights, and all its scaling for ranks and accumulation holds as it is.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import Trainer

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.fields import WEIGHTS
from chunkdata.batch.weights import of_next_tokens, router_loss, weighted_sum
from chunkdata.integrations.link import Relay
from chunkdata.integrations.training_losses import TrainingLosses
from chunkdata.integrations.transformers.inputs import ModelInputs, has_targets, has_weights

_FOR_ITS_OWN_LOSS = "labels", "shift_labels", "num_items_in_batch"


class PerTargetTrainer(Trainer):
    """The base of `ChunkTrainer`. Batches count by their targets, so filler counts for nothing."""

    model: Any
    _fields: frozenset[str] = frozenset()  # of the loaders that have been read
    _by_source: TrainingLosses | None = None
    _mean_targets: float | None = None  # of this step's batches, where Trainer averages over them
    _loss_sums: torch.Tensor | None = None  # of the evaluation at hand: the loss, and its weight

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and has_weights(batches[0]):
            _scale_weights(batches, self.accelerator)
        self._mean_targets = None
        # Trainer then divides by the batches, if its release knows that attribute.
        says_so = hasattr(Trainer, "loss_is_scaled_for_ga") and self.loss_is_scaled_for_ga is False
        averages = count is None or says_so
        if averages and batches and has_targets(batches[0]):
            mine = torch.tensor([sum(map(self._targets_in, batches))], device=device)
            self._mean_targets = self.accelerator.gather(mine).float().mean().item() / len(batches)
        return batches, count

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        with ExitStack() as hooks:
            if self._fields and self.args.remove_unused_columns:
                hooks.enter_context(_withholding(model, self._fields))
            if has_weights(inputs):
                hooks.enter_context(_weighing(model, inputs[WEIGHTS]))
            return self._scaled_loss(model, inputs, return_outputs, num_items_in_batch)

    def _scaled_loss(
        self, model: Any, inputs: Any, return_outputs: bool, num_items_in_batch: Any
    ) -> Any:
        """Each batch's mean loss, weighed by its targets.

        That is right also for a model that takes no count of targets, or takes and ignores it.
        """
        args, count = self.args, num_items_in_batch
        is_counted = self._mean_targets is None
        is_right = is_counted and (count is None or self._heeds_count())
        if is_right or not (self.model.training and has_targets(inputs)):
            return super().compute_loss(model, inputs, return_outputs, count)
        targets, across = self._targets_in(inputs), args.average_tokens_across_devices
        # With its own count, a batch's loss is a mean whether or not the count is used.
        own = torch.tensor(max(targets, 1), device=args.device) if is_counted else None
        args.average_tokens_across_devices = False
        try:
            result: Any = super().compute_loss(model, inputs, return_outputs, own)
        finally:
            args.average_tokens_across_devices = across
        ranks = args.world_size // self.get_tp_size() if across else 1
        whole = count / ranks if self._mean_targets is None else self._mean_targets
        loss = result[0] if return_outputs else result
        # The mean over no targets is NaN, which no weight removes.
        loss = loss * (targets / whole) if targets else loss.nan_to_num() * 0
        return (loss, result[1]) if return_outputs else loss

    def _heeds_count(self) -> bool:
        """Whether the loss is known to be divided by `num_items_in_batch`."""
        return bool(self.compute_loss_func or getattr(self, "loss_is_scaled_for_ga", None))

    def _targets_in(self, inputs: Any) -> int:
        """What a batch's own loss is the mean over, or 0 if that is unknown."""
        return int((inputs["labels"] != IGNORE_INDEX).sum()) if has_targets(inputs) else 0

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        # With None, an evaluation batch's loss is the mean over its own targets.
        if self._loss_sums is not None:
            return None
        return super()._get_num_items_in_batch(batch_samples, device)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Under DeepSpeed, Trainer would round fields and weights to the model's precision."""
        prepared = super()._prepare_inputs(inputs)
        for name in inputs.keys() & {*self._fields, WEIGHTS} if isinstance(inputs, dict) else ():
            if torch.is_tensor(inputs[name]) and prepared[name].dtype != inputs[name].dtype:
                prepared[name] = inputs[name].to(self.args.device)
        return prepared

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if self._by_source is None or not isinstance(inputs, ModelInputs):
            return super().training_step(model, inputs, *args, **options)
        with self._by_source.watching([model], inputs.batch):
            return super().training_step(model, inputs, *args, **options)

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        # Only Trainer's own call is sure to be made on all ranks.
        if self._by_source and self.control.should_log and "loss" in logs:
            logs.update(self._by_source.take())
        super().log(logs, *args, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Reports the loss per target. Trainer's mean of batches would count filler rows."""
        ours = isinstance(dataloader, Relay) and dataloader.loader.collate_fn is None
        self._loss_sums = sums = torch.zeros(2, dtype=torch.float64) if ours else None
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self._loss_sums = None
        if sums is not None and output.metrics is not None:
            loss, targets = self.accelerator.reduce(sums.float().to(self.args.device), "sum")
            if targets:
                output.metrics[f"{metric_key_prefix}_loss"] = (loss / targets).item()
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        sums = self._loss_sums
        weight: float = 0 if sums is None else self._targets_in(inputs)
        if weight and has_weights(inputs):
            # To a mean of 1, as in training, since a loss may have terms that they do not weigh.
            targets, weight = weight, float(inputs[WEIGHTS].sum())
            inputs[WEIGHTS] = inputs[WEIGHTS] * (targets / weight)
        result = super().prediction_step(model, inputs, *args, **options)
        if sums is not None and result[0] is not None and weight:
            sums += torch.tensor([result[0].item() * weight, weight])
        return result


def _scale_weights(step: list[Any], accelerator: Any) -> None:
    """For the inputs of an optimizer step's batches. All ranks call it."""
    sums = [[each[WEIGHTS].count_nonzero(), each[WEIGHTS].sum()] for each in step]
    mine = torch.tensor(sums, dtype=torch.float32, device=accelerator.device).sum(0, keepdim=True)
    targets, weight = accelerator.gather(mine).sum(0).tolist()
    for inputs in step if targets else ():
        inputs[WEIGHTS] = inputs[WEIGHTS] * (targets / weight)


@contextmanager
def _withholding(model: Any, names: Collection[str]) -> Iterator[None]:
    def without(module: Any, args: Any, inputs: dict[str, Any]) -> Any:
        return args, {name: each for name, each in inputs.items() if name not in names}

    with model.register_forward_pre_hook(without, with_kwargs=True):
        yield


@contextmanager
def _weighing(model: Any, weights: torch.Tensor) -> Iterator[None]:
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
