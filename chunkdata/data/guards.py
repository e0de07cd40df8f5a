"""Which trainer is calling, for those that would otherwise lose samples in silence.

Only the call stack tells, and no other module decides anything by it:

- Accelerate asks a dataset the same whether or not it will shard it. Its `GradientState` names the
  DataLoader of the loop at hand, also while the loop's body runs. So it cannot tell a dataset that
  lies inside a user's own, and is sharded again, from one that the body reads for an evaluation.
- Lightning reads the same attributes of a loader to fit as to validate. A callback from its entry
  point would know, but would join every Trainer wherever this package is installed.
- torchtitan builds a loader with the same arguments to train as to validate.

Nothing here imports a trainer. The tests in tests/integrations run each guard under the real
library, and fail if a name below has moved.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from chunkdata.errors import ChunkDataError

_SHARDING_MODULES = ("accelerate.data_loader", "transformers.trainer_pt_utils")
_SHARDING_CLASSES = {"IterableDatasetShard", "DataLoaderDispatcher"}
_LIGHTNING_PLUMBING = (".utilities.combined_loader", ".loops.fetchers")
_LIGHTNING_TRAINING = (".loops.fit_loop", ".loops.training_epoch_loop")
_LIGHTNING_EVALUATING = (".loops.evaluation_loop", ".loops.prediction_loop")


def _callers() -> Iterator[tuple[str, FrameType]]:
    """The name of each one's module, from the innermost."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_globals.get("__name__", ""), frame


def calling_object(kind: type[Any]) -> Any:
    """The innermost instance of that class whose method is running, or None."""
    owners = (frame.f_locals.get("self") for _, frame in _callers())
    return next((owner for owner in owners if isinstance(owner, kind)), None)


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
    return any(module.endswith(_LIGHTNING_EVALUATING) for module, _ in _callers())
