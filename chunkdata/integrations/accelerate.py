"""Hugging Face Accelerate."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from chunkdata.integrations.link import Relay, TrainerLink, for_averaging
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
    options are those that `load_state` gives to `loader.load_state_dict`. With DeepSpeed, call this
    before `accelerator.prepare`, which needs the loader's batch size.
    """
    from accelerate.utils import send_to_device

    link = TrainerLink(loader, force_override_state_dict, adapt)
    layout = getattr(accelerator, "parallelism_config", None)
    ranks = accelerator.num_processes // getattr(layout, "non_data_parallel_size", 1)
    steps = _fit_deepspeed(accelerator, loader) or accelerator.gradient_accumulation_steps
    link.fit(ranks, steps, "gradient_accumulation_steps")
    accelerator.register_for_checkpointing(link)

    def batches(loader: ChunkLoader) -> Iterator[Any]:
        _step_schedulers_once(accelerator)
        for batch in link.rest_of_epoch():
            accelerator.gradient_accumulation_steps = size = link.step_size
            # `accumulate` counts to `size` from here, and would miss an epoch's short last group.
            accelerator.step = size - 1 if loader.ends_optimizer_step else 0
            # DeepSpeed divides the loss by its own setting.
            batch = for_averaging(batch, steps if accelerator.deepspeed_plugin else size)
            if accelerator.device_placement:
                batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
            yield batch

    return Relay(loader, batches)


def _fit_deepspeed(accelerator: "Accelerator", loader: ChunkLoader) -> int | None:
    """Fill in its batch size, and give its accumulation, which `prepare` will prefer."""
    if (plugin := accelerator.deepspeed_plugin) is None:
        return None
    if plugin.is_auto(size := "train_micro_batch_size_per_gpu"):  # `prepare` wants a DataLoader.
        plugin.deepspeed_config[size] = loader.batch_size
    steps = plugin.get_value("gradient_accumulation_steps")
    return steps if isinstance(steps, int) else None


def _step_schedulers_once(accelerator: "Accelerator") -> None:
    """A prepared one takes a step for each process, as if the loader's length were not a rank's."""
    for scheduler in accelerator._schedulers:
        scheduler.split_batches = True  # It has no other effect there.
