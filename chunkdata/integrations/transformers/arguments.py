"""Trainer's arguments beside a loader: which follow it, and which have no effect."""

from dataclasses import fields
from typing import Any

from chunkdata.errors import warn
from chunkdata.integrations.link import tell
from chunkdata.integrations.sources import sources_of
from chunkdata.loader.adapting import has_max_passes, has_phases, is_mixture
from chunkdata.loader.loader import ChunkLoader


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


def end_with_phases(args: Any, end: int) -> None:
    """More steps would start them over, and stretch the schedule beyond them."""
    if 0 < end < args.max_steps:
        tell(
            f"max_steps is {end} in place of {args.max_steps}, since the loader's phases end "
            "there. To repeat them, set num_train_epochs instead."
        )
        args.max_steps = end


def follow_epochs(loader: ChunkLoader, args: Any) -> None:
    """A recipe's whole run is one epoch, and Trainer's default is three."""
    if has_max_passes(loader):
        if args.num_train_epochs > 1:
            tell(
                f"num_train_epochs is 1 in place of {args.num_train_epochs:g}, to keep max_passes."
            )
            args.num_train_epochs = 1
    elif not is_set(args, "num_train_epochs"):
        if has_phases(loader):
            tell("num_train_epochs is 1 in place of 3, since the loader's phases are a whole run.")
            args.num_train_epochs = 1
        elif is_mixture(loader):
            tell("num_train_epochs is 3, Trainer's default, so each source is trained three times.")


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


def is_set(args: Any, name: str) -> bool:
    """Whether this kind of arguments has the setting, with another value than its default."""
    defaults = {field.name: field.default for field in fields(args)}
    return name in defaults and getattr(args, name) not in (None, defaults[name])
