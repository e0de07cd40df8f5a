"""TRL's supervised fine-tuning trainer."""

from typing import Any

from chunkdata.common.checks import require
from chunkdata.integrations.transformers import ChunkTrainer

require("trl", "trl", "ChunkSFTTrainer")
from datasets import Dataset  # noqa: E402
from transformers import Trainer  # noqa: E402
from trl.trainer.sft_config import SFTConfig  # noqa: E402
from trl.trainer.sft_trainer import SFTTrainer  # noqa: E402

__all__ = ["ChunkSFTTrainer"]

_DATA_SETTINGS = ("packing", "padding_free", "assistant_only_loss", "completion_only_loss")


class ChunkSFTTrainer(ChunkTrainer, SFTTrainer):
    """An `SFTTrainer` fed as `ChunkTrainer` is. The loader's task tokenizes, masks and packs."""

    def __init__(self, model: Any, args: SFTConfig, **options: Any) -> None:
        if not isinstance(args, SFTConfig):
            raise ValueError(f"args must be an SFTConfig, not a {type(args).__name__}.")
        unused = [name for name in _DATA_SETTINGS if getattr(args, name, None)]
        if unused := unused + ["formatting_func"] * bool(options.get("formatting_func")):
            raise ValueError(
                f"{', '.join(unused)} would have no effect, since the loader's task makes the "
                "rows. Leave it out, and use the options of chunkdata.SFT."
            )
        args.dataset_kwargs = {"skip_prepare_dataset": True}
        super().__init__(model, args, **options)

    def _stand_in(self, dataset: Any) -> Any:
        # SFTTrainer takes only its own kind of dataset, and looks at the first row.
        return None if dataset is None else Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})

    def evaluate(self, *args: Any, **options: Any) -> Any:
        # SFTTrainer's own only prepares and inspects the dataset first.
        return Trainer.evaluate(self, *args, **options)
