"""Whether the sources of a mixture can train one model, and share a batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chunkdata.batch.fields import Carried
from chunkdata.data.dataset import ChunkDataset
from chunkdata.readers.subset import unsplit


def sharing_batches(datasets: Mapping[str, ChunkDataset]) -> dict[str, ChunkDataset]:
    """Any source's task may then make the batches, so each gets the fields of all."""
    _check_layouts(datasets)
    _check_processors(datasets)
    tasks = {name: each.task for name, each in datasets.items() if each.task}
    if not any(task.carried for task in tasks.values()):
        return dict(datasets)
    shared = Carried.merged({name: task.carried for name, task in tasks.items()})
    return {
        name: datasets[name].with_task(
            task.with_settings({"carried": replace(task.carried, shared=shared)})
        )
        for name, task in tasks.items()
    }


def _check_layouts(datasets: Mapping[str, ChunkDataset]) -> None:
    layouts = {name: each.task and each.task.layout for name, each in datasets.items()}
    (first, layout), *others = layouts.items()
    for name, other in others:
        if other != layout:
            raise ValueError(
                f"The sources {first!r} and {name!r} make rows that cannot share a batch "
                f"({layout} and {other}). Give them the same task settings, or pass "
                'batching_method="per_stream".'
            )


def _check_processors(datasets: Mapping[str, ChunkDataset]) -> None:
    tasks = {name: each.task for name, each in datasets.items() if each.task}
    used = {task.processor.settings(): name for name, task in tasks.items() if task.processor}
    if len(used) > 1:
        raise ValueError(
            f"The sources {[*used.values()]} have different processors, so their images cannot "
            'share a batch. Give them one, or pass batching_method="per_stream".'
        )


def check_tokenizers(datasets: Mapping[str, ChunkDataset]) -> None:
    used: dict[str, Any] = {
        name: getattr(each.task, "tokenizer", None) for name, each in datasets.items()
    }
    prints: dict[str, Any] = {
        name: used[name].fingerprint
        if used[name]
        else getattr(unsplit(dataset.chunk_reader), "recorded_tokenizer", None)
        for name, dataset in datasets.items()
    }
    known = [name for name, fingerprint in prints.items() if fingerprint]
    # A tokenizer also matches those that it has only added tokens to.
    largest = max(known, key=lambda name: int(prints[name].split()[0]), default="")
    for name in known:
        if prints[name] != prints[largest] and not (
            used[largest] and used[largest].matches(prints[name])
        ):
            raise ValueError(
                f"The sources {largest!r} and {name!r} have different tokenizers "
                f"({prints[largest]} and {prints[name]}), so one id would stand for two "
                "tokens. Give them the same tokenizer, or tokenize the files again."
            )
