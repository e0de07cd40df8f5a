"""A mixture's phases, as the user gives them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from chunkdata.arguments import check_count, check_int, check_keys
from chunkdata.data.blend import StepShape, checked_weights
from chunkdata.data.dataset import ChunkDataset


class Phases(NamedTuple):
    """As `Blend` has them."""

    weights: list[tuple[float, ...]]
    ends: tuple[int, ...] = ()
    shapes: tuple[StepShape, ...] = ()


def checked_phases(phases: Any, datasets: Mapping[str, ChunkDataset]) -> Phases:
    lengths = {each.task and each.task.seq_len for each in datasets.values()}
    if None in lengths or len(lengths) > 1:
        raise ValueError(
            "Phases count rows times seq_len, so all sources need tasks of one seq_len."
        )
    if not isinstance(phases, Sequence) or not phases:
        raise ValueError(f"phases must be a list of at least one phase, not {phases!r}.")
    weights, tokens, shapes, names = [], [], [], tuple(datasets)
    for number, phase in enumerate(phases, 1):
        title = f"Phase {number}"
        if not isinstance(phase, Mapping) or not isinstance(phase.get("weights"), Mapping):
            raise ValueError(f'{title} must be like {{"tokens": "2B", "weights": {{...}}}}.')
        check_keys(title, phase, ("tokens", "weights", *StepShape._fields))
        check_keys(f"{title}'s weights", map(str, phase["weights"]), names)
        tokens.append(check_count(f"{title}'s tokens", phase.get("tokens")))
        weights.append(checked_weights(dict.fromkeys(names, 0) | dict(phase["weights"]), names))
        rows, length = phase.get("global_batch"), phase.get("seq_len")
        rows = 0 if rows is None else check_int(f"{title}'s global_batch", rows)
        length = 0 if length is None else _checked_length(f"{title}'s seq_len", length, datasets)
        shapes.append(StepShape(rows, length))
    ends = tuple(itertools.accumulate(tokens))
    return Phases(weights, ends, tuple(shapes) if any(map(any, shapes)) else ())


def _checked_length(title: str, given: Any, datasets: Mapping[str, ChunkDataset]) -> int:
    length = check_int(title, given, 2)
    for name, dataset in datasets.items():
        assert dataset.task is not None
        if length == dataset.task.seq_len:
            continue
        if obstacle := dataset.task.why_not(length):
            cause = f"has {obstacle}"
        elif dataset.source().reader.is_one_shot:
            cause = "can be read only once, and its open rows would have to be packed anew"
        else:
            continue
        raise ValueError(f"{title} cannot be {length}: the source {name!r} {cause}.")
    return length
