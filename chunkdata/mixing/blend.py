"""What a loader needs to know of any dataset: its sources, and how to draw from them."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from chunkdata.common.arrays import Floats, Ints
from chunkdata.dataset import ChunkDataset, EpochDataset
from chunkdata.errors import ChunkDataError
from chunkdata.mixing.schedule import quotas
from chunkdata.readers.base import as_piece_reader

Datasets = Sequence[ChunkDataset] | Mapping[str, ChunkDataset]


@dataclass(frozen=True)
class Blend:
    sources: dict[str, ChunkDataset]
    # `[step, source]` for steps counted over all epochs.
    weights: Callable[[Ints], Floats]
    method: Literal["stratified", "per_stream", "parallel"] = "stratified"
    # The epoch ends when "all" sources have run out, when the "first" has, or "never".
    until: Literal["all", "first", "never"] = "all"
    seed: int = 0
    join: Callable[..., Any] | None = None  # of "parallel": makes one sample from one of each
    is_mixture: bool = True  # False for a plain ChunkDataset

    def quotas(self, weights: Floats, steps: Ints, sizes: Ints) -> Ints:
        """The rows `[step, source, rank]` of these steps, for each rank's batch size."""
        if self.method == "parallel" or len(self.sources) == 1:
            return np.broadcast_to(sizes, (*weights.shape, len(sizes))).copy()
        if self.method == "stratified":
            return quotas(weights, steps, sizes, self.seed)
        return quotas(weights, steps, np.ones(1, np.int64), self.seed) * sizes

    def settings(self) -> dict[str, Any]:
        """What ranks must agree on. A resume may change all of it."""
        weights = self.weights(np.zeros(1, np.int64))[0].tolist()
        mixing = [self.method, self.until]
        return {"weights": weights, "the way of mixing": mixing, "the mixture's seed": self.seed}

    def cache_shares(self) -> list[float]:
        """Sources share one memory budget, in proportion to their weights."""
        weights = self.weights(np.zeros(1, np.int64))[0]
        return list((weights / weights.sum()).tolist())


@dataclass(frozen=True)
class FixedWeights:
    values: tuple[float, ...]

    def __call__(self, steps: Ints) -> Floats:
        return np.tile(np.array(self.values, np.float64), (len(steps), 1))


def source_size(dataset: ChunkDataset) -> int:
    """In the unit of `Piece.extent`: stored bytes, or chunks for a custom reader."""
    reader = as_piece_reader(dataset.chunk_reader)
    return dataset.chunk_sampler.num_chunks if reader is None else reader.size


def empty_source(name: str, where: str = "") -> ChunkDataError:
    return ChunkDataError(f"The source {name!r} has no rows{where}. Remove it, or check its data.")


def _identity(dataset: ChunkDataset) -> object:
    """Equal for datasets that give the same rows in the same order."""
    reader = as_piece_reader(dataset.chunk_reader)
    files = tuple(file.path for file, _ in getattr(reader, "files", ()))
    data = (files, reader.fingerprint()) if reader and files else id(dataset.chunk_reader)
    return data, id(dataset.transform), dataset.chunk_sampler.seed, repr(dataset.row_settings())


class MixedDataset(EpochDataset):
    """A dataset of named sources, all in the same epoch."""

    def __init__(self, datasets: Datasets) -> None:
        named = datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
        self.datasets: dict[str, ChunkDataset] = {str(name): dataset for name, dataset in named}
        if not self.datasets:
            raise ValueError("datasets is empty. Give at least one ChunkDataset.")
        names: dict[object, str] = {}
        for name, dataset in self.datasets.items():
            if not isinstance(dataset, ChunkDataset):
                raise ValueError(
                    f"The source {name!r} is a {type(dataset).__name__}. Sources must be "
                    "ChunkDatasets, as open_dataset makes them."
                )
            if (other := names.setdefault(_identity(dataset), name)) != name:
                raise ValueError(
                    f"The sources {other!r} and {name!r} are the same data. "
                    "List it once; to see more of it, give it a weight."
                )
            if not source_size(dataset):
                raise empty_source(name)
        self._set_epoch(self.epoch)

    @abstractmethod
    def blend(self) -> Blend: ...

    @property
    def epoch(self) -> int:
        return next(iter(self.datasets.values())).epoch

    def _set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets.values():
            dataset.reset(epoch)


def blend_of(dataset: object) -> Blend:
    if isinstance(dataset, MixedDataset):
        return dataset.blend()
    if isinstance(dataset, ChunkDataset):
        # "0" is also the name of the first source of a list, so a run can add sources later.
        return Blend({"0": dataset}, FixedWeights((1,)), is_mixture=False)
    raise ValueError(
        "dataset must be a ChunkDataset, CombinedDataset or ParallelDataset, not a "
        f"{type(dataset).__name__}. Wrap other data in a reader, such as SequenceReader."
    )
