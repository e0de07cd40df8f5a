"""Refusing trainers that would lose samples silently.

They wrap a dataset or a loader without telling it, so only the call stack shows them.
"""

import inspect
from collections.abc import Iterator
from types import FrameType

from chunkdata.errors import ChunkDataError

_SHARDING_MODULES = ("accelerate.data_loader", "transformers.trainer_pt_utils")
_SHARDING_CLASSES = {"IterableDatasetShard", "DataLoaderDispatcher"}
_LIGHTNING_PLUMBING = (".utilities.combined_loader", ".loops.fetchers")
_LIGHTNING_TRAINING = (".loops.fit_loop", ".loops.training_epoch_loop")


def _callers() -> Iterator[tuple[str, FrameType]]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__", ""), frame


def refuse_second_sharding() -> None:
    """For a dataset that gives each rank its own share, when it is iterated or sent to a worker."""
    for module, frame in _callers():
        if module not in _SHARDING_MODULES:
            continue
        wrapper = frame.f_locals.get("self")
        sharding = _SHARDING_CLASSES & {kind.__name__ for kind in type(wrapper).__mro__}
        ranks = getattr(getattr(wrapper, "state", wrapper), "num_processes", 1)
        if sharding and ranks > 1:
            raise ChunkDataError(
                "This dataset gives each rank its own share, and Trainer or accelerator.prepare "
                f"shards it again, so only 1 sample in {ranks} would be trained on. Put it in a "
                "ChunkLoader, and give that to chunkdata.integrations.transformers.ChunkTrainer "
                "or chunkdata.integrations.accelerate.prepare_loader."
            )


def refuse_lightning_fit() -> None:
    """For a loader, when it is iterated. Validating and testing need no adapter."""
    outside = (
        module
        for module, _ in _callers()
        if not module.startswith(("chunkdata.data.", "chunkdata.loader."))
        and not module.endswith(_LIGHTNING_PLUMBING)
    )
    if next(outside, "").endswith(_LIGHTNING_TRAINING):
        raise ChunkDataError(
            "Lightning reads a batch ahead, so a resume of a bare ChunkLoader would skip samples. "
            "Pass datamodule=chunkdata.integrations.lightning.ChunkDataModule(loader) to fit."
        )


def is_lightning_evaluating() -> bool:
    """It breaks off loops, as in its sanity check, and expects the next to start over."""
    loops = ".loops.evaluation_loop", ".loops.prediction_loop"
    return any(module.endswith(loops) for module, _ in _callers())
