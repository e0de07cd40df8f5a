"""DPO and reward models.

TRL's own loss runs on a batch's real pairs, a side a row, so all of its options work. Its mean is
then weighed by this batch's share of the step's pairs. Packed pairs reach the model as they are,
and only its values for each token are laid out a side a row:

    the model sees   c0 c0 r0 r0 r0 c1 r1 r1        TRL sees   c0 c0 .
                                                               c1 .  .
                                                               r0 r0 r0
                                                               r1 r1 .
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.dpo_config import DPOConfig
from trl.trainer.dpo_trainer import DPOTrainer
from trl.trainer.reward_config import RewardConfig
from trl.trainer.reward_trainer import RewardTrainer

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.integrations.feeding import check_loader
from chunkdata.integrations.hooks import check_hooks
from chunkdata.integrations.trl.base import RealRows, TrlTrainer
from chunkdata.loader.loader import ChunkLoader
from chunkdata.tasks.batch import targets_of
from chunkdata.tasks.preference import Preference, PreferenceBatch

_NO_PREDICTIONS = (
    "Ranks have different numbers of pairs, whose logits Trainer cannot gather for predict or "
    "compute_metrics. evaluate() reports TRL's metrics."
)


class _PairTrainer(TrlTrainer):
    loss_is_scaled_for_ga: Any = True
    _gathers_means = False
    _metrics: Any

    def __init__(self, model: Any, args: Any = None, **options: Any) -> None:
        if options.get("compute_metrics"):
            raise ValueError(_NO_PREDICTIONS)
        super().__init__(model, args, **options)

    def _fit_together(self, loader: ChunkLoader, args: Any) -> None:
        self._check_pairs("train_dataset", loader)
        super()._fit_together(loader, args)

    def _evaluation_feed(self, loader: Any) -> Any:
        self._check_pairs("eval_dataset", loader)
        return super()._evaluation_feed(loader)

    def _check_pairs(self, name: str, loader: ChunkLoader) -> None:
        check_loader(name, loader)
        if not isinstance(loader.task, Preference) or loader.collate_fn:
            raise ValueError(
                f"{name} must give pairs: make it with chunkdata.Preference(tokenizer, seq_len) as "
                "the task, and no collate_fn."
            )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        raise ValueError(_NO_PREDICTIONS)

    def _inputs(self, loader: ChunkLoader, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            pairs = int(batch["pair_weight"].sum())
            yield self._pair_inputs(batch, _places_of(batch, pairs)) | {"pairs": pairs}

    def _pair_inputs(self, batch: PreferenceBatch, places: torch.Tensor) -> dict[str, Any]:
        raise NotImplementedError

    def _targets_in(self, inputs: Any) -> int:
        return int(inputs["pairs"])

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The step's pairs for each process, since their gradients are averaged."""
        if self._loss_sums is not None:
            return None
        mine = torch.tensor([sum(inputs["pairs"] for inputs in batch_samples)], device=device)
        return self.accelerator.gather(mine).float().mean()

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs = dict(inputs)
        pairs = inputs.pop("pairs")
        real = RealRows(self.accelerator, pairs, max(pairs, 1), means=self._gathers_means)
        with self._gathering(real):
            result = super().compute_loss(model, inputs, return_outputs)
        # TRL logs the plain mean of these lists, which is then one over pairs, not batches.
        repeats = int(real.counts.sum()) - 1
        for values in self._metrics["train" if self.model.training else "eval"].values():
            values += values[-1:] * repeats
        if num_items_in_batch is None:
            return result
        share = pairs / num_items_in_batch
        return (result[0] * share, result[1]) if return_outputs else result * share


def _places_of(batch: PreferenceBatch, pairs: int) -> torch.Tensor:
    """A row for each real side: where its tokens are in the flattened batch, and then -1.

    A rank with no pair must still join in the step, so it gets two tokens of padding a side.
    """
    if not pairs:
        return torch.tensor([[0, 1], [0, 1]])
    real = batch["segment_ids"] > 0
    positions = batch["position_ids"][real]
    if "side_ids" in batch:
        sides, width = batch["side_ids"], int(positions.max()) + 1
    else:
        sides, width = (real[:, :1].cumsum(0) - 1).expand_as(real), real.shape[1]
    places = torch.full((2 * pairs, width), -1)
    places[sides[real], positions] = real.flatten().nonzero()[:, 0]
    return places


class ChunkDPOTrainer(_PairTrainer, DPOTrainer):
    """A `DPOTrainer` fed as `ChunkTrainer` is, by a `Preference` task, packed or not."""

    _config = DPOConfig

    def __init__(self, model: Any, ref_model: Any = None, args: Any = None, **options: Any) -> None:
        check_hooks(DPOTrainer, "_compute_loss")
        if getattr(args, "precompute_ref_log_probs", False):
            raise ValueError(
                "precompute_ref_log_probs stores a column beside the dataset, and a loader's pairs "
                "are made as they stream by. Unset it. With a peft_config, the reference needs no "
                "second model in memory."
            )
        super().__init__(model, args, ref_model=ref_model, **options)

    def _pair_inputs(self, batch: PreferenceBatch, places: torch.Tensor) -> dict[str, Any]:
        mask = (places >= 0).long()
        ids, targets = (batch[name].flatten()[places] for name in ("input_ids", "completion_mask"))
        inputs: dict[str, Any] = {"input_ids": ids * mask, "attention_mask": mask}
        inputs["completion_mask"] = targets * mask
        if not targets.any():  # The mean over no targets would be NaN, which no weight removes.
            inputs["completion_mask"][:, 1] = 1
        if "side_ids" in batch:
            labelled = batch.map(lambda tensor: tensor)
            labelled["labels"] = targets_of(batch)
            del labelled["num_items_in_batch"]
            inputs["packed"] = places, [labelled.for_model(each) for each in self._models()]
        return inputs

    def _models(self) -> list[Any]:
        return [model for model in (self.model, self.ref_model) if model is not None]

    def _compute_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        with ExitStack() as stack:
            if packed := inputs.pop("packed", None):
                for each, arguments in zip(self._models(), packed[1], strict=True):
                    stack.enter_context(_running_packed(each, arguments, packed[0]))
            return super()._compute_loss(model, inputs, return_outputs)  # type: ignore[no-untyped-call]


@contextmanager
def _running_packed(model: Any, packed: dict[str, Any], places: torch.Tensor) -> Iterator[None]:
    """Whatever TRL gives the model, it runs on `packed`, and answers as if it had not."""
    targets = packed["labels"].flatten()[places[:, 1:]].ne(IGNORE_INDEX) & (places[:, 1:] >= 0)

    def pack(module: Any, args: Any, inputs: dict[str, Any]) -> Any:
        return args, {key: each for key, each in inputs.items() if key != "attention_mask"} | packed

    def unpack(module: Any, args: Any, output: Any) -> None:
        for name, values in list(output.items()):
            if values.ndim == 2:  # `values[:, t]` belongs to the token at `t + 1`.
                by_token = pad(values, (1, 0)).view(packed["input_ids"].numel())
                output[name] = by_token[places[:, 1:]] * targets

    with (
        model.register_forward_pre_hook(pack, with_kwargs=True),
        model.register_forward_hook(unpack),
    ):
        yield


class ChunkRewardTrainer(_PairTrainer, RewardTrainer):
    """A `RewardTrainer` fed as `ChunkTrainer` is, by a `Preference` task."""

    _config = RewardConfig
    _gathers_means = True

    def _pair_inputs(self, batch: PreferenceBatch, places: torch.Tensor) -> dict[str, Any]:
        # The score is read at the last token, so a side must end as it will when the model is used.
        ids = batch["input_ids"].flatten()
        sides = [
            torch.cat([ids[row[row >= 0]], ids.new_tensor(ending)])
            for row, ending in zip(places, batch.endings or [(), ()], strict=True)
        ]
        return {
            "input_ids": pad_sequence(sides, True, self.processing_class.pad_token_id),
            "attention_mask": pad_sequence(list(map(torch.ones_like, sides)), True),
            "margin": torch.tensor(batch.margins or [0.0]),
        }
