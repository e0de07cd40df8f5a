"""The datasets as a loader reads them in an epoch: as given, or with a loaded state's defaults."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property

from chunkdata.loader.migrate import unnamed_files
from chunkdata.loader.state import Setup
from chunkdata.mixing import Blend
from chunkdata.stream.geometry import Profile


@dataclass
class Edition:
    blend: Blend
    profiles: dict[int, Profile] = field(default_factory=dict)  # of the sources probed so far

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
