"""A mixture in which each row joins a sample of every source."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from chunkdata.arrays import Floats, Ints
from chunkdata.data.blend import Blend
from chunkdata.data.dataset import ChunkDataset
from chunkdata.data.iteration import ItemIterator
from chunkdata.data.mixing import RAN_OUT, Datasets, MixedDataset
from chunkdata.errors import ChunkDataError
from chunkdata.randomness import Rngs, derive, takes_rngs
from chunkdata.readers.memory import SequenceReader
from chunkdata.tally import Tally
from chunkdata.tasks.protocol import Task

_COUNTED_BYTES = 256 << 20  # of a source whose length is checked at the start
NO_PARALLEL_EXCLUSIONS = (
    "A ParallelDataset cannot exclude documents, since its transform needs a sample of every "
    "source. Let that transform mask them."
)


@dataclass(frozen=True)
class JoinedBlend(Blend):
    """The sources take the places of each row in turn."""

    method = "parallel"
    is_aligned: bool = False  # row n of each source must meet row n of the others

    @property
    def task(self) -> Task | None:
        return None

    @property
    def width(self) -> int:
        return len(self.sources)

    @property
    def makers(self) -> Ints:
        return np.arange(len(self.sources))

    def draw(self, numbers: Ints, weights: Floats, which: Ints) -> Ints:
        return numbers % self.width

    def judge_round(
        self, before: Tally, after: Tally, unfinished: list[str], is_inherited: bool
    ) -> dict[str, str]:
        if self.is_aligned:
            _refuse_gaps(Tally(after.left_out - before.left_out))
        if not unfinished:
            return {}
        if self.is_aligned and not is_inherited:
            raise ChunkDataError(_unequal_lengths(f"{unfinished} are longer than another"))
        return {
            "unequal lengths": "The epoch ended with the shortest source, so the rest of the "
            f"sources {unfinished} was not read. stats.sources says how much of each was."
        }


class ParallelDataset(MixedDataset):
    """One sample from each dataset at a time.

    Args:
        transform: Joins a tuple with one sample of each dataset. Without it, the tuple is the
            sample. If it has a parameter named `rngs`, it gets seeded generators.
        random_pairs: Any samples may meet, as they do if the datasets have different seeds, and
            the epoch ends with the shortest. Otherwise row n meets row n, which needs equal
            lengths, and `shuffle=False` on each dataset.
    """

    def __init__(
        self,
        datasets: Datasets,
        transform: Callable[..., Any] | None = None,
        *,
        random_pairs: bool = False,
    ) -> None:
        super().__init__(datasets)
        if any(dataset.exclude for dataset in self.datasets.values()):
            raise ValueError(NO_PARALLEL_EXCLUSIONS)
        self.random_pairs = bool(random_pairs)
        if transform is not None and not callable(transform):
            raise ValueError(f"transform must be a function, not {transform!r}.")
        self.transform = transform
        self._wants_rngs = transform is not None and takes_rngs(transform)

    def blend(self) -> JoinedBlend:
        seed = derive(*(dataset.chunk_sampler.seed for dataset in self.datasets.values()))
        weights = np.ones((1, len(self.datasets)))
        blend = JoinedBlend(self.datasets, weights, "first", seed, join=self._join)
        if self.random_pairs or len(self.datasets) == 1:
            return blend
        named = self.datasets.items()
        shuffled = [
            name for name, each in named if each.shuffle_cache or each.chunk_sampler.shuffle
        ]
        if not shuffled:
            sources = {name: each.paired() for name, each in named}
            return replace(blend, sources=sources, is_aligned=True, refusal=self._unevenness)
        if len({sampler.seed for sampler in self._samplers}) > 1:
            return blend
        refusal = (
            f"The sources {shuffled} are each shuffled on their own, so row n of one would not "
            "meet row n of the others. Open all with shuffle=False, or keep fields that belong "
            "together in one record. If any samples may meet, pass random_pairs=True."
        )
        return replace(blend, refusal=refusal)

    @cached_property
    def _unevenness(self) -> str:
        """As far as the start can tell. Otherwise the end of the shortest source does."""
        lengths = {name: _length(each.paired()) for name, each in self.datasets.items()}
        known = {name: length for name, length in lengths.items() if length is not None}
        return _unequal_lengths(f"have {known} samples") if len(set(known.values())) > 1 else ""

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
        """With no lockstep, each rank and worker ends with its own shortest share.

        Sources are cut into chunks at different rows. So where their order pairs them, each rank
        and worker reads all of them, and keeps its share of the pairs.
        """
        blend = self.blend()
        if blend.refusal:
            raise ChunkDataError(blend.refusal)
        datasets, key = blend.datasets, (blend.seed, self.epoch, "row")
        in_order = not any(each.shuffle_cache for each in datasets)
        iterators = [each.iterate_lap(0, 1 / blend.width, is_whole=in_order) for each in datasets]
        rows = self._aligned(iterators) if blend.is_aligned else zip(*iterators, strict=False)
        stream, streams = datasets[0].own_stream()
        own = itertools.islice(rows, stream, None, streams) if in_order else rows
        numbered = zip(itertools.count(stream, streams), own, strict=False)
        return (self._join(samples, Rngs(*key, number)) for number, samples in numbered)

    def _aligned(self, iterators: list[ItemIterator]) -> Iterator[tuple[Any, ...]]:
        for samples in itertools.zip_longest(*iterators, fillvalue=RAN_OUT):
            for iterator in iterators:
                _refuse_gaps(iterator.tally)
            if any(each is RAN_OUT for each in samples):
                pairs = zip(self.datasets, samples, strict=True)
                longer = [name for name, each in pairs if each is not RAN_OUT]
                raise ChunkDataError(_unequal_lengths(f"{longer} are longer than another"))
            yield samples


def _length(dataset: ChunkDataset) -> int | None:
    """None unless its records are its rows, and counting them is quick."""
    source, records, room = dataset.source(), 0, 4 * _COUNTED_BYTES  # once unpacked
    reader, builder = source.reader, source.builder
    if builder.task or builder.filters:
        return None
    if type(dataset.chunk_reader) is SequenceReader:
        return len(dataset.chunk_reader.samples)
    if reader.is_custom or reader.size > _COUNTED_BYTES:
        return None
    needs = builder.needs()
    with suppress(ChunkDataError):  # The run reports faults and gaps, each in its own words.
        for piece in (p for n in range(len(reader)) for p in builder.pieces(reader, needs, n)):
            records, room = records + len(piece.records), room - int(piece.sizes.sum())
            if room < 0 or +piece.tally.left_out:
                return None
        return records
    return None


def _unequal_lengths(found: str) -> str:
    return (
        f"The ParallelDataset's sources {found}, so row n of one may not belong to row n of the "
        "others. Mend the data. To pair them as they are and end with the shortest, pass "
        "random_pairs=True, which keeps the order of unshuffled sources."
    )


def _refuse_gaps(tally: Tally) -> None:
    """For sources that are paired by their order."""
    if gaps := (+tally.left_out).keys() - {"drop_last_rows", "skipped_rows"}:
        raise ChunkDataError(
            f"A source of the ParallelDataset has left samples out ({', '.join(sorted(gaps))}), so "
            "its later rows would meet the wrong ones. Keep every sample. If all sources leave out "
            "the same rows, or any samples may meet, pass random_pairs=True."
        )
