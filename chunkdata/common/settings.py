"""Comparing settings: between ranks, and between a saved state and a loader."""

from collections.abc import Mapping
from typing import Any


def differences(first: Mapping[str, Any], second: Mapping[str, Any], names: tuple[str, str]) -> str:
    """Each setting that differs, with both values; empty if none does."""
    return "; ".join(
        f"{key} is {first.get(key)!r} {names[0]} but {second.get(key)!r} {names[1]}"
        for key in dict.fromkeys([*first, *second])
        if first.get(key) != second.get(key)
    )
