"""One lane's rows, one by one: how a dataset is iterated outside a ChunkLoader."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from chunkdata.common.settings import differences
from chunkdata.common.tally import Tally
from chunkdata.errors import ChunkDataError, warn
from chunkdata.shuffling.blocks import Mark
from chunkdata.shuffling.places import Geometry, Place
from chunkdata.shuffling.recipe import Route
from chunkdata.tasks.protocol import items_of

FORMAT_VERSION = 1
_ROWS_AT_ONCE = 64


class LaneIterator(Iterator[Any]):
    """Its state serves `StatefulDataLoader`.

    `route(geometry, epoch, lap, place=...)` gives the lane's way from a place on, and `settings()`
    what must be the same for a state to fit.
    """

    def __init__(
        self,
        route: Callable[..., Route],
        settings: Callable[[], dict[str, Any]],
        geometry: Geometry,
        epoch: int,
        lap: int,
    ) -> None:
        self._route, self._settings = route, settings
        self._start(geometry, epoch, lap, Place())

    def _start(self, geometry: Geometry, epoch: int, lap: int, place: Place) -> None:
        self._geometry, self._epoch, self._lap, self._place = geometry, epoch, lap, place
        self._mark: Mark | None = None
        self._taken = 0
        self._items = self._generate()

    def __next__(self) -> Any:
        return next(self._items)

    def _generate(self) -> Iterator[Any]:
        route = self._route(self._geometry, self._epoch, self._lap, place=self._place)
        task, total = route.recipe.builder.task, Tally()
        for mark, rows in route.blocks():
            self._place, self._mark, self._taken = self._current_place(), mark, 0
            total.add(mark.tally or Tally())
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                for item in items_of(task, rows[start : start + _ROWS_AT_ONCE]):
                    self._taken += 1
                    yield item
        # There is no `stats` here to hold the counts.
        if total.is_unexpected:
            warn(total.describe())

    def _current_place(self) -> Place:
        if self._mark is None:
            return self._place
        return self._mark.advance(self._place, self._taken, deal=0)

    def state_dict(self) -> dict[str, Any]:
        position = [self._epoch, self._lap, self._geometry, self._current_place()]
        return {"version": FORMAT_VERSION, "state": json.dumps([self._settings(), *position])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") != FORMAT_VERSION:
            raise ChunkDataError(
                f"The state has version {state.get('version')!r}, and this chunkdata reads "
                f"{FORMAT_VERSION}. Upgrade chunkdata."
            )
        saved, epoch, lap, geometry, place = json.loads(state["state"])
        if found := differences(saved, self._settings(), ("in the state", "here")):
            raise ChunkDataError(
                f"The state does not fit this dataset: {found}. Restore the settings. To resume "
                "on other ranks or workers, use ChunkLoader."
            )
        self._start(Geometry(*geometry), epoch, lap, Place.from_json(place))
