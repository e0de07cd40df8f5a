"""DPO and reward models.

TRL's loss takes a side a row. Packed pairs, and those that may have images, reach the model as
they are, and only its values for each token are laid out so:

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
from chunkdata.batch.weights import targets_of
from chunkdata.errors import ChunkDataError
from chunkdata.integrations.checks import check_hooks
from chunkdata.integrations.link import tell
from chunkdata.integrations.sources import first_items, loaders_in, tasks_of
from chunkdata.integrations.trl.means import MeanTrainer, sequence_inputs
from chunkdata.loader.loader import ChunkLoader
from chunkdata.tasks.preference import Preference, PreferenceBatch

_UNSTORED = (
    "has no ref_chosen_logps and ref_rejected_logps, and others have, so no reference model is "
    "held. Store them for all pairs, those to evaluate on too, or pass a ref_model."
)


class _PairTrainer(MeanTrainer):
    _task, _examples = Preference, "pairs"

    def _places(self, batch: PreferenceBatch) -> tuple[int, torch.Tensor]:
        if not (kept := _kept(batch)):
            return 0, torch.tensor([[0, 1], [0, 1]])
        real, pairs = batch["segment_ids"] > 0, len(batch.margins)
        if "side_ids" in batch:
            positions = batch["position_ids"][real]
            sides, width = batch["side_ids"], int(positions.max()) + 1
        else:
            positions = real.nonzero()[:, 1]
            sides, width = (real[:, :1].cumsum(0) - 1).expand_as(real), real.shape[1]
        places = torch.full((2 * pairs, width), -1)
        places[sides[real], positions] = real.flatten().nonzero()[:, 0]
        return len(kept), places.view(2, pairs, width)[:, kept].flatten(0, 1)


def _kept(batch: PreferenceBatch) -> list[int]:
    """The real pairs, but for those whose image was skipped."""
    return batch["pair_weight"].nonzero()[:, 0].tolist()


class ChunkDPOTrainer(_PairTrainer, DPOTrainer):
    """A `DPOTrainer` fed as `ChunkTrainer` is, by a `Preference` task, packed or not.

    Rows that store `ref_chosen_logps` and `ref_rejected_logps` need no reference model.
    """

    _config = DPOConfig

    def __init__(self, model: Any, ref_model: Any = None, args: Any = None, **options: Any) -> None:
        check_hooks(DPOTrainer, "_compute_loss", "_precompute_ref_logps")
        if isinstance(args, DPOConfig) and (train := options.get("train_dataset")) is not None:
            self._check_task("train_dataset", train)
            _choose_reference(args, ref_model, train, options.get("eval_dataset"))
        super().__init__(model, args, ref_model=ref_model, **options)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **options: Any) -> Any:
        return dataset

    def _example_inputs(self, batch: PreferenceBatch, places: torch.Tensor) -> dict[str, Any]:
        inputs = sequence_inputs(batch, places)
        if self.precompute_ref_logps:
            # Not a tensor, which Trainer would cast to half precision for DeepSpeed.
            stored = [batch.reference_logps[number] for number in _kept(batch)]
            inputs["reference_logps"] = stored or [(0.0, 0.0)]
        if "side_ids" in batch or batch.handle:
            labelled = batch.map(lambda tensor: tensor)
            labelled["labels"] = targets_of(batch)
            del labelled["num_items_in_batch"]
            inputs["packed"] = places, [labelled.for_model(each) for each in self._models()]
        return inputs

    def _models(self) -> list[Any]:
        return [model for model in (self.model, self.ref_model) if model is not None]

    def _compute_loss(self, model: Any, inputs: Any, return_outputs: bool) -> Any:
        if stored := inputs.pop("reference_logps", None):
            device = self.accelerator.device
            if self.accelerator.gather(torch.tensor(int(None in stored), device=device)).any():
                raise ChunkDataError(f"A pair of this step {_UNSTORED}")
            logps = torch.tensor(stored, device=device)
            inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = logps.unbind(1)
        with ExitStack() as stack:
            if packed := inputs.pop("packed", None):
                for each, arguments in zip(self._models(), packed[1], strict=True):
                    stack.enter_context(_running_packed(each, arguments, packed[0]))
            return super()._compute_loss(model, inputs, return_outputs)  # type: ignore[no-untyped-call]


def _choose_reference(args: DPOConfig, ref_model: Any, train: ChunkLoader, evaluation: Any) -> None:
    """Stored values if the rows have them, unless the user has asked for a model."""
    pairs = _first_pairs(train)
    is_stored = any("reference_logps" in pair for pair, _ in pairs)
    if args.precompute_ref_log_probs and pairs and not is_stored:
        raise ValueError(
            "precompute_ref_log_probs stores a column beside the dataset, and a loader's pairs are "
            "made as they stream by. Unset it, or store ref_chosen_logps and ref_rejected_logps in "
            "the rows. With a peft_config, the reference needs no second model in memory either."
        )
    if args.precompute_ref_log_probs and ref_model is not None:
        raise ValueError("With precompute_ref_log_probs, ref_model would not be used. Drop one.")
    if is_stored and not args.precompute_ref_log_probs:
        if ref_model is not None or args.sync_ref_model:
            tell("The reference is a model, so the rows' ref_chosen_logps are not used.")
            return
        tell("The reference is the rows' ref_chosen_logps and ref_rejected_logps, not a model.")
        args.precompute_ref_log_probs = True
    if args.precompute_ref_log_probs:
        for loader in loaders_in(evaluation):
            pairs += _first_pairs(loader)
        for origin in (origin for pair, origin in pairs if "reference_logps" not in pair):
            raise ChunkDataError(f"{origin.with_line()}: this pair {_UNSTORED}")


def _first_pairs(loader: ChunkLoader) -> list[tuple[Any, Any]]:
    rows = ((item if isinstance(item, list) else [item], at) for item, at in first_items(loader))
    return [each for pairs, origins in rows for each in zip(pairs, origins, strict=False)]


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

    def _check_task(self, name: str, loader: ChunkLoader) -> None:
        super()._check_task(name, loader)
        if any(task.processor for task in tasks_of(loader)):
            raise ValueError(
                f"TRL's reward models take no images, and {name} has a task with a processor. For "
                "pairs of text alone, give it processor.tokenizer."
            )

    def _example_inputs(self, batch: PreferenceBatch, places: torch.Tensor) -> dict[str, Any]:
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
