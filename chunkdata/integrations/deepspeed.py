"""DeepSpeed's engine, in a loop of your own."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from chunkdata.batch.batch import Batch
from chunkdata.errors import ChunkDataError
from chunkdata.integrations.link import Relay, TrainerLink, for_averaging
from chunkdata.loader.loader import ChunkLoader

__all__ = ["prepare_loader"]

_KEY = "chunkdata_position"


def prepare_loader(
    engine: Any,
    loader: ChunkLoader,
    *,
    force_override_state_dict: bool = False,
    adapt: bool = False,
) -> Iterable[Any]:
    """The training batches for `engine.backward(loss)` and `engine.step()`, an epoch each time.

    `engine.save_checkpoint` and `load_checkpoint` include the loader's position from here on. The
    options are those that `load_checkpoint` gives to `loader.load_state_dict`.
    """
    link = TrainerLink(loader, force_override_state_dict, adapt)
    _check_engine(engine, loader)
    steps = engine.gradient_accumulation_steps()
    link.fit(engine.dp_world_size, steps, "gradient_accumulation_steps")
    if engine.global_steps and not (loader.optimizer_step or force_override_state_dict):
        raise ChunkDataError(
            f"The engine is at step {engine.global_steps} and the loader at its start, so samples "
            "would be trained on again. Call prepare_loader before engine.load_checkpoint, or pass "
            "force_override_state_dict=True to start the data from the beginning."
        )
    _keep_in_checkpoints(engine, link)

    def batches(loader: ChunkLoader) -> Iterator[Any]:
        for batch in link.rest_of_epoch(lambda: engine.micro_steps):
            engine.set_train_batch_size(link.step_size * loader.batch_size * loader.num_replicas)
            # The engine's own count runs on across epochs, and would miss a short last step.
            engine.set_gradient_accumulation_boundary(loader.ends_optimizer_step)
            batch = for_averaging(batch, link.step_size)
            yield batch.to(engine.device, non_blocking=True) if isinstance(batch, Batch) else batch

    return Relay(loader, batches)


def _check_engine(engine: Any, loader: ChunkLoader) -> None:
    if not hasattr(engine, "set_gradient_accumulation_boundary"):
        raise ValueError(
            f"engine must be what deepspeed.initialize makes, not a {type(engine).__name__}."
        )
    if engine.pipeline_parallelism:
        raise ChunkDataError(
            "A pipeline engine takes a fixed number of (inputs, labels) pairs for each step, and "
            "the mean of their losses, so it cannot follow a loader. Use a ZeRO stage instead."
        )
    if (size := engine.train_micro_batch_size_per_gpu()) != loader.batch_size:
        raise ValueError(
            f"The loader has batch_size={loader.batch_size} but the engine has "
            f"train_micro_batch_size_per_gpu={size}. Make them equal."
        )


def _keep_in_checkpoints(engine: Any, link: TrainerLink) -> None:
    """DeepSpeed has no registry of further states. A later loader replaces an earlier one."""
    save, load = type(engine).save_checkpoint, type(engine).load_checkpoint

    def save_checkpoint(*args: Any, **options: Any) -> Any:
        call = inspect.signature(save).bind(engine, *args, **options)
        theirs = call.arguments.get("client_state") or {}
        call.arguments["client_state"] = {**theirs, _KEY: link.state_dict()}
        return save(*call.args, **call.kwargs)

    def load_checkpoint(*args: Any, **options: Any) -> Any:
        call = inspect.signature(load).bind(engine, *args, **options)
        path, client_state = load(*call.args, **call.kwargs)
        state = client_state.pop(_KEY, None) if client_state else None
        if path is not None and not call.arguments.get("load_module_only"):  # Else a run begins.
            link.load_state_dict(state)
        return path, client_state

    engine.save_checkpoint, engine.load_checkpoint = save_checkpoint, load_checkpoint
