"""A recipe's phases."""

import re
from typing import Any

from chunkdata.arguments import check_count
from chunkdata.recipe.nodes import Node
from chunkdata.recipe.options import blaming, entries_of

_LEAST = {"global_batch": 1, "seq_len": 2}


def read_phases(node: Node, sources: dict[str, Node]) -> list[dict[str, Any]]:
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
