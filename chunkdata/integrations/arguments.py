"""Fitting a Hugging Face trainer's arguments to a loader, which makes the data's choices."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from chunkdata.errors import warn
from chunkdata.integrations.feeding import sources_of, tell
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
