"""Where reading and building run: one pool of threads or processes for all sources."""

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from chunkdata.common.buffers import release_idle
from chunkdata.errors import ChunkDataError
from chunkdata.loading.threads import ThreadPool
from chunkdata.processes import WorkerProcess, dumps
from chunkdata.readers.pieces import Piece
from chunkdata.shuffling.building import Built, Job
from chunkdata.shuffling.recipe import Recipe

_BUILD_THREADS = 2
_FILL_THREADS = 4
_THREAD_SAFE_READS = 4


class _QueuedProcess(WorkerProcess):
    def __init__(self, number: int, payload: bytes, start_method: str) -> None:
        super().__init__(number, payload, start_method)
        self.thread = ThreadPool(f"worker-{number}", 1)

    def submit(self, *request: Any) -> "Future[Any]":
        return self.thread.submit(partial(self.call, *request))

    def close(self) -> None:
        self.thread.close()
        super().close()


class Workers:
    def __init__(self, recipes: Sequence[Recipe], processes: int, start_method: str) -> None:
        self.recipes = recipes
        self._chunks = [recipe.open_chunks() for recipe in recipes]
        payload = self._payload() if processes else b""
        self._processes = [_QueuedProcess(n, payload, start_method) for n in range(processes)]
        self._turns = itertools.cycle(self._processes)
        self.build_slots = processes or _BUILD_THREADS
        waiting = sum(not self.reads_in_place(source) for source in range(len(recipes)))
        self.fillers = ThreadPool("fill", min(1 + waiting, _FILL_THREADS))
        self._builders = ThreadPool("build", self.build_slots)
        self._readers = ThreadPool("read", max(map(self.reads_ahead, range(len(recipes)))))
        # One thread for a whole epoch, as an iterator over a database cursor demands.
        self._user_reader = ThreadPool("user-read", 1)

    def _payload(self) -> bytes:
        targets: dict[object, object] = {}
        for source, recipe in enumerate(self.recipes):
            targets["build", source] = replace(recipe.builder, exclusive=())
            if recipe.is_custom:
                targets["read", source] = self._chunks[source]
        try:
            return dumps(targets)
        except Exception as error:  # pickling raises whatever the objects do
            raise ChunkDataError(
                f"With num_workers > 0 the reader, transform and task must pickle: {error}. "
                "Define them at the top level of a module, or use num_workers=0."
            ) from error

    def reads_ahead(self, source: int) -> int:
        recipe = self.recipes[source]
        if not recipe.is_custom:
            return recipe.concurrency
        if self._processes:
            return 2 * len(self._processes)
        return _THREAD_SAFE_READS if getattr(recipe.reader, "thread_safe", False) else 1

    def reads_in_place(self, source: int) -> bool:
        """Local files are read by the thread that fills the cache: a hop costs more than a read."""
        return not self.recipes[source].is_custom and self.recipes[source].concurrency == 1

    def read_now(self, source: int, ticket: int, index: int, piece_size: int) -> Piece:
        return self._chunks[source].next_piece(ticket, index, piece_size)

    def read(self, source: int, ticket: int, index: int, piece_size: int) -> "Future[Piece]":
        arguments = ticket, index, piece_size
        if self._processes and self.recipes[source].is_custom:
            # A chunk stays with the process that has it open.
            process = self._processes[ticket % len(self._processes)]
            return process.submit(("read", source), "next_piece", *arguments)
        shared = not self.recipes[source].is_custom or self.reads_ahead(source) > 1
        pool = self._readers if shared else self._user_reader
        return pool.submit(partial(self.read_now, source, *arguments))

    def build(self, source: int, gather: Callable[[], Job]) -> "Future[Built]":
        builder = self.recipes[source].builder
        if self._processes and (builder.task or builder.transform):
            return next(self._turns).submit(("build", source), "build", gather())
        return self._builders.submit(lambda: builder.build(gather()))

    def close(self, grace: float) -> None:
        pools: list[Any] = [self.fillers, self._builders, self._readers, self._user_reader]
        for pool in [*pools, *self._processes]:
            pool.close()
        deadline = time.monotonic() + grace
        for pool in [*pools, *(process.thread for process in self._processes)]:
            pool.join(deadline)
        release_idle()
