"""The Hugging Face Trainer."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

import torch

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import WEIGHTS
from chunkdata.errors import ChunkDataError, require, warn
from chunkdata.integrations.accumulation import EndOfStep, StepSize
from chunkdata.integrations.carrying import (
    carried_inputs,
    scale_weights,
    weighing,
    with_labels,
    withholding,
)
from chunkdata.integrations.feeding import (
    Feed,
    Position,
    check_loader,
    check_ranks,
    fields_of,
    first_epoch,
    follow_accumulation,
    refuse_trained_files,
    unfinished_epoch,
)
from chunkdata.integrations.hooks import check_hooks, release_of
from chunkdata.integrations.trainer_arguments import (
    end_with_phases,
    follow_batch_size,
    follow_epochs,
    is_set,
    warn_of_unused,
)
from chunkdata.integrations.training_losses import TrainingLosses
from chunkdata.loader.adapting import has_phases, phase_steps_left
from chunkdata.loader.loader import ChunkLoader

require("accelerate", "transformers", "ChunkTrainer")
require("transformers", "transformers", "ChunkTrainer")
from transformers import Trainer, TrainerState, TrainingArguments  # noqa: E402
from transformers.trainer import TRAINER_STATE_NAME  # noqa: E402
from transformers.trainer_utils import get_last_checkpoint  # noqa: E402

from chunkdata.integrations.trainer_state import ChunkLoaderPosition, Course  # noqa: E402

__all__ = ["ChunkTrainer"]

_HOOKS = "_get_num_items_in_batch", "_run_epoch", "get_batch_samples", "set_initial_training_values"
# A trainer that has one of these makes or orders its batches itself.
_DATA_METHODS = "_prepare_dataset", "get_train_dataloader", "_get_dataloader", "_get_train_sampler"
# Beside what `for_model` gives, these would make a model fail, or reach its vision tower.
_FOR_A_PLAIN_CALL = (
    *("inputs_embeds", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)


class ChunkTrainer(Trainer):
    """A `Trainer` whose `train_dataset` and `eval_dataset` are ChunkLoaders.

    Checkpoints hold the loader's position. For another subclass of Trainer that leaves the batches
    to Trainer, put this one first: `class Mine(ChunkTrainer, Other)`.

    Args:
        force_override_state_dict: Resume from a checkpoint of other data or settings.
        adapt: Resume with changed files or `seq_len`, without losing the place.
    """

    model: Any
    train_dataset: Any
    eval_dataset: Any
    _step_end: EndOfStep | None = None
    _by_source: TrainingLosses | None = None
    _fields: frozenset[str] = frozenset()  # of the loaders that have been read

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *,
        train_dataset: ChunkLoader | None = None,
        eval_dataset: Any = None,
        force_override_state_dict: bool = False,
        adapt: bool = False,
        **options: Any,
    ) -> None:
        check_hooks(Trainer, *_HOOKS)
        self._check_bases()
        if args is None:
            raise ValueError(f"{type(self).__name__} needs args, such as TrainingArguments().")
        if options.get("data_collator"):
            raise ValueError("The loader makes the batches. Give it collate_fn, not data_collator.")
        if train_dataset is not None:
            check_loader("train_dataset", train_dataset)
            refuse_trained_files(train_dataset, eval_dataset)
            if args.auto_find_batch_size:
                raise ValueError("auto_find_batch_size cannot change a loader's batches. Unset it.")
            self._fit_together(train_dataset, args)
            warn_of_unused(train_dataset, args)
            self._warn_of_unread(fields_of(train_dataset), args)
            args.ignore_data_skip = True  # The loader goes to its position by itself.
        super().__init__(
            model=model,
            args=args,
            train_dataset=None if train_dataset is None else self._stand_in(train_dataset, args),
            eval_dataset=None if eval_dataset is None else self._stand_in(eval_dataset, args),
            **options,
        )
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._loss_sums: torch.Tensor | None = None
        self._mean_targets: float | None = None
        self._load_options = force_override_state_dict, adapt
        self._course: Course | None = None
        self.add_callback(ChunkLoaderPosition())

    def _check_bases(self) -> None:
        classes = type(self).__mro__
        before = classes[: classes.index(ChunkTrainer)]
        for other in (each for each in classes if not issubclass(each, ChunkTrainer)):
            if other is Trainer or not issubclass(other, Trainer):
                continue
            if other.__module__.startswith("trl."):
                raise TypeError(
                    f"ChunkTrainer cannot feed TRL's {other.__name__}, which makes its batches "
                    "itself. Use the adapter for it, if chunkdata.integrations.trl has one."
                )
            if other in before:
                raise TypeError(
                    f"{other.__name__} comes before ChunkTrainer among the bases, and would pass "
                    f"over the loader. Write class {classes[0].__name__}(ChunkTrainer, "
                    f"{other.__name__})."
                )
            for name in vars(other).keys() & _DATA_METHODS:
                if not any(name in vars(each) for each in before):
                    raise TypeError(
                        f"{other.__name__}.{name} would have no effect, since the loader makes the "
                        f"batches. Move its work to the loader's task or transform, and say so by "
                        f"defining {name} in {classes[0].__name__}."
                    )

    def _fit_together(self, loader: ChunkLoader, args: Any) -> None:
        follow_batch_size(loader, args)
        follow_accumulation(loader, args.gradient_accumulation_steps, "gradient_accumulation_steps")

    def _own_losses(self) -> list[type]:
        """The user's classes that have a `compute_loss`."""
        stock = "chunkdata.", "transformers.", "trl."
        authors = (each for each in type(self).__mro__ if "compute_loss" in vars(each))
        return [each for each in authors if not each.__module__.startswith(stock)]

    def _warn_of_unread(self, names: frozenset[str], args: Any) -> None:
        if names and args.remove_unused_columns and not self._own_losses():
            warn(
                f"Nothing reads the task's fields {sorted(names)}. Take them from the inputs in "
                "a compute_loss of your own, or set remove_unused_columns=False for a model that "
                "takes them."
            )

    def _check_weighable(self) -> None:
        """A subclass gets the weights among its inputs. These would pass over them."""
        others = {
            "compute_loss_func": self.compute_loss_func,
            "label_smoothing_factor": self.args.label_smoothing_factor,
            "loss_type": getattr(self.args, "loss_type", "nll") != "nll",
            **{
                f"{each.__name__}.compute_loss": not issubclass(each, ChunkTrainer)
                for each in self._own_losses()
            },
        }
        for name in (name for name, is_used in others.items() if is_used):
            raise ValueError(
                f"The task is weighted, and {name} would train all targets alike. Leave it out, or "
                f"apply inputs[{WEIGHTS!r}] in the compute_loss of a subclass."
            )

    def _stand_in(self, dataset: Any, args: Any) -> Any:
        """What the parent's constructor is shown. Without `max_steps` it wants a length."""
        return dataset if args.max_steps > 0 else []

    def _steps_of(self, batches: int) -> int:
        """The optimizer steps of an epoch of so many batches."""
        return math.ceil(batches / self.args.gradient_accumulation_steps)

    def _steps_left(self) -> int:
        """To the end of the loader's phases."""
        return phase_steps_left(self.train_dataset)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
            if not folder:
                raise ValueError(f"No valid checkpoint found in {self.args.output_dir}.")
        saved = TrainerState.load_from_json(f"{folder}/{TRAINER_STATE_NAME}") if folder else None
        course = self._current_course()
        self._resume(folder, saved)
        if self.args.max_steps <= 0:
            follow_epochs(course.loader, self.args)
        elif has_phases(course.loader):
            end_with_phases(self.args, (saved.global_step if saved else 0) + self._steps_left())
        course.limit(self.args, saved, self._steps_of)
        is_logged = self.args.logging_strategy != "no"
        self._by_source = TrainingLosses(course.loader) if is_logged else None
        return super().train(folder, *args, **options)

    def _resume(self, folder: str | None, saved: TrainerState | None) -> None:
        self._current_course().resume(saved)

    def _current_course(self) -> Course:
        loader = self.train_dataset
        check_loader("train_dataset", loader)
        self._check_parallelism(loader)
        if self._course is None or self._course.loader is not loader:
            self._course = Course(Position(loader, *self._load_options), self._training_inputs)
        return self._course

    def get_train_dataloader(self) -> Any:
        return self._current_course()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not (length := dataloader.length):
            return super().set_initial_training_values(args, dataloader)
        rows = self.get_total_train_batch_size(args)
        # The data ends Trainer's epochs, and the last of them the run, so neither has a bound.
        endless, steps = sys.maxsize, max(length.steps, 1)
        return endless, endless, rows * length.epoch_steps, rows * steps, rows, endless, steps

    def _run_epoch(self, *args: Any, **options: Any) -> Any:
        self._step_end, usual = None, self.args.gradient_accumulation_steps
        if release_of("transformers") < (5, 27) or self.train_dataset.sets_accumulation:
            options["steps_in_epoch"] = self._step_end = EndOfStep(options["steps_in_epoch"])
        try:
            return super()._run_epoch(*args, **options)  # type: ignore[no-untyped-call]
        finally:
            self.args.gradient_accumulation_steps = usual

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        loader, end = self.train_dataset, self._step_end
        if end is not None and loader.sets_accumulation and (first := [*islice(epoch_iterator, 1)]):
            epoch_iterator = chain(first, epoch_iterator)
            num_batches = 1 + loader.batches_left_in_step
            self.args.gradient_accumulation_steps = size = StepSize(num_batches)
            size.before = end.fetched
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if end is not None:
            end.fetched += len(batches)
        if not batches:  # Trainer would go on asking until it had counted to its bound.
            self.control.should_epoch_stop = True
        if batches and _has_targets(batches[0]) and WEIGHTS in batches[0]:
            scale_weights(batches, self.accelerator)
        self._mean_targets = None
        # Trainer then divides by the batches, if its release knows that attribute.
        says_so = hasattr(Trainer, "loss_is_scaled_for_ga") and self.loss_is_scaled_for_ga is False
        averages = count is None or says_so
        if averages and batches and _has_targets(batches[0]):
            mine = torch.tensor([sum(map(self._targets_in, batches))], device=device)
            self._mean_targets = self.accelerator.gather(mine).float().mean().item() / len(batches)
        return batches, count

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if self._by_source is None or not isinstance(inputs, _Inputs):
            return super().training_step(model, inputs, *args, **options)
        with self._by_source.watching([model], inputs.batch):
            return super().training_step(model, inputs, *args, **options)

    def log(self, logs: dict[str, float], *args: Any, **options: Any) -> None:
        # Only Trainer's own call is sure to be made on all ranks.
        if self._by_source and self.control.should_log and "loss" in logs:
            logs.update(self._by_source.take())
        super().log(logs, *args, **options)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        with ExitStack() as hooks:
            if self._fields and self.args.remove_unused_columns:
                hooks.enter_context(withholding(model, self._fields))
            if _has_targets(inputs) and WEIGHTS in inputs:
                hooks.enter_context(weighing(model, inputs[WEIGHTS]))
            return self._scaled_loss(model, inputs, return_outputs, num_items_in_batch)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Under DeepSpeed, Trainer would round fields and weights to the model's precision."""
        prepared = super()._prepare_inputs(inputs)
        for name in inputs.keys() & {*self._fields, WEIGHTS} if isinstance(inputs, dict) else ():
            if torch.is_tensor(inputs[name]) and prepared[name].dtype != inputs[name].dtype:
                prepared[name] = inputs[name].to(self.args.device)
        return prepared

    def _scaled_loss(
        self, model: Any, inputs: Any, return_outputs: bool, num_items_in_batch: Any
    ) -> Any:
        """Each batch's mean loss, weighed by its targets.

        That is right also for a model that takes no count of targets, or takes and ignores it.
        """
        args, count = self.args, num_items_in_batch
        is_counted = self._mean_targets is None
        is_right = is_counted and (count is None or self._heeds_count())
        if is_right or not (self.model.training and _has_targets(inputs)):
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
        return Feed(loader, self._evaluation_inputs)

    def _evaluation_inputs(self, loader: ChunkLoader) -> Iterator[Any]:
        size = self.args.per_device_eval_batch_size
        if is_set(self.args, "per_device_eval_batch_size") and size != loader.batch_size:
            warn(
                f"per_device_eval_batch_size={size} has no effect. "
                f"The evaluation loader's batch_size={loader.batch_size} decides."
            )
        return self._inputs(loader, first_epoch(loader))

    def _check_parallelism(self, loader: ChunkLoader) -> None:
        if self.args.n_gpu > 1 or self.get_cp_size() > 1 or self.get_sp_size() > 1:
            raise ChunkDataError(
                "DataParallel, context parallelism and sequence parallelism cut batches up, and "
                "packed documents could see each other. Use torchrun with one process for each "
                "GPU, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        check_ranks(loader, self.args.world_size // self.get_tp_size())

    def _training_inputs(self, loader: ChunkLoader) -> Iterator[Any]:
        course = self._current_course()
        # Trainer would take one more step when it resumes a finished run.
        if course.end == math.inf and self.state.global_step >= self.state.max_steps:
            return
        course.position.go_on()  # A callback may have ended Trainer's epoch early.
        inputs = self._inputs(loader, unfinished_epoch(loader, course.end))
        yield from course.position.following(inputs, lambda: self.state.global_step)

    def _inputs(self, loader: ChunkLoader, batches: Iterator[Any]) -> Iterator[Any]:
        """What `compute_loss` gets for these batches."""
        self._fields |= fields_of(loader)
        for batch in batches:
            if isinstance(batch, list) and not batch:
                raise ChunkDataError(
                    "The epoch's last step has no sample for this rank, and Trainer cannot take an "
                    "empty batch. Give the loader a task and no collate_fn, or drop_last=True."
                )
            labelled = isinstance(batch, Batch) and ("labels" in batch or WEIGHTS in batch)
            yield self._model_inputs(batch) if _is_repacked(loader, batch) or labelled else batch

    def _model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        ours = isinstance(batch, Batch)
        own = batch if isinstance(batch, Batch) else Batch(batch)
        if WEIGHTS in batch:
            self._check_weighable()
            own = with_labels(batch)
        inputs = own.for_model(self.model)
        if isinstance(masks := inputs.get("attention_mask"), dict):
            inputs["attention_mask"] = _Masks(masks)
        inputs |= carried_inputs(batch, {*self._fields, WEIGHTS}, inputs["input_ids"].shape)
        if not (ours and self.args.remove_unused_columns):
            unwanted = _FOR_A_PLAIN_CALL if own.images else ()
            inputs = {name: batch[name] for name in batch if name not in unwanted} | inputs
        # Trainer counts the same targets by itself, in the unit that its own scaling expects.
        inputs.pop("num_items_in_batch", None)
        made = _Inputs(inputs)
        made.batch = own if WEIGHTS in batch else batch
        return made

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
        sums = self._loss_sums
        weight: float = 0 if sums is None else self._targets_in(inputs)
        if weight and _has_targets(inputs) and WEIGHTS in inputs:
            # To a mean of 1, as in training, since a loss may have terms that they do not weigh.
            targets, weight = weight, float(inputs[WEIGHTS].sum())
            inputs[WEIGHTS] = inputs[WEIGHTS] * (targets / weight)
        result = super().prediction_step(model, inputs, *args, **options)
        if sums is not None and result[0] is not None and weight:
            sums += torch.tensor([result[0].item() * weight, weight])
        return result

    def _targets_in(self, inputs: Any) -> int:
        """What a batch's own loss is the mean over, or 0 if that is unknown."""
        return int((inputs["labels"] != IGNORE_INDEX).sum()) if _has_targets(inputs) else 0

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        # With None, an evaluation batch's loss is the mean over its own targets.
        if self._loss_sums is not None:
            return None
        return super()._get_num_items_in_batch(batch_samples, device)


class _Inputs(dict[str, Any]):
    """A model's arguments, and the batch that they were made of."""

    batch: Mapping[str, Any] | None = None


class _Masks(dict[str, torch.Tensor]):
    """One for each kind of layer. Trainers count a batch's tokens as `attention_mask.sum()`."""

    def sum(self) -> torch.Tensor:
        mask = next(iter(self.values()))
        return torch.tensor(len(mask) * mask.shape[-1], device=mask.device)


def _has_targets(inputs: Any) -> bool:
    """Only a task's rows, which came through `for_model`, are known to have a label a token."""
    return isinstance(inputs, Mapping) and "labels" in inputs and inputs.get("use_cache") is False


def _is_repacked(loader: ChunkLoader, batch: Any) -> bool:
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
