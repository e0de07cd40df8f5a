"""From a recipe to its loaders.

The whole file is checked before any tokenizer is loaded or any data is listed.
"""

import os
import re
from typing import Any

from chunkdata.arguments import check_count, suggest
from chunkdata.data.combined import CombinedDataset
from chunkdata.data.dataset import ChunkDataset
from chunkdata.loader.loader import ChunkLoader
from chunkdata.recipe.nodes import Node
from chunkdata.recipe.options import blaming, entries_of, hints_of, values_of
from chunkdata.recipe.reading import read_yaml
from chunkdata.recipe.sources import ACCESS, RecipeSource
from chunkdata.recipe.tasks import RecipeTasks
from chunkdata.recipe.validation import refuse_empty_sides, refuse_leaks, validation_loader

_MOST_STREAMS = 1 << 16
_KEYS = "task", "seed", "streams", "drop_last", "batching_method", "sources", "phases"

_LEAST = {"global_batch": 1, "seq_len": 2}


def load_recipe(path: str | os.PathLike[str], *, batch_size: int, **options: Any) -> ChunkLoader:
    """The loader of a recipe.

    Takes the options of `ChunkLoader`, and those for remote files, such as `storage_options`.
    """
    access = _take_access("load_recipe", options)
    recipe = _Recipe(path)
    mixture = recipe.mix(recipe.open(access)["train"])
    return ChunkLoader(mixture, batch_size, **recipe.of_loader | options)


def load_validation(
    path: str | os.PathLike[str], *, batch_size: int, **options: Any
) -> dict[str, ChunkLoader]:
    """For each source of a recipe that has `validation`, a loader of the rows that it holds out.

    Every iteration gives the same rows, on any ranks. Takes the options of `load_recipe`.
    """
    access = _take_access("load_validation", options)
    recipe = _Recipe(path)
    shares = {name: source.held_out_share for name, source in recipe.sources.items()}
    if not any(shares.values()):
        raise recipe.top["sources"].error("No source holds rows out. Give one `validation: 0.01`.")
    return {
        name: validation_loader(name, dataset, shares[name], batch_size, **options)
        for name, dataset in recipe.open(access)["validation"].items()
    }


def holds_rows_out(path: str | os.PathLike[str]) -> bool:
    """Whether a source of the recipe has `validation`."""
    return any(source.held_out_share for source in _Recipe(path).sources.values())


def _take_access(caller: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options for remote files. Those that stay are the loader's."""
    access = {name: options.pop(name) for name in ACCESS.keys() & options.keys()}
    known = hints_of(ChunkLoader).keys() - {"dataset"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(
            f"{caller} has no option {unknown[0]!r}; what decides the rows goes in the recipe. "
            + suggest(unknown[0], known | ACCESS.keys())
        )
    return access


class _Recipe:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = os.path.expanduser(path)
        folder = os.path.dirname(os.path.abspath(path))
        self.top = top = entries_of(read_yaml(path), _KEYS, ("task", "sources"))
        self.of_loader = values_of(top, {"drop_last": bool})
        if "streams" in top:
            self.of_loader["streams"] = top["streams"].whole(1)
            if self.of_loader["streams"] > _MOST_STREAMS:
                raise top["streams"].expected(f"at most {_MOST_STREAMS}")

        self._seed, tasks = values_of(top, {"seed": int}), RecipeTasks(top["task"], folder)
        nodes = top["sources"].entries()
        self.sources = {
            name: RecipeSource(node, tasks, folder, nodes.keys() - {name})
            for name, node in nodes.items()
        }
        limits = {name: each.max_passes for name, each in self.sources.items() if each.max_passes}
        self._of_mixture = self._seed | values_of(top, {"batching_method": str})
        if "phases" in top:
            self._of_mixture["phases"] = _read_phases(top["phases"], nodes)
            self._of_mixture["max_passes"] = limits
        elif limits:
            node = self.sources[next(iter(limits))].nodes["max_passes"]
            raise node.error(
                "max_passes needs phases. Without them, every source is delivered once."
            )

    def open(self, access: dict[str, Any]) -> dict[str, dict[str, ChunkDataset]]:
        """By side, "train" or "validation", the dataset of each source."""
        opened: dict[str, dict[str, ChunkDataset]] = {}
        for name, source in self.sources.items():
            sides = source.open(self._seed, access)
            if source.held_out_share:
                refuse_empty_sides(name, source, sides)
            for side, dataset in sides.items():
                opened.setdefault(side, {})[name] = dataset
        refuse_leaks(self.sources, opened["train"])
        return opened

    def mix(self, datasets: dict[str, ChunkDataset]) -> CombinedDataset:
        others = dict(self.top)
        sources = others.pop("sources")
        named = {repr(name): node for name, node in sources.entries().items()}
        for number, phase in enumerate(others["phases"].items() if "phases" in others else (), 1):
            named |= {f"Phase {number}'s {key}": node for key, node in phase.entries().items()}
        with blaming(sources, named | others):
            return CombinedDataset(datasets, **self._of_mixture)


def _read_phases(node: Node, sources: dict[str, Node]) -> list[dict[str, Any]]:
    phases: list[dict[str, Any]] = []
    for each in node.items():
        entries = entries_of(each, ("tokens", "weights", *_LEAST), ("tokens", "weights"))
        tokens = entries["tokens"]
        if re.fullmatch(r"[0-9]+\.[0-9]{3}", text := tokens.text()):
            raise tokens.expected("written with no point between its thousands")
        with blaming(tokens, {}):
            count = check_count("tokens", text)
        given = [key for key in _LEAST if key in entries and not entries[key].is_nothing]
        shape = {key: entries[key].whole(_LEAST[key]) for key in given}
        phases.append({"tokens": count, "weights": _weights(entries["weights"], sources)} | shape)
    used = {name for phase in phases for name, weight in phase["weights"].items() if weight}
    for name, source in sources.items():
        if name not in used:
            raise source.error(
                f"No phase uses the source {name!r}. Give it a weight, or remove it."
            )
    return phases


def _weights(node: Node, sources: dict[str, Node]) -> dict[str, float]:
    weights, in_percent = {}, set()
    for name, each in node.entries(sources, noun="source").items():
        weights[name] = each.number("a weight such as 0.8, 4 or 80%")
        if weights[name]:
            in_percent.add(each.text().endswith("%"))
    if not in_percent:
        raise node.error("These weights are all 0. Raise one.")
    # Three times 33% is meant as thirds.
    if True in in_percent and (False in in_percent or abs(sum(weights.values()) - 1) > 0.011):
        raise node.error(
            "Weights in percent must all have the sign, and add up to 100%. Plain numbers need not "
            "add up to anything."
        )
    return weights
