"""What a dataset and a mixture share: an epoch, and what the user has asked of it."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from chunkdata.arguments import check_int
from chunkdata.data.sampler import (
    DistributedChunkSampler,
    choose_epoch,
    epoch_choices,
    follow_epoch,
)


class Requests(NamedTuple):
    """What the user has asked of a dataset so far. It does not know its loaders, so they look."""

    choices: int  # of an epoch
    epoch: int  # the last one chosen
    resets: int
    restarts: int  # resets that named no epoch


class EpochDataset(IterableDataset[Any]):
    """It has epochs, `reset`, and `next(dataset)`."""

    _resets = _restarts = 0
    _iterator: Iterator[Any] | None = None

    @property
    @abstractmethod
    def _samplers(self) -> list[DistributedChunkSampler]:
        """They hold the epoch."""

    @property
    def epoch(self) -> int:
        return self._samplers[0].epoch

    def follow(self, epoch: int) -> None:
        """Go to a loader's epoch. That is no request, so other loaders stay where they are."""
        for sampler in self._samplers:
            follow_epoch(sampler, epoch)
        self._iterator = None

    def requests(self) -> Requests:
        return Requests(*epoch_choices(self._samplers[0]), self._resets, self._restarts)

    @abstractmethod
    def _iterate(self) -> Iterator[Any]: ...

    def reset(self, epoch: int | None = None) -> None:
        """Rewind to the start of `epoch`, or of the current one."""
        if epoch is not None:
            epoch = check_int("epoch", epoch, 0)
            for sampler in self._samplers:
                choose_epoch(sampler, epoch)
        self._resets += 1
        self._restarts += epoch is None
        self._iterator = None

    def __iter__(self) -> Iterator[Any]:
        self._iterator = self._iterate()
        return self._iterator

    def __next__(self) -> Any:
        return next(self._iterator or iter(self))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_iterator": None}
