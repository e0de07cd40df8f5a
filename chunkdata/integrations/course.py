"""Fitting a Hugging Face trainer's run to a loader: its arguments, length, epochs and position."""

import math
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

from chunkdata.errors import warn
from chunkdata.integrations.feeding import Feed, Position, sources_of, tell
from chunkdata.loader.loader import ChunkLoader


def is_set(args: Any, name: str) -> bool:
    """Whether this kind of arguments has the setting, with another value than its default."""
    defaults = {field.name: field.default for field in fields(args)}
    return name in defaults and getattr(args, name) not in (None, defaults[name])


def follow_batch_size(loader: ChunkLoader, args: Any) -> None:
    size = args.per_device_train_batch_size
    if size == loader.batch_size:
        return
    if is_set(args, "per_device_train_batch_size"):
        raise ValueError(
            f"The loader has batch_size={loader.batch_size} but the trainer has "
            f"per_device_train_batch_size={size}. Set only the loader's."
        )
    set_batch_size(args, loader.batch_size)


def follow_recipe(loader: ChunkLoader, args: Any, steps_of: Callable[[int], int]) -> None:
    """A recipe's whole run is one epoch, and Trainer's default is three."""
    has_phases = bool(loader._blend.phase_ends)
    if args.max_steps > 0:
        if has_phases and args.max_steps > (steps := steps_of(loader.estimate_steps())):
            warn(
                f"The loader's phases end after about {steps} steps, so max_steps={args.max_steps} "
                "starts them over. Leave it out to train them once."
            )
    elif not is_set(args, "num_train_epochs"):
        if has_phases:
            tell("num_train_epochs is 1 in place of 3, since the loader's phases are a whole run.")
            args.num_train_epochs = 1
        elif loader._blend.is_mixture and not loader.rewind:
            tell("num_train_epochs is 3, Trainer's default, so each source is trained three times.")


def set_batch_size(args: Any, size: int) -> None:
    # The default cannot be told from the same number typed in, so the change is not made silently.
    tell(
        f"per_device_train_batch_size is {size}, from the loader's batch_size, in place of "
        f"{args.per_device_train_batch_size}."
    )
    args.per_device_train_batch_size = size
    if args.deepspeed:
        from accelerate.utils.deepspeed import HfDeepSpeedConfig

        # Its "auto" values were filled in when the arguments were made.
        given, filled = HfDeepSpeedConfig(args.deepspeed).config, args.hf_deepspeed_config
        sizes = given.keys() & {"train_micro_batch_size_per_gpu", "train_batch_size"}
        filled.config.update({name: given[name] for name in sizes})
        filled.mismatches.clear()
        filled.trainer_config_process(args)


def warn_of_unused(loader: ChunkLoader, args: Any) -> None:
    """Of settings about the data that say something else than the loader does."""
    task, sampler = loader.task, sources_of(loader)[0].chunk_sampler
    order = "random" if sampler.shuffle else "sequential"
    if getattr(task, "group_by_length", False):
        order = "group_by_length"
    # For each setting, what the loader does, and where to change that.
    counterparts = {
        "seed": (sampler.seed, "the loader's seed"),
        "data_seed": (sampler.seed, "the loader's seed"),
        "train_sampling_strategy": (order, "the task's group_by_length, or the loader's shuffle"),
        "shuffle_dataset": (sampler.shuffle, "the loader's shuffle"),
        "dataloader_drop_last": (loader.drop_last, "the loader's drop_last"),
        "dataloader_num_workers": (loader.num_workers, "the loader's num_workers"),
        "max_length": (task and task.seq_len, "the task's seq_len"),
        "truncation_mode": (None, "the task's overflow"),
        "dataset_text_field": (None, "the task's text_field or columns"),
    }
    if args.data_seed is not None:
        del counterparts["seed"]
    unused = [
        f"{name}={getattr(args, name)!r} (use {remedy})"
        for name, (value, remedy) in counterparts.items()
        if is_set(args, name) and getattr(args, name) != value
    ]
    if unused:
        warn(f"The loader makes the batches, so these do not change them: {'; '.join(unused)}.")


def warn_of_evaluation_size(loader: ChunkLoader, args: Any) -> None:
    size = args.per_device_eval_batch_size
    if is_set(args, "per_device_eval_batch_size") and size != loader.batch_size:
        warn(
            f"per_device_eval_batch_size={size} has no effect. "
            f"The evaluation loader's batch_size={loader.batch_size} decides."
        )


# The course of a Hugging Face trainer's run: its length, its epochs and its position.


class Length(NamedTuple):
    """Of a run that `num_train_epochs` limits. Checkpoints keep it, so it is counted once."""

    steps: int  # of the whole schedule
    epoch_steps: int
    first_epoch: int
    layout: list[float]  # what the count depends on, beside the data


class Course(Feed):
    """What Trainer iterates. It outlives the callback, which Trainer may rebuild on a resume."""

    def __init__(self, position: Position, batches: Callable[[Any], Iterator[Any]]) -> None:
        super().__init__(position.loader, batches)
        self._position = position
        self.length: Length | None = None
        # Of the last optimizer step: a checkpoint on a signal may come after later fetches.
        self.trained: Callable[[], dict[str, Any]] | None = None
        self.end: float = math.inf  # the loader's first epoch that is not trained

    def resume(self, state: TrainerState | None) -> None:
        """From a checkpoint's state, or else from where an earlier `train()` stopped."""
        self.length = None
        if state is not None:
            stored: Any = state.stateful_callbacks
            if ChunkLoaderPosition.__name__ not in stored:
                self._position.refuse_missing()
            saved = stored.get(ChunkLoaderPosition.__name__, {}).get("attributes", {})
            if saved.get("position"):
                self._position.load_state_dict(saved["position"])
            if saved.get("length"):
                self.length = Length(*saved["length"])
        elif self.trained:
            self.loader.load_state_dict(self.trained())
        self.trained = self.loader.bookmark()

    def limit(self, args: Any, state: TrainerState | None, steps_of: Callable[[int], int]) -> None:
        """Work out the schedule's length. `steps_of` gives the optimizer steps for some batches."""
        loader, saved, epochs = self.loader, self.length, args.num_train_epochs
        if args.max_steps > 0:
            self.length, self.end = None, math.inf
            return
        layout = [epochs, loader.num_replicas, loader.batch_size, steps_of(10**6)]
        same_layout = saved is not None and saved.layout == layout
        if not same_layout or self._position.force or self._position.adapt:
            each, now = steps_of(loader.estimate_steps(exact=True)), loader.epoch + loader.progress
            if not (saved and same_layout and saved.epoch_steps == each):
                first = saved.first_epoch if saved else 0 if state else int(now)
                left = math.ceil(max(first + epochs - (now if state else first), 0) * each)
                self.length = Length(
                    (state.global_step if state else 0) + left, each, first, layout
                )
        assert self.length is not None
        # Epochs of packed rows differ by a few steps, so whole ones end with the data.
        self.end = self.length.first_epoch + epochs if epochs == int(epochs) else math.inf


class ChunkLoaderPosition(TrainerCallback, ExportableState):
    """Keeps the position in trainer_state.json, under this class's name."""

    _course: Course | None = None

    def state(self) -> dict[str, Any]:
        course = self._course
        position = course.trained() if course and course.trained else None
        return {
            "args": {},
            "attributes": {"position": position, "length": course and course.length},
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._course = objects["train_dataloader"]
        if args.max_steps <= 0:
            state.num_train_epochs = math.ceil(args.num_train_epochs)
        state.stateful_callbacks[type(self).__name__] = self.state()

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if objects["train_dataloader"].end < math.inf:
            # Trainer must not stop at the counted step while the last epoch has rows.
            state.max_steps = max(state.max_steps, state.global_step + 2)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        course = objects["train_dataloader"]
        course.trained = course.loader.bookmark()
        state.epoch = course.loader.epoch + course.loader.progress

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        course = objects["train_dataloader"]
        if course.loader.epoch < course.end:
            return
        # What Trainer does at its own last step, unless this step had it already.
        step = state.max_steps = state.global_step
        control.should_training_stop = True
        if args.save_strategy == "steps" and not (
            state.save_steps and step % state.save_steps == 0
        ):
            control.should_save = True
        if args.eval_strategy == "steps" and step % state.eval_steps and args.eval_delay <= step:
            control.should_evaluate = True

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        state.stateful_callbacks[type(self).__name__] = self.state()  # for `trainer.save_state()`
