"""Answers that the processes of one user share through a folder, so that only one has to ask.

The Hub rations calls, and a ration belongs to a user or an address.
"""

import hashlib
import json
import os
import pathlib
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import filelock
from huggingface_hub import constants

KEPT_SECONDS = 3600
# After this, a process takes the one that is asking to be stuck, and asks for itself.
_TURN_SECONDS = 60
# How far apart the ranks of a job start.
_START_SECONDS = 60
_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(json|lock)")


def shared(
    question: object,
    ask: Callable[[], Any],
    seconds: float = KEPT_SECONDS,
    usable: Callable[[Any], bool] = lambda answer: True,
) -> Any:
    """The answer of the last `seconds`, or that of `ask`. Both it and the question are JSON.

    A folder that cannot be used only means that nothing is shared.
    """
    if not seconds:
        return ask()
    folder = _folder()
    path = os.path.join(folder, hashlib.sha256(json.dumps(question).encode()).hexdigest())
    with ExitStack() as turn:
        with suppress(OSError, NotImplementedError):  # A timeout is an OSError.
            os.makedirs(folder, 0o700, exist_ok=True)
            turn.enter_context(filelock.FileLock(f"{path}.lock", _TURN_SECONDS))
        # A file that its writer has not finished is no JSON.
        with suppress(OSError, TypeError, ValueError), open(f"{path}.json", "rb") as kept:
            given, answer = json.load(kept)
            if abs(time.time() - given) < seconds and usable(answer):
                return answer
        answer = ask()
        with suppress(OSError), open(f"{path}.json", "w", opener=_private) as text:
            text.write(json.dumps([time.time(), answer]))
        return answer


def branch_seconds() -> float:
    """For how long an answer that a new commit would change is shared. A lone process asks anew."""
    sizes = (os.environ.get(name, "1") for name in ("WORLD_SIZE", "SLURM_NTASKS"))
    return _START_SECONDS if any(size != "1" for size in sizes) else 0


def _folder() -> str:
    return os.path.join(constants.HF_ASSETS_CACHE, "chunkdata")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)  # An answer may be a signed link.


def forget_old() -> None:
    with suppress(OSError):
        for path in pathlib.Path(_folder()).iterdir():
            with suppress(OSError):  # Other processes do this too.
                is_ours = _FILE_NAME.fullmatch(path.name)
                if is_ours and time.time() - path.stat().st_mtime > KEPT_SECONDS:
                    path.unlink()
