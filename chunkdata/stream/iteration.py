"""One stream's rows, one by one: how a dataset is iterated outside a ChunkLoader."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from chunkdata.errors import ChunkDataError, differences, warn
from chunkdata.reporting import Tally
from chunkdata.stream.position import (
    Geometry,
    Mark,
    Position,
    Route,
    advance,
    route_from_format_1,
    route_from_json,
)
from chunkdata.stream.source import Part, Source
from chunkdata.tasks.protocol import items_of

FORMAT_VERSION = 2
_ROWS_AT_ONCE = 16


class StreamIterator(Iterator[Any]):
    """Stream `lane` of `lanes`. Its state serves `StatefulDataLoader`.

    `settings()` is what must be the same for a state to fit.
    """

    def __init__(
        self,
        source: Source,
        settings: Callable[[], dict[str, Any]],
        share: float,
        *,
        epoch: int,
        lap: int,
        ranks: int,
        lanes: int,
        lane: int,
    ) -> None:
        self._source, self._settings = source, settings
        self._ranks, self._lanes, self._lane = ranks, lanes, lane
        self._start(epoch, lap, source.geometry(share), (Position(0, lane),), 0)

    def _start(self, epoch: int, lap: int, geometry: Geometry, route: Route, rows: int) -> None:
        self._epoch, self._lap, self._geometry, self._route = epoch, lap, geometry, route
        self._mark: Mark | None = None
        self._rows, self._taken = rows, 0  # before the current block, and of it
        self._items = self._generate()

    def __next__(self) -> Any:
        return next(self._items)

    def _generate(self) -> Iterator[Any]:
        part, total = Part(self._lanes, (self._geometry,)), Tally()
        streams = self._source.streams(part, self._epoch, self._lap, ranks=self._ranks)
        for mark, rows, *_ in streams.blocks(self._route, self._rows):
            self._route, self._rows = self._position()
            self._mark, self._taken = mark, 0
            total.add(mark.tally or Tally())
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                for item in items_of(streams.builder.task, rows[start : start + _ROWS_AT_ONCE]):
                    self._taken += 1
                    yield item
        # There is no `stats` here to hold the counts.
        if total.is_unexpected:
            warn(total.describe())

    def _position(self) -> tuple[Route, int]:
        route = advance(self._route, self._mark, self._taken) if self._mark else self._route
        return route, self._rows + self._taken

    def state_dict(self) -> dict[str, Any]:
        position = [self._epoch, self._lap, self._geometry, *self._position()]
        return {"version": FORMAT_VERSION, "state": json.dumps([self._settings(), *position])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") not in (1, FORMAT_VERSION):
            raise ChunkDataError(
                f"The state has version {state.get('version')!r}, and this chunkdata reads up to "
                f"{FORMAT_VERSION}. Upgrade chunkdata."
            )
        saved, epoch, lap, geometry, route, *rows = json.loads(state["state"])
        if found := differences(saved, self._settings(), ("in the state", "here")):
            raise ChunkDataError(
                f"The state does not fit this dataset: {found}. Restore the settings. To resume "
                "on other ranks or workers, use ChunkLoader."
            )
        route = route_from_json(route) if rows else route_from_format_1(route, 0, self._lane)
        self._start(epoch, lap, Geometry(*geometry), route, sum(rows))
