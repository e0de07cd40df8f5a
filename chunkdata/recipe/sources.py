"""A recipe's sources."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from chunkdata.data.dataset import ChunkDataset
from chunkdata.load import open_dataset
from chunkdata.readers.filters import Filters
from chunkdata.readers.opening import open_for
from chunkdata.readers.options import FormatOptions
from chunkdata.readers.subset import split
from chunkdata.recipe.nodes import Node, YamlError
from chunkdata.recipe.options import beside, blaming, entries_of, hints_of, values_of
from chunkdata.recipe.tasks import RecipeTasks, keys_of
from chunkdata.storage.listing import list_files

ACCESS = {name: hint for name, hint in hints_of(list_files).items() if name != "paths"}
_OF_READER = ACCESS | hints_of(FormatOptions) | {"chunk_bytes": int | str, "on_error": str}
_OF_READER |= dict.fromkeys(("disk_cache", "dtype"), str | None)
_OF_DATASET = {
    "cache_bytes": int | str,
    "shuffle": bool,
    "shuffle_cache": bool,
    "seed": int,
    "filters": Any,
}
_OWN_KEYS = "paths", "max_passes", "validation", "exclude", "task"
_SHARE = "the share to hold out, below 1, such as 0.05 or 5%"
_PASSES = "a number above 0, such as 4 or 2.5"


class RecipeSource:
    """Making one checks its keys. No tokenizer is loaded and no data listed before `open`."""

    def __init__(
        self, node: Node, tasks: RecipeTasks, folder: str, others: Collection[str]
    ) -> None:
        """`others` names the recipe's other sources."""
        self._tasks, self._folder, self._others = tasks, folder, others
        if not isinstance(node.content, dict):
            node = replace(node, content={"paths": node})
        self._kind, inherited = tasks.of_source(node.entries().get("task"))
        of_task = keys_of(self._kind)
        self.nodes = entries_of(node, {*_OWN_KEYS, *_OF_READER, *_OF_DATASET, *of_task}, ["paths"])
        self._of_task = inherited | {k: each for k, each in self.nodes.items() if k in of_task}
        tasks.values(self._kind, self._of_task)  # to check them

        self._paths = [beside(folder, each.text()) for each in self.nodes["paths"].items()]
        self._of_reader = reading = values_of(self.nodes, _OF_READER)
        if reading.get("disk_cache"):
            reading["disk_cache"] = beside(folder, reading["disk_cache"])
        if isinstance(mounts := reading.get("mounts"), dict):
            reading["mounts"] = {beside(folder, key): url for key, url in mounts.items()}

        self._of_dataset = values_of(self.nodes, _OF_DATASET)
        with blaming(self.nodes.get("filters", node), {}):
            self.filters = Filters.of(self._of_dataset.get("filters"))
        self.held_out_share = share.number(_SHARE) if (share := self.given("validation")) else 0.0
        if share and self.held_out_share >= 1:
            raise share.expected(_SHARE)
        self.max_passes = limit.number(_PASSES) if (limit := self.given("max_passes")) else None
        if limit and not self.max_passes:
            raise limit.expected(_PASSES)

    def given(self, key: str) -> Node | None:
        node = self.nodes.get(key)
        return None if node is None or node.is_nothing else node

    def open(self, seed: dict[str, Any], access: dict[str, Any]) -> dict[str, ChunkDataset]:
        """Its side "train", and "validation" if it has one."""
        task = self._tasks.make(self._kind, self._of_task)
        with blaming(self.nodes["paths"], self.nodes):
            reader = open_for(self._paths, self.filters, **self._of_reader | access)
            sides = {"train": reader}
            if share := self.held_out_share:
                # Not by the run's seed: runs that are compared need the same held-out rows.
                sides = split(reader, {"train": 1 - share, "validation": share})
            options = seed | self._of_dataset
            datasets = {name: open_dataset(side, task, **options) for name, side in sides.items()}
        if (node := self.given("exclude")) and node.content != []:
            trained, *held_out = datasets.values()
            self._exclude(trained, node)
            for dataset in held_out:  # It has the same files, and the names may be millions.
                dataset.exclude, dataset.excluded = trained.exclude, trained.excluded
        return datasets

    def _exclude(self, dataset: ChunkDataset, node: Node) -> None:
        """A list has names. A single text may also be the path of a file of names."""
        entries = node.items()
        names = [_name_in(each) for each in entries]
        given = names if isinstance(node.content, list) else names[0]
        try:
            with blaming(entries[0], {}):
                dataset.read_exclusions(given, self._folder, self._others)
        except YamlError:
            if middle := len(entries) // 2:  # Halving finds the line of the name at fault.
                for half in (entries[:middle], entries[middle:]):
                    self._exclude(dataset, replace(node, content=half))
            raise


def _name_in(node: Node) -> Any:
    if not isinstance(node.content, dict):
        return node.text()
    if len(node.content) == 1 and "file" not in node.content:  # as in web: a.jsonl, line 3
        ((source, name),) = node.content.items()
        return f"{source}: {name.text()}"
    return node.value(Any)  # an origin, as in {file: a.jsonl, line: 3}
