"""Pixels, made in the pool for the batches that this rank's trainer is about to take.

A row's pixels weigh 10,000 times its ids, so a round of them fits in no memory. Work goes only as
far as the next batch with images, and a little beyond, so that no thread idles at that batch's end.
It begins when a batch is first taken, and moves on only as batches are taken. So steps that are
skipped decode nothing.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from itertools import islice

import torch

from chunkdata.batch.batch import Batch
from chunkdata.batch.images import with_pixels, work_for
from chunkdata.data.blend import Blend
from chunkdata.errors import ChunkDataError
from chunkdata.images.pixels import Pixels, Processed
from chunkdata.images.processor import Processor
from chunkdata.loader.batches import Batches
from chunkdata.loader.rounds import Round
from chunkdata.stream.pool import Pool
from chunkdata.stream.threads import forget_locals

UNDECODABLE = "undecodable_image"

# Beyond the next batch with images: so many bytes, or else a call for each further thread.
_AHEAD_BYTES = 48 << 20
_MOST_BATCHES = 8


class _Making:
    """One batch's calls of the processor. The thread that ends the last joins them."""

    def __init__(self, batch: Batch, processor: Processor, cuda_device: int | None) -> None:
        self.batch, self.work, self._cuda_device = batch, work_for(batch, processor), cuda_device
        self.sizes = [*map(self.work.bytes_of, self.work.calls)]
        self.begun, self.done = 0, Future[Pixels]()
        self._results: dict[int, Processed | Exception] = {}
        self._lock = threading.Lock()
        if not self.sizes:
            self.done.set_result(self.work.join([]))

    def make(self, number: int) -> None:
        result: Processed | Exception
        try:
            result = self.work.make(self.work.calls[number])
        except Exception as error:  # The trainer raises it, at its own step.
            forget_locals(result := error)
        with self._lock:
            self._results[number] = result
            if len(self._results) < len(self.sizes):
                return
        try:
            self.done.set_result(self._joined())
        except Exception as error:
            self.done.set_exception(error)

    def _joined(self) -> Pixels:
        made = []
        for result in map(self._results.pop, range(len(self.sizes))):
            if isinstance(result, Exception):
                raise result
            made.append(result)
        pins = self._cuda_device is not None
        # Or pinning memory would create a context on GPU 0 for every rank.
        with torch.cuda.device(self._cuda_device) if pins else nullcontext():
            return self.work.join(made, pins)


class _Coming:
    """A batch to come. It lasts as long as its round."""

    def __init__(self, without_pixels: Callable[[], Batch], processor: Processor) -> None:
        self.without_pixels, self.processor = without_pixels, processor
        self.making: _Making | None = None


class PixelsAhead:
    def __init__(self, pool: Pool, cuda_device: int | None, timeout: float) -> None:
        self._pool, self._cuda_device, self._timeout = pool, cuda_device, timeout
        self._queue: deque[weakref.ref[_Coming]] = deque()
        self._is_wanted = False
        self._lock = threading.Lock()

    def expect(self, coming: Sequence[_Coming]) -> None:
        """Those of the next round."""
        with self._lock:
            while self._queue and self._queue[0]() is None:  # Its round was skipped.
                self._queue.popleft()
                self._is_wanted = False
            self._queue += map(weakref.ref, coming)
            if self._is_wanted:
                self._begin()

    def take(self, coming: _Coming) -> Batch:
        with self._lock:
            self._move_to(coming)
            self._is_wanted = True
            self._begin()
        making = coming.making
        assert making is not None
        if not self._pool.wait(making.done, self._timeout):
            raise ChunkDataError(
                f"The images of a batch were not ready within {self._timeout:g} s. If their store "
                "or the processor is only slow, raise the loader's timeout."
            )
        with self._lock:
            coming.making = None
            self._queue.popleft()
            self._begin()
        return with_pixels(making.batch, coming.processor, making.done.result())

    def _move_to(self, coming: _Coming) -> None:
        if not any(each() is coming for each in self._queue):  # as after a `peek`
            self._queue.appendleft(weakref.ref(coming))
        while (passed := self._queue[0]()) is not coming:
            if passed:
                passed.making = None
            self._queue.popleft()

    def _begin(self) -> None:
        is_next, size, calls = True, 0, 0
        for coming in filter(None, [each() for each in islice(self._queue, _MOST_BATCHES)]):
            if coming.making is None:
                coming.making = _Making(
                    coming.without_pixels(), coming.processor, self._cuda_device
                )
            making = coming.making
            for number, own in enumerate(making.sizes):
                if not is_next:
                    size, calls = size + own, calls + 1
                    if size > _AHEAD_BYTES and calls >= self._pool.threads:
                        return
                if number == making.begun:
                    self._pool.make_pixels(partial(making.make, number))
                    making.begun += 1
            is_next &= not making.sizes


class WithPixels(Batches):
    """A round's batches, in place of those that only have references."""

    def __init__(self, batches: Batches, processors: list[Processor], ahead: PixelsAhead) -> None:
        self.provenance, self._ahead = batches.provenance, ahead
        lookups = (partial(batches.__getitem__, step) for step in range(len(batches)))
        self._batches = [*map(_Coming, lookups, processors)]
        ahead.expect(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, step: int) -> Batch:
        return self._ahead.take(self._batches[step])


def with_images(
    rounds: Iterator[Round], blend: Blend, pool: Pool, cuda_device: int | None, timeout: float
) -> Iterator[Round]:
    """The same rounds, unless a task has a processor."""
    own = blend.processors
    if (first := next(filter(None, own), None)) is None:
        return rounds
    ahead = PixelsAhead(pool, cuda_device, timeout)

    def expected(made: Round) -> Round:
        # A task that has no processor may make batches of another's rows.
        processors = [own[maker] or first for maker in made.course.plan.makers.tolist()]
        return made._replace(batches=WithPixels(made.batches, processors, ahead))

    return map(expected, rounds)
