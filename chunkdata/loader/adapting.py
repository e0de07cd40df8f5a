"""What a trainer's adapter may ask of a loader, beside its public attributes.

Adapters use nothing else of it. CONTRIBUTING.md lists these functions, and a test holds both to it.
"""

import math

from chunkdata.loader.counting import stages
from chunkdata.loader.loader import ChunkLoader, engine_of
from chunkdata.loader.notices import EMPTY_BATCH


def has_phases(loader: ChunkLoader) -> bool:
    """Whether an epoch is a whole run, which is not meant to be repeated."""
    return bool(engine_of(loader).blend.phase_ends)


def has_max_passes(loader: ChunkLoader) -> bool:
    return bool(engine_of(loader).blend.max_passes)


def is_mixture(loader: ChunkLoader) -> bool:
    return engine_of(loader).blend.is_mixture


def is_spent(loader: ChunkLoader) -> bool:
    """Whether a run with `max_passes` has ended. Another epoch would pass over its data again."""
    return has_max_passes(loader) and engine_of(loader).end_of_run is not None


def rows_taken(loader: ChunkLoader) -> float:
    """Of this epoch, by all ranks. Infinite if it is over."""
    engine = engine_of(loader)
    ledger = engine.ledger()
    return math.inf if ledger.finished else ledger.tokens_drawn / engine.blend.seq_len


def phase_steps_left(loader: ChunkLoader) -> int:
    """The optimizer steps from here to the end of the phases, unless all sources run dry."""
    engine = engine_of(loader)
    ledger = engine.ledger()
    ahead = () if ledger.finished else stages(engine.rules(ledger), tokens=ledger.tokens_drawn)
    return sum(rows // stage.global_batch for stage, rows in ahead)


def phase_steps_of(loader: ChunkLoader, batches: float = math.inf) -> int:
    """The optimizer steps that a rank's first batches make, where phases set the accumulation."""
    engine, steps = engine_of(loader), 0
    for stage, rows in stages(engine.rules(engine.ledger())):
        size = len(stage.batch_sizes(stage.global_batch, False))
        own = math.ceil(min(rows // stage.global_batch, max(batches, 0) / size))
        steps, batches = steps + own, batches - own * size
    return steps


def rewind_alone(loader: ChunkLoader) -> None:
    """Go to the start of epoch 0, and leave other loaders of the dataset where they are."""
    engine = engine_of(loader)
    engine.place(engine.ledger().rewound(0))


def expect_empty_batches(loader: ChunkLoader) -> None:
    """The adapter fills them up, so there is nothing to warn of."""
    engine_of(loader).mute(EMPTY_BATCH)
