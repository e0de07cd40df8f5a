"""What all datasets of several sources share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from chunkdata.data.blend import Blend
from chunkdata.data.dataset import ChunkDataset
from chunkdata.data.epochs import EpochDataset
from chunkdata.data.sampler import DistributedChunkSampler
from chunkdata.errors import ChunkDataError

Datasets = Sequence[ChunkDataset] | Mapping[str, ChunkDataset]

RAN_OUT = object()  # in place of a source's next item


def empty_source(name: str, where: str = "") -> ChunkDataError:
    return ChunkDataError(f"The source {name!r} has no rows{where}. Remove it, or check its data.")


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
            if not dataset.source().reader.size:
                raise empty_source(name)
        self.follow(self.epoch)

    def __repr__(self) -> str:
        names = ", ".join(map(repr, list(self.datasets)[:5]))
        more = f" and {len(self.datasets) - 5} more" * (len(self.datasets) > 5)
        first = next(iter(self.datasets.values()))
        return f"{type(self).__name__}({names}{more}; the first is {first!r})"

    @abstractmethod
    def blend(self) -> Blend: ...

    @cached_property
    def _samplers(self) -> list[DistributedChunkSampler]:
        return [dataset.chunk_sampler for dataset in self.datasets.values()]


def _identity(dataset: ChunkDataset) -> object:
    """Equal for datasets that give the same rows in the same order."""
    reader = dataset.source().reader
    files = tuple(file.path for file, _ in getattr(reader, "files", ()))
    data = (files, reader.fingerprint()) if files else id(dataset.chunk_reader)
    return data, id(dataset.transform), dataset.chunk_sampler.seed, repr(dataset.row_settings())


def blend_of(dataset: object) -> Blend:
    if isinstance(dataset, MixedDataset):
        return dataset.blend()
    if isinstance(dataset, ChunkDataset):
        # "0" is also the name of the first source of a list, so a run can add sources later.
        return Blend({"0": dataset}, np.ones((1, 1)), is_mixture=False)
    raise ValueError(
        "dataset must be a ChunkDataset, CombinedDataset or ParallelDataset, not a "
        f"{type(dataset).__name__}. Wrap other data in a reader, such as SequenceReader."
    )
