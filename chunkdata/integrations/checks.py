"""What an adapter refuses at the start: a loader or a library that does not fit its trainer."""

import sys
from typing import Any

from chunkdata.errors import ChunkDataError
from chunkdata.loader.loader import ChunkLoader


def check_loader(name: str, loader: object) -> None:
    if not isinstance(loader, ChunkLoader):
        raise ValueError(
            f"{name} must be a ChunkLoader, not a {type(loader).__name__}. "
            "Make one with chunkdata.load(...) or ChunkLoader(dataset, batch_size)."
        )


def check_ranks(loader: ChunkLoader, data_parallel_ranks: int) -> None:
    ranks = loader.num_replicas
    if ranks != data_parallel_ranks:
        raise ChunkDataError(
            f"The loader shares its data among {ranks} ranks, but the trainer has "
            f"{data_parallel_ranks} data-parallel ranks, so samples would repeat or be mixed up. "
            "Give the loader the data-parallel group=, and leave distributed=True."
        )


def follow_accumulation(loader: ChunkLoader, steps: int, setting: str) -> None:
    """A loader left at the default takes the trainer's number of batches to an optimizer step."""
    if loader.accumulation_steps not in (1, steps):
        raise ValueError(
            f"The loader has accumulation_steps={loader.accumulation_steps} but the trainer has "
            f"{setting}={steps}, so the loss would be scaled wrongly. Set only {setting}."
        )
    loader.accumulation_steps = steps


def refuse_varying_steps(loader: ChunkLoader, trainer: str) -> None:
    if loader.sets_accumulation:
        raise ValueError(
            f"A phase names global_batch or seq_len, and {trainer} keeps the shape of a step for "
            "the whole run. Leave those out of the phases, or train with ChunkTrainer, Accelerate, "
            "DeepSpeed or a loop of your own."
        )


def check_hooks(owner: Any, *names: str) -> None:
    """An override of what a library has renamed is never called, and nothing would say so."""
    kind = owner if isinstance(owner, type) else type(owner)
    if missing := [name for name in names if not hasattr(owner, name)]:
        package = kind.__module__.partition(".")[0]
        raise ChunkDataError(
            f"chunkdata's adapter needs {kind.__name__}.{missing[0]}, which {package} "
            f"{sys.modules[package].__version__} does not have. Upgrade chunkdata, or install it "
            f"again with its extra, which brings a release of {package} that it supports."
        )
