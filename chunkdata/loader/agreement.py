"""Before an iteration, and after each change in it: do all ranks have the same loader?"""

from dataclasses import replace
from typing import Any

from chunkdata.data.blend import Blend
from chunkdata.data.sampler import chunk_order, has_own_order
from chunkdata.errors import ChunkDataError
from chunkdata.hashing import digest
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.ranks import Lockstep
from chunkdata.loader.state import Setup, encode_position


def agreed(
    blend: Blend, setup: Setup, options: dict[str, Any], ledger: Ledger, lockstep: Lockstep
) -> Blend:
    """The blend that all ranks plan by. Raises on all of them unless they would plan alike."""
    _place_samplers(blend, ledger.epoch, lockstep.rank, lockstep.ranks)
    if lockstep.ranks == 1:
        return blend
    if blend.until == "all":  # Sizes may be guessed, through a transform that is random.
        blend = replace(blend, table=lockstep.exchange(blend.table)[0])
    mine: dict[str, Any] = {"sources": setup.names}
    for name, kinds in zip(setup.names, setup.settings, strict=True):
        suffix = f" of source {name!r}" if blend.is_mixture else ""
        mine |= {key + suffix: value for each in kinds.values() for key, value in each.items()}
    lockstep.agree(mine | blend.settings() | options | {"epoch": ledger.epoch, "step": ledger.step})
    remedy = "Make each such call on all ranks, at the same step and with the same values."
    lockstep.agree(ledger.steering.describe(), remedy)
    lockstep.agree({"the loaded state": digest(encode_position(ledger, setup))})
    return blend


def _place_samplers(blend: Blend, epoch: int, rank: int, ranks: int) -> None:
    for sampler in (dataset.chunk_sampler for dataset in blend.datasets):
        if sampler.follows_group:
            sampler.rank, sampler.num_replicas = rank, ranks
        if (sampler.rank, sampler.num_replicas) != (rank, ranks):
            raise ChunkDataError(
                f"The sampler has rank={sampler.rank} and num_replicas={sampler.num_replicas}, "
                f"but the loader is rank {rank} of {ranks}: samples would repeat or be "
                "lost. Give the sampler the same numbers and start the process group; pass "
                "group= if not all processes are data-parallel, or distributed=False to run "
                "alone."
            )
        if has_own_order(sampler) and ranks > 1:  # for its check of the shares
            chunk_order(sampler, epoch, ranks, sampler.num_chunks)
