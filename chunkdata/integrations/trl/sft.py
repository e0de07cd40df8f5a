"""SFT, which needs no more than a right count of tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from chunkdata.integrations.trl.base import TrlTrainer


class ChunkSFTTrainer(TrlTrainer, SFTTrainer):
    """An `SFTTrainer` fed as `ChunkTrainer` is. The loader's task tokenizes, masks and packs."""

    _config = SFTConfig
    _total_train_tokens: int
    _padding = 0  # that TRL will count as tokens, in the batches of this step

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        self._padding = 0
        samples = super().get_batch_samples(epoch_iterator, num_batches, device)
        padding = self.accelerator.gather(torch.tensor([self._padding], device=device))
        self._total_train_tokens -= int(padding.sum()) // self.get_tp_size()
        return samples

    def _model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = super()._model_inputs(batch)
        if "segment_ids" in batch:
            mask = inputs.get("attention_mask")
            counted = inputs["position_ids"].numel() if mask is None else int(mask.sum())
            self._padding += counted - int(batch["segment_ids"].count_nonzero())
        return inputs
