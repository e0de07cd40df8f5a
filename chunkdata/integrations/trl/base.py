"""What the adapters for TRL share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from datasets import Dataset
from transformers import Trainer

from chunkdata.chat.registry import make_renderer
from chunkdata.errors import ChunkDataError, release_of
from chunkdata.integrations.transformers import ChunkTrainer

# As in setup.cfg. TRL changes what its private methods take and return from release to release.
_RELEASES = (1, 20), (1, 21)
_ROW_SETTINGS = ("packing", "padding_free", "assistant_only_loss", "completion_only_loss")


class TrlTrainer(ChunkTrainer):
    """Comes before one of TRL's trainers among the bases."""

    _config: ClassVar[type[Any]]
    processing_class: Any

    def __init__(self, model: Any, args: Any = None, **options: Any) -> None:
        _check_release()
        if not isinstance(args, self._config):
            raise ValueError(f"args must be {self._config.__name__}, not {type(args).__name__}.")
        unused = [name for name in _ROW_SETTINGS if getattr(args, name, None)]
        if unused := unused + ["formatting_func"] * bool(options.get("formatting_func")):
            raise ValueError(
                f"{', '.join(unused)} would have no effect, since the loader's task makes the "
                "rows. Leave it out, and use the task's options."
            )
        super().__init__(model, args, **options)
        if getattr(args, "chat_template_path", None):
            self._check_template()

    def _check_bases(self) -> None:
        """TRL's trainer does make its own batches, and this class sees to that."""

    def _heeds_count(self) -> bool:
        return True  # TRL works the loss out itself.

    def _check_template(self) -> None:
        if not (used := getattr(self.train_dataset.task, "renderer", None)):
            return
        wanted = make_renderer(used.tokenizer, chat_template=self.processing_class.chat_template)
        if wanted.settings()["chat_template"] != used.settings().get("chat_template"):
            raise ValueError(
                "chat_template_path gives the saved tokenizer another template than the loader's "
                "task trains with. Leave it out, and set tokenizer.chat_template, or call "
                "trl.clone_chat_template, before you make the task."
            )

    def _stand_in(self, dataset: Any, args: Any) -> Any:
        # TRL takes only its own kind of dataset, and looks at the first row.
        return Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})

    def _prepare_dataset(self, dataset: Any, *args: Any, **options: Any) -> Any:
        return dataset

    def evaluate(self, *args: Any, **options: Any) -> Any:
        # TRL's own only prepares and inspects the dataset first.
        return Trainer.evaluate(self, *args, **options)

    @contextmanager
    def _gathering(self, real: "RealRows") -> Iterator[None]:
        """TRL's metrics come from what it gathers, so they then leave out the filler."""
        self.accelerator, accelerator = real, self.accelerator
        try:
            yield
        finally:
            self.accelerator = accelerator


def _check_release() -> None:
    if (found := release_of("trl")) not in _RELEASES:
        known = " and ".join(f"{major}.{minor}" for major, minor in _RELEASES)
        raise ChunkDataError(
            f"chunkdata's trainers override private methods of TRL {known}, and this is TRL "
            f"{found[0]}.{found[1]}. Install one of those, or upgrade chunkdata."
        )


class RealRows:
    """An accelerator that gathers only real rows, of which ranks have different numbers.

    This rank's tensors have `slots` rows, or a multiple, and the first `real` of them count.
    `means` says that a lone float is a mean over those rows, not a sum.
    """

    def __init__(self, accelerator: Any, real: int, slots: int, *, means: bool = False) -> None:
        self._accelerator, self._slots, self._means = accelerator, slots, means
        self.counts = accelerator.gather(torch.tensor([real], device=accelerator.device))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, values: torch.Tensor) -> Any:
        values, counts = values.detach(), self.counts
        if not values.ndim:
            gathered = self._accelerator.gather(values[None])
            weighed = self._means and values.is_floating_point()
            return gathered.repeat_interleave(counts if weighed else counts.clamp(max=1))
        counts = counts * (len(values) // self._slots)
        padded = values.new_zeros(int(counts.max()), *values.shape[1:])
        padded[: len(values)] = values[: len(padded)]
        gathered = self._accelerator.gather(padded)
        return gathered[(torch.arange(len(padded)).to(counts) < counts[:, None]).flatten()]

    gather_for_metrics = gather
