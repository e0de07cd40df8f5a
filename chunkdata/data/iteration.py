"""One stream's rows, one by one: how a dataset is iterated outside a ChunkLoader."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

import msgspec
import numpy as np

from chunkdata.errors import ChunkDataError, differences, warn
from chunkdata.readers.subset import advice_on_key
from chunkdata.stream.geometry import Geometry
from chunkdata.stream.migrate import migrate_iterator
from chunkdata.stream.position import ALGORITHM, FORMAT_VERSION, Mark, Position, Route, advance
from chunkdata.stream.reading import Reading
from chunkdata.stream.source import Part, Source
from chunkdata.tally import Tally
from chunkdata.tasks.protocol import items_of
from chunkdata.tasks.rows import FILLED, VOID

_ROWS_AT_ONCE = 16


class _Bookmark(msgspec.Struct, frozen=True):
    epoch: int
    lap: int
    geometry: Geometry
    route: Route
    rows: int = 0  # that came before


class _Dataset(Protocol):
    def source(self) -> Source: ...
    def data_settings(self) -> dict[str, Any]: ...
    def row_settings(self) -> dict[str, Any]: ...
    def released_defaults(self) -> dict[str, Any]: ...
    def as_saved(self, settings: Mapping[str, Any]) -> "_Dataset": ...


class ItemIterator(Iterator[Any]):
    """The items of stream number `stream` of `streams`. Its state serves `StatefulDataLoader`."""

    def __init__(
        self,
        dataset: _Dataset,
        share: float,
        epoch: int,
        lap: int,
        ranks: int = 1,
        stream: int = 0,
        streams: int = 1,
    ) -> None:
        self._dataset, self._source = dataset, dataset.source()
        self._known_settings: dict[str, Any] = {}
        self._ranks, self._streams, self._stream = ranks, streams, stream
        self._start(_Bookmark(epoch, lap, self._source.geometry(share), (Position(0, stream),)))

    def _settings(self) -> dict[str, Any]:
        if not self._known_settings:
            own = self._dataset.data_settings() | self._dataset.row_settings()
            layout = {"ranks times workers": self._streams, "rank and worker": self._stream}
            self._known_settings = own | layout | {"algorithm": ALGORITHM}
        return self._known_settings

    def _start(self, bookmark: _Bookmark) -> None:
        self._bookmark = bookmark  # before the current block
        self._mark: Mark | None = None
        self._taken = 0  # of that block
        self.tally = Tally()
        self._items = self._generate()

    def __next__(self) -> Any:
        return next(self._items)

    def _reading(self, geometry: Geometry, epoch: int, lap: int) -> Reading:
        return self._source.reading(
            Part(self._streams), geometry, epoch, lap, order_ranks=self._ranks, is_alone=True
        )

    def _generate(self) -> Iterator[Any]:
        bookmark, total = self._bookmark, self.tally
        reading = self._reading(bookmark.geometry, bookmark.epoch, bookmark.lap)
        for mark, rows, *_ in reading.blocks(bookmark.route, bookmark.rows):
            self._bookmark, self._mark, self._taken = self._now(), mark, 0
            known = set(total.doubts)
            total.add(mark.tally or Tally())
            for reason in total.doubts.keys() - known:
                warn(total.warnings()[reason])
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                places = start + np.flatnonzero(some.counts[:, FILLED] != VOID)
                items = items_of(reading.builder.task, some)
                for row, item in zip(places.tolist(), items, strict=True):
                    self._taken = row + 1
                    yield item
            self._taken = len(rows)
        if total.left_out and not self._now().rows and self._is_all_empty():
            raise ChunkDataError(total.no_rows(bookmark.epoch))
        # There is no `stats` here to hold the counts.
        if replace(total, left_out=total.left_out - total.doubts).is_unexpected:
            warn(total.describe())

    def _is_all_empty(self) -> bool:
        """Given that this stream is."""
        source = self._source
        return self._streams == 1 or not (source.reader.is_one_shot or source.has_rows())

    def _now(self) -> _Bookmark:
        bookmark = self._bookmark
        route = advance(bookmark.route, self._mark, self._taken) if self._mark else bookmark.route
        return msgspec.structs.replace(bookmark, route=route, rows=bookmark.rows + self._taken)

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"settings": self._settings(), "place": self._now()}
        saved["files"] = self._source.reader.listing()
        return {"version": FORMAT_VERSION, "state": json.dumps(msgspec.to_builtins(saved))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version = state.get("version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise ChunkDataError(
                f"The state has version {version!r}, and this chunkdata reads up to "
                f"{FORMAT_VERSION}. Upgrade chunkdata."
            )
        saved = json.loads(state["state"])
        if version != FORMAT_VERSION:
            geometry = self._bookmark.geometry
            saved = migrate_iterator(saved, self._stream, geometry, self._fit, self._reading)
        self._fit(saved["settings"])
        reader, listing = self._source.reader, saved.get("files")
        if listing and listing != reader.listing() and (found := str(reader.compare([listing]))):
            raise ChunkDataError(f"The state does not fit this dataset: {found}. Restore them.")
        self._start(msgspec.convert(saved["place"], _Bookmark))

    def _fit(self, saved: dict[str, Any]) -> None:
        self._dataset = self._dataset.as_saved(saved)
        self._source, self._known_settings = self._dataset.source(), {}
        saved = self._dataset.released_defaults() | saved
        if found := differences(saved, self._settings(), ("in the state", "here")):
            advice = advice_on_key(saved.get("data"), self._settings()["data"])
            raise ChunkDataError(
                f"The state does not fit this dataset: {found}. {advice}Restore the settings. To "
                "resume on other ranks or workers, use ChunkLoader."
            )
