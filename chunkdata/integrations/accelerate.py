"""Hugging Face Accelerate."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from chunkdata.errors import warn
from chunkdata.integrations.feeding import (
    Feed,
    Position,
    check_loader,
    check_ranks,
    follow_accumulation,
    for_averaging,
)
from chunkdata.loader.loader import ChunkLoader

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["prepare_loader"]


def prepare_loader(
    accelerator: "Accelerator",
    loader: ChunkLoader,
    *,
    force_override_state_dict: bool = False,
    adapt: bool = False,
) -> Iterable[Any]:
    """The training batches for a loop with `accelerator.accumulate`, an epoch each time.

    `accelerator.save_state` and `load_state` include the loader's position from here on. The
    options are those that `load_state` gives to `loader.load_state_dict`.
    """
    from accelerate.utils import send_to_device

    check_loader("loader", loader)
    layout = getattr(accelerator, "parallelism_config", None)
    check_ranks(loader, accelerator.num_processes // getattr(layout, "non_data_parallel_size", 1))
    steps = accelerator.gradient_accumulation_steps
    follow_accumulation(loader, steps, "gradient_accumulation_steps")
    accelerator.register_for_checkpointing(Position(loader, force_override_state_dict, adapt))

    def batches(loader: ChunkLoader) -> Iterator[Any]:
        _check_schedulers(accelerator)
        for batch in loader:
            # `accumulate` counts to `steps` from here, and would miss an epoch's short last group.
            accelerator.step = steps - 1 if loader.ends_optimizer_step else 0
            batch = for_averaging(batch, steps)
            if accelerator.device_placement:
                batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
            yield batch

    return Feed(loader, batches)


def _check_schedulers(accelerator: "Accelerator") -> None:
    """Only a warning, since a script may have multiplied its schedule's length to match."""
    times = accelerator.num_processes
    prepared = accelerator._schedulers
    if times > 1 and any(_steps_for_each_process(scheduler) for scheduler in prepared):
        warn(
            f"A prepared scheduler takes {times} steps for each optimizer step, one for each "
            f"process, so a schedule as long as loader.estimate_steps() ends {times} times early. "
            "Leave it out of accelerator.prepare, give it to register_for_checkpointing, and step "
            "it when accelerator.sync_gradients is true."
        )


def _steps_for_each_process(scheduler: Any) -> bool:
    # DeepSpeed steps its own, once.
    ours = type(scheduler).__name__ != "DeepSpeedSchedulerWrapper"
    return ours and scheduler.step_with_optimizer and not scheduler.split_batches
