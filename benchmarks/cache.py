"""Prepared data, built once and kept under the git-ignored runs/ folder."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[1]
FOLDER = Path(os.environ.get("CHUNKDATA_RUNS") or ROOT / "runs").absolute() / "bench"


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """A folder that `build` has filled. One that was left half-built is built again."""
    folder = FOLDER / name
    done = FOLDER / f".{name}.done"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f".{name}.lock"):
        if not (done.exists() and folder.exists()):
            print(f"preparing {name}", file=sys.stderr, flush=True)
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder
