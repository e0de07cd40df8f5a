"""Adapters override methods that their libraries do not promise to keep."""

import sys
from typing import Any

from chunkdata.errors import ChunkDataError


def release_of(package: str) -> tuple[int, ...]:
    return tuple(map(int, sys.modules[package].__version__.split(".")[:2]))


def check_hooks(owner: Any, *names: str) -> None:
    """An override of what a library has renamed is never called, and nothing would say so."""
    kind = owner if isinstance(owner, type) else type(owner)
    if missing := [name for name in names if not hasattr(owner, name)]:
        package = kind.__module__.partition(".")[0]
        raise ChunkDataError(
            f"chunkdata's adapter needs {kind.__name__}.{missing[0]}, which {package} "
            f"{sys.modules[package].__version__} does not have. Upgrade chunkdata, or install it "
            f"again with its extra, which brings a release of {package} that it supports."
        )
