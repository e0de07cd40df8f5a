"""TRL's trainers whose loss is a plain mean over a batch's examples, such as pairs.

TRL's own loss runs on a batch's real examples, so all of its options work. Its mean is then weighed
by this batch's share of the step's examples.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from chunkdata.integrations.checks import check_loader
from chunkdata.integrations.sources import fields_of
from chunkdata.integrations.trl.base import RealRows, TrlTrainer
from chunkdata.loader.loader import ChunkLoader

_NO_PREDICTIONS = (
    "Ranks have different numbers of examples, whose logits Trainer cannot gather for predict or "
    "compute_metrics. evaluate() reports TRL's metrics."
)


class MeanTrainer(TrlTrainer):
    loss_is_scaled_for_ga: Any = True
    _task: ClassVar[type[Any]]
    _examples: ClassVar[str]  # what they are called
    _gathers_means = False
    _metrics: Any
    _counts: torch.Tensor  # of each rank's examples in the batch at hand

    def __init__(self, model: Any, args: Any = None, **options: Any) -> None:
        if options.get("compute_metrics"):
            raise ValueError(_NO_PREDICTIONS)
        super().__init__(model, args, **options)

    def _fit_together(self, loader: ChunkLoader, args: Any) -> None:
        self._check_task("train_dataset", loader)
        super()._fit_together(loader, args)

    def _evaluation_relay(self, loader: Any) -> Any:
        self._check_task("eval_dataset", loader)
        return super()._evaluation_relay(loader)

    def _check_task(self, name: str, loader: ChunkLoader) -> None:
        check_loader(name, loader)
        task = loader.task
        if not task or task.batch_type is not self._task.batch_type or loader.collate_fn:
            raise ValueError(
                f"{name} must give {self._examples}: make it with chunkdata.{self._task.__name__}"
                "(tokenizer, seq_len) as the task, and no collate_fn."
            )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        raise ValueError(_NO_PREDICTIONS)

    def _inputs(self, loader: ChunkLoader, batches: Iterator[Any]) -> Iterator[Any]:
        self._fields |= (names := fields_of(loader))
        for batch in batches:
            count, places = self._places(batch)
            inputs = self._example_inputs(batch, places)
            for name in names & batch.keys():
                if name in inputs or name == "examples":
                    raise ValueError(
                        f"The task's field {name!r} has the name of one of {type(self).__name__}'s "
                        "own inputs. Copy the column to another name in a transform."
                    )
                inputs[name] = batch[name].flatten(0, 1)[places]
                inputs[name][places < 0] = 0
            yield inputs | {"examples": count}

    def _places(self, batch: Any) -> tuple[int, torch.Tensor]:
        """The real examples, and for each row that TRL sees its tokens' places in the flattened
        batch, then -1. A rank with no example must still join in, so it gets a few of padding.
        """
        raise NotImplementedError

    def _example_inputs(self, batch: Any, places: torch.Tensor) -> dict[str, Any]:
        raise NotImplementedError

    def _targets_in(self, inputs: Any) -> int:
        return int(inputs["examples"])

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The step's examples for each process, since their gradients are averaged."""
        if self._loss_sums is not None:
            return None
        mine = torch.tensor([sum(map(self._targets_in, batch_samples))], device=device)
        return self.accelerator.gather(mine).float().mean()

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs = {name: each for name, each in inputs.items() if name not in self._fields}
        count, metrics = inputs.pop("examples"), self._metrics
        real = RealRows(self.accelerator, count, max(count, 1), means=self._gathers_means)
        self._counts, total = real.counts, int(real.counts.sum())
        logged = metrics["train" if self.model.training else "eval"]
        before = {name: len(values) for name, values in logged.items()}
        with self._gathering(real if total else self.accelerator):
            result = super().compute_loss(model, inputs, return_outputs)
        # TRL logs the plain mean of these lists, which is then one over examples, not batches.
        for name, values in list(logged.items()):
            values[before.get(name, 0) :] *= total
            if not values:
                del logged[name]
        if num_items_in_batch is None:
            return result
        share = count / num_items_in_batch if count else 0
        return (result[0] * share, result[1]) if return_outputs else result * share


def sequence_inputs(batch: Any, places: torch.Tensor) -> dict[str, Any]:
    """The tokens at these places, as TRL's collators lay them out."""
    mask = (places >= 0).long()
    ids, targets = (batch[name].flatten()[places] for name in ("input_ids", "completion_mask"))
    inputs = {"input_ids": ids * mask, "attention_mask": mask, "completion_mask": targets * mask}
    if not targets.any():  # The mean over no targets would be NaN, which no weight removes.
        inputs["completion_mask"][:, 1] = 1
    return inputs
