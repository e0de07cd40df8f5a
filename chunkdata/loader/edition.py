"""The datasets as a loader reads them in an epoch: as given, or with a loaded state's defaults."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from chunkdata.data.blend import Blend
from chunkdata.data.dataset import ChunkDataset
from chunkdata.loader.migrate import unnamed_files
from chunkdata.loader.state import Setup
from chunkdata.loader.steering import Steering
from chunkdata.stream.excluding import Excluded, Names
from chunkdata.stream.geometry import Profile
from chunkdata.stream.source import Source


@dataclass
class Edition:
    blend: Blend
    profiles: dict[int, Profile] = field(default_factory=dict)  # of the sources probed so far
    _lengths: dict[int, "Edition"] = field(default_factory=dict)
    # By source: its exclusions, and what finds them, which keeps the lines that it has counted.
    _excluded: dict[str, tuple[list[Names], Excluded]] = field(default_factory=dict)

    @cached_property
    def setup(self) -> Setup:
        datasets = self.blend.sources
        settings = [
            {"data": each.data_settings(), "rows": each.row_settings()}
            for each in datasets.values()
        ]
        listings = [each.source().reader.listing() for each in datasets.values()]
        settings, mixing = json.loads(json.dumps(settings)), self.blend.fingerprint()
        return Setup(list(datasets), settings, listings, mixing)

    def as_saved(self, saved: Setup) -> "Edition":
        sources = dict(self.blend.sources)
        for name, kinds, listing in zip(saved.names, saved.settings, saved.listings, strict=True):
            if name in sources:
                data, reader = kinds["data"], sources[name].source().reader
                files = listing or unnamed_files(
                    reader.as_released(), str(data["data"]), data["chunks"]
                )
                sources[name] = sources[name].as_saved(data | kinds["rows"], files)
        is_same = sources == self.blend.sources
        return self if is_same else Edition(replace(self.blend, sources=sources))

    def at_length(self, seq_len: int) -> "Edition":
        """For a phase. 0 is the tasks' own."""
        if seq_len in (0, self.blend.seq_len):
            return self
        if seq_len not in self._lengths:
            sources = {name: each.at_length(seq_len) for name, each in self.blend.sources.items()}
            self._lengths[seq_len] = Edition(replace(self.blend, sources=sources))
        return self._lengths[seq_len]

    def source(
        self, name: str, dataset: ChunkDataset, steering: Steering, track_origins: bool = False
    ) -> Source:
        """The run's exclusions take the place of the dataset's, which are among them."""
        return replace(dataset.source(track_origins), excluded=self._finder(name, steering))

    def not_excluded(self, names: Mapping[str, Names], steering: Steering) -> dict[str, Names]:
        finders = {source: self._finder(source, steering) for source in names if names[source]}
        return {
            source: finder.lacking(names[source]) if finder else names[source]
            for source, finder in finders.items()
        }

    def _finder(self, name: str, steering: Steering) -> Excluded | None:
        if not (names := steering.excluded(name)):
            return None
        if name not in self._excluded or self._excluded[name][0] != names:
            finder = Excluded(names, *self.blend.sources[name].source().shelf)
            if name in self._excluded:
                finder.keep_counts(self._excluded[name][1])
            self._excluded[name] = names, finder
        return self._excluded[name][1]
