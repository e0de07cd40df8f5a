"""The hardware, versions and data behind a set of figures."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.inputs import size_name

_PACKAGES = (
    *("torch", "numpy", "fastokens", "tokenizers", "transformers", "datasets", "trl", "torchdata"),
    *("litdata", "mosaicml-streaming", "zephon"),
)


def describe(data: Path) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    corpus = f"{size_name(data)} of JSONL"
    if (mix := data.with_name("mix.json")).exists():
        sizes = json.loads(mix.read_text())
        shares = (
            f"{size / sum(sizes.values()):.0%} {kind}" for kind, size in sizes.items() if size
        )
        corpus += f" with no paragraph twice: {', '.join(shares)}"
    return (
        f"- Hardware: {cores} cores of {(models or [platform.machine()])[0]}, {memory:.0f} GiB.\n"
        f"- Versions: Python {platform.python_version()}, {versions}.\n"
        f"- Corpus: {corpus}.\n"
        "- Cells give the median, and in brackets the range of the runs."
    )
