"""Several sources, read side by side."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from chunkdata.common.seeding import Rngs, derive, takes_rngs
from chunkdata.errors import ChunkDataError
from chunkdata.mixing.blend import Blend, Datasets, FixedWeights, MixedDataset


class ParallelDataset(MixedDataset):
    """One sample from each dataset at a time. The epoch ends with the shortest.

    Args:
        transform: Joins a tuple with one sample of each dataset. Without it, the tuple is the
            sample. If it has a parameter named `rngs`, it gets seeded generators.
    """

    def __init__(self, datasets: Datasets, transform: Callable[..., Any] | None = None) -> None:
        super().__init__(datasets)
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function, not {transform!r}.")
        self.transform = transform
        self._wants_rngs = transform is not None and takes_rngs(transform)

    def blend(self) -> Blend:
        seed = derive(*(dataset.chunk_sampler.seed for dataset in self.datasets.values()))
        weights = FixedWeights((1,) * len(self.datasets))
        return Blend(self.datasets, weights, "parallel", "first", seed, self._join)

    def _join(self, samples: tuple[Any, ...], rngs: Rngs) -> Any:
        if self.transform is None:
            return samples
        try:
            joined = self.transform(samples, **({"rngs": rngs} if self._wants_rngs else {}))
        except Exception as error:
            raise ChunkDataError(
                f"Joining samples of {list(self.datasets)} failed with {type(error).__name__}: "
                f"{error}. The samples were {repr(samples)[:200]}."
            ) from error
        if joined is None:
            raise ChunkDataError(
                "A ParallelDataset's transform returned None, but it cannot drop samples: the step "
                "is planned already. Drop them in the transform of a source."
            )
        return joined

    def _iterate(self) -> Iterator[Any]:
        """With no lockstep, each rank and worker ends with its own shortest share."""
        worker, share = get_worker_info(), 1 / len(self.datasets)
        lanes = [dataset.lane_iterator(0, share) for dataset in self.datasets.values()]
        rank = next(iter(self.datasets.values())).chunk_sampler.rank
        key = self.blend().seed, self.epoch, rank, "worker", worker.id if worker else 0
        return (
            self._join(samples, Rngs(*key, number))
            for number, samples in enumerate(zip(*lanes, strict=False))
        )
