"""Finding loader states in the checkpoints, files and folders that the user gives."""

import json
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from chunkdata.errors import ChunkDataError
from chunkdata.loader.ledger import Ledger
from chunkdata.loader.state import Setup, decode_state

_Given = Mapping[str, Any] | str | os.PathLike[str]
States = _Given | Sequence[_Given] | None

_SUFFIXES = ".json", ".pt", ".pth", ".ckpt", ".pkl", ".bin", ".tar"
_LARGEST_JSON = 256 << 20
_SIGN = b"format_version"


class Snapshot(NamedTuple):
    """A decoded state, with its name for messages."""

    name: str
    ledger: Ledger
    setup: Setup
    checkpoint: object = None  # equal for states that were saved together

    @property
    def step(self) -> int:
        """The first optimizer step that lies wholly after it."""
        return self.ledger.next_step


def read_states(given: States) -> list[Snapshot]:
    """From states, checkpoints that hold them, and their files and folders. Ordered by step."""
    found: list[Snapshot] = []
    for each in [given] if isinstance(given, str | os.PathLike | Mapping) else given or ():
        if isinstance(each, Mapping):
            name, states = "what was given", list(_within("a given state", each))
        else:
            path = Path(name := os.fspath(each)).expanduser()
            files = filter(_may_hold_one, sorted(path.rglob("*"))) if path.is_dir() else [path]
            states = [state for file in files for state in _within(str(file), _load(file))]
        if not states:
            raise ChunkDataError(
                f"There is no loader state in {name}. Save loader.state_dict() as JSON or with "
                "torch.save, alone or in a checkpoint."
            )
        found += states
    return sorted(found, key=lambda state: state.step)


def _within(name: str, value: Any) -> Iterator[Snapshot]:
    pending, visited, checkpoint = [value], set(), object()
    while pending:
        value = pending.pop()
        if not isinstance(value, Mapping | list | tuple) or id(value) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, Mapping) and {"format_version", "position"} <= value.keys():
            try:
                yield Snapshot(name, *decode_state(value), checkpoint)
            except ChunkDataError as error:
                raise ChunkDataError(f"{name}: {error}") from error
        else:
            pending += value.values() if isinstance(value, Mapping) else value


def _may_hold_one(file: Path) -> bool:
    """Passes over the weights, arguments and tokenizers of a checkpoint's folder."""
    if file.suffix not in _SUFFIXES or not file.is_file():
        return False
    if file.suffix == ".json":
        return file.stat().st_size <= _LARGEST_JSON and _SIGN in file.read_bytes()
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return any(_SIGN in archive.read(name) for name in names)


def _load(file: Path) -> Any:
    try:
        if zipfile.is_zipfile(file):
            return torch.load(file, "cpu", weights_only=True, mmap=True)
        if file.stat().st_size > _LARGEST_JSON:
            raise ValueError(f"it has more than {_LARGEST_JSON:,} bytes")
        return json.loads(file.read_bytes())
    except pickle.UnpicklingError as error:
        raise ChunkDataError(
            f"{file} holds objects that cannot be loaded without running their code. If you trust "
            "it, load it yourself, and save the loader's state from it as JSON."
        ) from error
    except (ValueError, RuntimeError) as error:
        raise ChunkDataError(
            f"{file} is neither whole JSON nor a whole file of torch.save ({error}). Name another, "
            "or move it out of the folder."
        ) from error
