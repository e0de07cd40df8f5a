"""KTO. Its KL term is estimated from one batch of each rank, as TRL does it."""

from typing import Any

import torch
from trl.trainer.kto_config import KTOConfig
from trl.trainer.kto_trainer import KTOTrainer

from chunkdata.batch.batch import Batch
from chunkdata.integrations.checks import check_hooks
from chunkdata.integrations.trl.means import MeanTrainer, sequence_inputs
from chunkdata.tasks.unpaired import Unpaired, UnpairedBatch


class ChunkKTOTrainer(MeanTrainer, KTOTrainer):
    """A `KTOTrainer` fed as `ChunkTrainer` is, by an `Unpaired` task."""

    _config, _task, _examples = KTOConfig, Unpaired, "answers with their labels"

    def __init__(self, model: Any, ref_model: Any = None, args: Any = None, **options: Any) -> None:
        check_hooks(KTOTrainer, "_compute_kl_logps")
        if getattr(args, "precompute_ref_log_probs", False):
            raise ValueError(
                "precompute_ref_log_probs cannot know the mismatched answers of the KL term, which "
                "are made as rows stream by. Unset it. With a peft_config, the reference needs no "
                "second model in memory."
            )
        super().__init__(model, args, ref_model=ref_model, **options)

    def _places(self, batch: UnpairedBatch) -> tuple[int, torch.Tensor]:
        return int(batch["answer_weight"].sum()), _real_places(batch)

    def _example_inputs(self, batch: UnpairedBatch, places: torch.Tensor) -> dict[str, Any]:
        inputs = sequence_inputs(batch, places)
        inputs["label"] = batch["is_desirable"][places[:, 0] // batch["input_ids"].shape[1]]
        if self.calculate_KL:
            others = sequence_inputs(mismatched := batch.mismatched(), _real_places(mismatched))
            inputs |= {f"KL_{name}": tensor for name, tensor in others.items()}
        return inputs

    def _compute_kl_logps(self, model: Any, batch: Any) -> Any:
        """TRL takes the mean of the ranks' means, and ranks may have unlike numbers of rows."""
        logps = super()._compute_kl_logps(model, batch)  # type: ignore[no-untyped-call]
        counts = self._counts[self._counts > 0].float()
        return logps if logps is None or not len(counts) else logps * (len(logps) / counts.mean())


def _real_places(batch: Batch) -> torch.Tensor:
    is_real = batch["attention_mask"].bool()
    places = torch.arange(is_real.numel()).view_as(is_real).where(is_real, -1)
    return places[is_real[:, 0]] if is_real.any() else torch.tensor([[0, 1]])
