"""The Hugging Face Trainer."""

from collections.abc import Iterator
from typing import Any

import torch

from chunkdata.common.arrays import IGNORE_INDEX
from chunkdata.common.checks import require
from chunkdata.errors import ChunkDataError
from chunkdata.integrations.feeding import (
    Feed,
    check_loader,
    check_ranks,
    first_epoch,
    follow_accumulation,
    missing_position,
    unfinished_epoch,
)
from chunkdata.loading.loader import ChunkLoader
from chunkdata.tasks.batch import Batch

require("accelerate", "transformers", "ChunkTrainer")
require("transformers", "transformers", "ChunkTrainer")
from transformers import Trainer, TrainerCallback, TrainingArguments  # noqa: E402
from transformers.trainer_callback import ExportableState  # noqa: E402

__all__ = ["ChunkTrainer"]


class ChunkTrainer(Trainer):
    """A `Trainer` whose `train_dataset` and `eval_dataset` are ChunkLoaders.

    Checkpoints hold the loader's position. For another subclass of Trainer, put this one first:
    `class Mine(ChunkTrainer, Other)`.

    Args:
        force_override_state_dict: Resume from a checkpoint of other data or settings.
    """

    model: Any
    train_dataset: Any
    eval_dataset: Any

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *,
        train_dataset: ChunkLoader | None = None,
        eval_dataset: Any = None,
        force_override_state_dict: bool = False,
        **options: Any,
    ) -> None:
        if args is None:
            raise ValueError("ChunkTrainer needs args, such as TrainingArguments(max_steps=1000).")
        if options.get("data_collator"):
            raise ValueError("The loader makes the batches. Give it collate_fn, not data_collator.")
        if train_dataset is not None:
            check_loader("train_dataset", train_dataset)
            _fit_together(train_dataset, args)
        super().__init__(
            model=model,
            args=args,
            train_dataset=self._stand_in(train_dataset),
            eval_dataset=self._stand_in(eval_dataset),
            **options,
        )
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._loss_sums: torch.Tensor | None = None
        self._force = force_override_state_dict
        self.add_callback(ChunkLoaderPosition())

    def _stand_in(self, dataset: Any) -> Any:
        """What the parent's constructor is shown."""
        return dataset

    def get_train_dataloader(self) -> Any:
        check_loader("train_dataset", self.train_dataset)
        self._check_parallelism(self.train_dataset)
        feed = _TrainingFeed(self.train_dataset, self._training_inputs)
        feed.force = self._force
        return feed

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return self._evaluation_feed(chosen) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._evaluation_feed(test_dataset) or super().get_test_dataloader(test_dataset)

    def _evaluation_feed(self, loader: Any) -> Feed | None:
        if not isinstance(loader, ChunkLoader):
            return None
        if self.args.batch_eval_metrics:
            raise ValueError("batch_eval_metrics cannot see a ChunkLoader's end. Switch it off.")
        self._check_parallelism(loader)
        return Feed(loader, lambda loader: map(self._inputs, first_epoch(loader)))

    def _check_parallelism(self, loader: ChunkLoader) -> None:
        if self.args.n_gpu > 1 or self.get_cp_size() > 1 or self.get_sp_size() > 1:
            raise ChunkDataError(
                "DataParallel, context parallelism and sequence parallelism cut batches up, and "
                "packed documents could see each other. Use torchrun with one process for each "
                "GPU, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        check_ranks(loader, self.args.world_size // self.get_tp_size())

    def _training_inputs(self, loader: ChunkLoader) -> Iterator[Any]:
        # Trainer would take one more step when it resumes a finished run.
        if self.state.global_step >= self.state.max_steps:
            return
        if self.state.global_step and loader.step:
            # A callback may have ended Trainer's epoch early. The loader's must not start over.
            loader.load_state_dict(loader.state_dict())
        yield from map(self._inputs, unfinished_epoch(loader))

    def _inputs(self, batch: Any) -> Any:
        if isinstance(batch, list) and not batch:
            raise ChunkDataError(
                "The epoch's last step has no sample for this rank, and Trainer cannot take an "
                "empty batch. Give the loader a task, or drop_last=True."
            )
        if not isinstance(batch, Batch) or "labels" not in batch:
            return batch
        inputs = batch.for_model(self.model)
        if not self.args.remove_unused_columns:
            inputs = dict(batch) | inputs
        # Trainer counts the same targets by itself, in the unit that its own scaling expects.
        del inputs["num_items_in_batch"]
        return inputs

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Reports the loss per target. Trainer's mean of batches would count filler rows."""
        ours = isinstance(dataloader, Feed) and dataloader.loader.collate_fn is None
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
        result = super().prediction_step(model, inputs, *args, **options)
        # Only a task's rows are known to have a label for each token.
        counted = self._loss_sums is not None and {"labels", "use_cache"} <= inputs.keys()
        targets = int((inputs["labels"] != IGNORE_INDEX).sum()) if counted else 0
        if targets and result[0] is not None and self._loss_sums is not None:
            self._loss_sums += torch.tensor([result[0].item() * targets, targets])
        return result

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        # With None, an evaluation batch's loss is the mean over its own targets.
        if self._loss_sums is not None:
            return None
        return super()._get_num_items_in_batch(batch_samples, device)


def _fit_together(loader: ChunkLoader, args: TrainingArguments) -> None:
    if args.max_steps <= 0:
        raise ValueError(
            "A ChunkLoader has no length, so set max_steps. An epoch has loader.estimate_steps() "
            "batches; divide that by gradient_accumulation_steps."
        )
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size cannot change the loader's batch_size. Unset it.")
    size = args.per_device_train_batch_size
    if size not in (loader.batch_size, TrainingArguments.per_device_train_batch_size):
        raise ValueError(
            f"The loader has batch_size={loader.batch_size} but the trainer has "
            f"per_device_train_batch_size={size}. Set only the loader's."
        )
    follow_accumulation(loader, args.gradient_accumulation_steps, "gradient_accumulation_steps")
    args.per_device_train_batch_size = loader.batch_size
    # The loader goes to its position by itself.
    args.ignore_data_skip = True


class _TrainingFeed(Feed):
    # Here and not in the callback, which Trainer may rebuild from the checkpoint.
    force = False


class ChunkLoaderPosition(TrainerCallback, ExportableState):
    """Keeps the position in trainer_state.json, under this class's name."""

    position: dict[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"position": self.position}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        name, feed = type(self).__name__, objects["train_dataloader"]
        if name not in state.stateful_callbacks and not feed.force:
            raise missing_position()
        saved = state.stateful_callbacks.setdefault(name, self.state())
        if position := saved["attributes"]["position"]:
            feed.loader.load_state_dict(position, force_override_state_dict=feed.force)
        self.position = feed.loader.state_dict()

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        # Not when saving: a checkpoint on a signal may come after the next batches were fetched.
        loader = objects["train_dataloader"].loader
        self.position = loader.state_dict()
        state.epoch = loader.epoch + loader.progress
