"""Hugging Face Accelerate."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from chunkdata.integrations.feeding import (
    Feed,
    check_loader,
    check_ranks,
    follow_accumulation,
    for_averaging,
)
from chunkdata.loading.loader import ChunkLoader

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["prepare_loader"]


def prepare_loader(accelerator: "Accelerator", loader: ChunkLoader) -> Iterable[Any]:
    """The training batches for a loop with `accelerator.accumulate`, an epoch each time.

    `accelerator.save_state` and `load_state` include the loader's position from here on.
    """
    from accelerate.utils import send_to_device

    check_loader("loader", loader)
    layout = getattr(accelerator, "parallelism_config", None)
    check_ranks(loader, accelerator.num_processes // getattr(layout, "non_data_parallel_size", 1))
    steps = accelerator.gradient_accumulation_steps
    follow_accumulation(loader, steps, "gradient_accumulation_steps")
    accelerator.register_for_checkpointing(loader)

    def batches(loader: ChunkLoader) -> Iterator[Any]:
        for batch in loader:
            # `accumulate` counts to `steps` from here, and would miss an epoch's short last group.
            accelerator.step = steps - 1 if loader.ends_optimizer_step else 0
            batch = for_averaging(batch, steps)
            if accelerator.device_placement:
                batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
            yield batch

    return Feed(loader, batches)
