"""A generation that lasts several optimizer steps, as a checkpoint from inside it keeps it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from trl.trainer.utils import pad

FILE_NAME = "chunkdata_completions.pt"


class Generation(NamedTuple):
    """TRL splits a generation into batches, and goes through those `iterations` times."""

    by_rank: Sequence[Sequence[dict[str, Any]]]
    step: int  # TRL's count of batches
    iterations: int

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(self._asdict(), folder / FILE_NAME)

    @classmethod
    def load(cls, folder: Path) -> "Generation | None":
        if not (path := folder / FILE_NAME).exists():
            return None
        with torch.serialization.safe_globals(_image_classes(path)):
            return cls(**torch.load(path, "cpu", weights_only=True))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The ranks, the batches of each, and the completions in a batch."""
        return len(self.by_rank), len(self.by_rank[0]), len(self.by_rank[0][0]["advantages"])

    def share(
        self, rank: int, shape: tuple[int, int, int], device: torch.device
    ) -> tuple[list[dict[str, Any]], int] | None:
        """A rank's batches and count in that shape, or None if the completions do not fit it."""
        if shape == self.shape:
            return send_to_device(list(self.by_rank[rank]), device), self.step
        ranks, batches, size = shape
        in_order = [inputs for turn in zip(*self.by_rank, strict=True) for inputs in turn]
        rows = [(inputs, at) for inputs in in_order for at in range(self.shape[2])]
        step, inside = divmod(self.step * batches, self.shape[1])
        # What fills a further dimension, as of vLLM's sampling masks, is not known.
        is_flat = all(getattr(each, "ndim", 0) <= 2 for each in in_order[0].values())
        if inside or len(rows) != ranks * batches * size or not is_flat:
            return None
        starts = range(rank * size, len(rows), ranks * size)
        return send_to_device([_joined(rows[at : at + size]) for at in starts], device), step


def _joined(rows: list[tuple[dict[str, Any], int]]) -> dict[str, Any]:
    """One batch from rows of several, which TRL has padded to different widths."""

    def column(name: str, first: Any) -> Any:
        if first is None or getattr(first, "ndim", None) == 0:  # It is the whole generation's.
            return first
        values = [inputs[name][at] for inputs, at in rows]
        if not torch.is_tensor(first):
            return values
        side = "left" if name.startswith("prompt") else "right"
        return torch.stack(values) if first.ndim == 1 else pad(values, padding_side=side)

    joined = {name: column(name, each) for name, each in rows[0][0].items() if name != "images"}
    # A rank whose prompts had no image has no such column.
    images: list[Any] = [
        inputs["images"][at] if inputs.get("images") else [] for inputs, at in rows
    ]
    return joined | ({"images": images} if any(images) else {})


def _image_classes(path: Path) -> list[Any]:
    """Prompts may hold PIL's images, which `torch.load` refuses unless their classes are named."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if not any(name.startswith("PIL.") for name in names):
        return []
    from PIL import Image

    Image.init()
    classes = [Image.Image]
    for each in classes:
        classes += each.__subclasses__()
    return classes
