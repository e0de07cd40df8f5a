"""A Trainer that takes its batches, its steps and the length of its run from a loader."""

import math
import sys
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from chunkdata.batch.batch import Batch
from chunkdata.batch.fields import WEIGHTS
from chunkdata.errors import ChunkDataError, release_of, warn
from chunkdata.integrations.checks import (
    check_hooks,
    check_loader,
    check_ranks,
    follow_accumulation,
)
from chunkdata.integrations.link import Relay, TrainerLink, first_epoch, unfinished_epoch
from chunkdata.integrations.sources import fields_of, refuse_trained_files
from chunkdata.integrations.training_losses import TrainingLosses
from chunkdata.integrations.transformers.arguments import (
    end_with_phases,
    follow_batch_size,
    follow_epochs,
    is_set,
    warn_of_unused,
)
from chunkdata.integrations.transformers.inputs import is_repacked, model_inputs
from chunkdata.integrations.transformers.losses import PerTargetTrainer
from chunkdata.integrations.transformers.schedule import (
    ChunkLoaderPosition,
    EndOfStep,
    StepSize,
    TrainingRun,
)
from chunkdata.loader.adapting import has_phases, phase_steps_left
from chunkdata.loader.loader import ChunkLoader

_HOOKS = "_get_num_items_in_batch", "_run_epoch", "get_batch_samples", "set_initial_training_values"
# A trainer that has one of these makes or orders its batches itself.
_DATA_METHODS = "_prepare_dataset", "get_train_dataloader", "_get_dataloader", "_get_train_sampler"


class ChunkTrainer(PerTargetTrainer):
    """A `Trainer` whose `train_dataset` and `eval_dataset` are ChunkLoaders.

    Checkpoints hold the loader's position. For another subclass of Trainer that leaves the batches
    to Trainer, put this one first: `class Mine(ChunkTrainer, Other)`.

    Args:
        force_override_state_dict: Resume from a checkpoint of other data or settings.
        adapt: Resume with changed files or `seq_len`, without losing the place.
    """

    train_dataset: Any
    eval_dataset: Any
    _step_end: EndOfStep | None = None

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
        self._load_options = force_override_state_dict, adapt
        self._training_run: TrainingRun | None = None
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

    def _check_parallelism(self, loader: ChunkLoader) -> None:
        if self.args.n_gpu > 1 or self.get_cp_size() > 1 or self.get_sp_size() > 1:
            raise ChunkDataError(
                "DataParallel, context parallelism and sequence parallelism cut batches up, and "
                "packed documents could see each other. Use torchrun with one process for each "
                "GPU, or choose one GPU with CUDA_VISIBLE_DEVICES."
            )
        check_ranks(loader, self.args.world_size // self.get_tp_size())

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
        run = self._current_run()
        self._resume(folder, saved)
        if self.args.max_steps <= 0:
            follow_epochs(run.loader, self.args)
        elif has_phases(run.loader):
            end_with_phases(self.args, (saved.global_step if saved else 0) + self._steps_left())
        run.limit(self.args, saved, self._steps_of)
        is_logged = self.args.logging_strategy != "no"
        self._by_source = TrainingLosses(run.loader) if is_logged else None
        return super().train(folder, *args, **options)

    def _resume(self, folder: str | None, saved: TrainerState | None) -> None:
        self._current_run().resume(saved)

    def _current_run(self) -> TrainingRun:
        loader = self.train_dataset
        check_loader("train_dataset", loader)
        self._check_parallelism(loader)
        if self._training_run is None or self._training_run.loader is not loader:
            self._training_run = TrainingRun(
                TrainerLink(loader, *self._load_options), self._training_inputs
            )
        return self._training_run

    def get_train_dataloader(self) -> Any:
        return self._current_run()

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
        return batches, count

    def _training_inputs(self, loader: ChunkLoader) -> Iterator[Any]:
        run = self._current_run()
        # Trainer would take one more step when it resumes a finished run.
        if run.end == math.inf and self.state.global_step >= self.state.max_steps:
            return
        run.link.go_on()  # A callback may have ended Trainer's epoch early.
        inputs = self._inputs(loader, unfinished_epoch(loader, run.end))
        yield from run.link.following(inputs, lambda: self.state.global_step)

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
            yield self._model_inputs(batch) if is_repacked(loader, batch) or labelled else batch

    def _model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if WEIGHTS in batch:
            self._check_weighable()
        return model_inputs(batch, self.model, self._fields, not self.args.remove_unused_columns)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        return self._evaluation_relay(chosen) or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._evaluation_relay(test_dataset) or super().get_test_dataloader(test_dataset)

    def _evaluation_relay(self, loader: Any) -> Relay | None:
        if not isinstance(loader, ChunkLoader):
            return None
        if self.args.batch_eval_metrics:
            raise ValueError("batch_eval_metrics cannot see a ChunkLoader's end. Switch it off.")
        self._check_parallelism(loader)
        return Relay(loader, self._evaluation_inputs)

    def _evaluation_inputs(self, loader: ChunkLoader) -> Iterator[Any]:
        size = self.args.per_device_eval_batch_size
        if is_set(self.args, "per_device_eval_batch_size") and size != loader.batch_size:
            warn(
                f"per_device_eval_batch_size={size} has no effect. "
                f"The evaluation loader's batch_size={loader.batch_size} decides."
            )
        return self._inputs(loader, first_epoch(loader))
