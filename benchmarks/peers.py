"""The peers, installed in a folder of their own that borrows torch from the test environment."""

import hashlib
import os
import subprocess
import sys
import types
from pathlib import Path
from typing import Any

from benchmarks.cache import ROOT, cached

REQUIREMENTS = Path(__file__).with_name("peers.txt")
NO_CALLS_HOME = {
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Settings of litdata's Pipeline. 64 lanes are its default.
PIPELINES: dict[str, dict[str, Any]] = {
    "litdata Pipeline, 1 lane": {"num_lanes": 1},
    "litdata Pipeline, 64 lanes": {},
    "litdata Pipeline, 2 lanes in 2 threads": {
        "num_lanes": 2,
        "num_workers": 2,
        "runner": "thread",
    },
}


def peers_folder() -> Path:
    def install(folder: Path) -> None:
        pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"
        subprocess.run([*pip, "--target", folder, "--requirement", REQUIREMENTS], check=True)

    return cached(f"peers-{hashlib.sha256(REQUIREMENTS.read_bytes()).hexdigest()[:8]}", install)


def peers_environment() -> dict[str, str]:
    """Environment variables for a process that can import the peers and this checkout."""
    path = os.pathsep.join(map(str, (ROOT, peers_folder())))
    return os.environ | NO_CALLS_HOME | {"PYTHONPATH": path}


def use_peers() -> None:
    """Let this process, and those that it starts, import the peers."""
    os.environ.update(peers_environment())
    if (folder := str(peers_folder())) not in sys.path:
        sys.path.append(folder)


def import_mosaic() -> Any:
    # Its ready-made datasets, which are not used here, need torchvision and an old transformers.
    for name in ("streaming.vision", "streaming.text", "streaming.multimodal"):
        sys.modules.setdefault(name, types.ModuleType(name))
    import streaming

    return streaming
