"""GRPO and RLOO, which train on what the model generates.

TRL needs equal shapes on all ranks, so an epoch's last generation is filled up with copies of a
prompt, which reach no reward function and have no part in the loss.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.rloo_config import RLOOConfig
from trl.trainer.rloo_trainer import RLOOTrainer
from trl.trainer.utils import is_async_callable

from chunkdata.errors import release_of
from chunkdata.images.blank import blank_image_where_none
from chunkdata.images.processor import Handle
from chunkdata.integrations.checks import check_hooks
from chunkdata.integrations.sources import tasks_of
from chunkdata.integrations.trl.base import RealRows
from chunkdata.integrations.trl.generations import GenerationTrainer
from chunkdata.integrations.trl.prompts import PROMPT_IDS

# These losses are a mean over all completions, which would count the filler.
_MEANS_OVER_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")
_HOOKS = (
    "_generate_and_score_completions",
    "_generate",
    "_tokenize_prompts",
    "_calculate_rewards",
    "_compute_loss",
)


class _OnlineTrainer(GenerationTrainer):
    # These are TRL's.
    num_generations: int
    num_generations_eval: int
    _logs: Any
    _metrics: Any
    _pending_extra_logs: Any
    _tokenizer: Any

    def __init__(
        self, model: Any, reward_funcs: Any = None, args: Any = None, **options: Any
    ) -> None:
        check_hooks(self._stock, *_HOOKS)
        super().__init__(model, args, reward_funcs=reward_funcs, **options)
        tasks = tasks_of(self.train_dataset)
        handles = (Handle.of(task.processor) for task in tasks if task.processor)
        self._handle = next(handles, None) if self.args.world_size > 1 else None

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        with ExitStack() as stack:
            if self._handle:
                stack.enter_context(blank_image_where_none(model, self._handle, self.args.device))
            return super().compute_loss(model, inputs, *arguments, **options)

    @property
    def _trl(self) -> Any:
        """The methods of TRL's trainer, which is not a base of this class."""
        return super()

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        mode = "train" if self.model.training else "eval"
        repeats: Any = self.num_generations if mode == "train" else self.num_generations_eval
        real = [row for row in inputs if row is not None]
        spare = gather_object(real[:1])[0]
        rows = [spare if row is None else row for row in inputs]
        # TRL takes the columns of the first row for those of all.
        blank = dict.fromkeys(name for row in rows for name in row)
        rows = [blank | row for row in rows for _ in range(repeats)]
        self._prompt_ids = [row.pop(PROMPT_IDS) for row in rows] if PROMPT_IDS in blank else None
        self._prompt_images = [row.get("images") or [] for row in rows]
        for row, ids in zip(rows, self._prompt_ids or (), strict=False):
            row["prompt"] = row["prompt"] or self._tokenizer.decode(ids)
        self._count = count = len(real) * repeats
        self._real = RealRows(self.accelerator, count, len(rows))

        with self._logging_images(rows):
            output = self._trl._generate_and_score_completions(rows)
        output["completion_mask"][count:] = 0
        output["all_over_real"] = scale = len(rows) / self._real.counts.float().mean()
        alike = self._metrics[mode]["frac_reward_zero_std"]
        alike[-1] = min(alike[-1] * scale.item(), 1.0)
        return output

    @contextmanager
    def _logging_images(self, rows: list[dict[str, Any]]) -> Iterator[None]:
        """TRL gathers them for its log only on ranks that have some, and hangs if not all do."""
        logs, self.log_multimodal = getattr(self, "log_multimodal", False), False
        try:
            yield
        finally:
            self.log_multimodal = logs
        if logs:
            own = [row.get("images") or [*filter(None, [row.get("image")])] for row in rows]
            if any(images := gather_object(own)):
                self._logs["images"].extend(images)

    def _generate(self, prompts: list[Any]) -> Any:
        with self._gathering(self._real):
            return self._trl._generate(prompts)

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        if self._prompt_ids is None:
            return self._trl._tokenize_prompts(prompts)
        images = self._prompt_images if any(self._prompt_images) else None
        # Before 1.21, it also takes further fields for the model.
        return (self._prompt_ids, images) + ({},) * (release_of("trl") < (1, 21))

    def _calculate_rewards(self, inputs: Any, *generated: Any) -> Any:
        slots, functions = len(inputs), self.reward_funcs
        if self._count < slots:
            self.reward_funcs: list[Any] = [_on_first(self._count, each) for each in functions]
        try:
            rewards = self._trl._calculate_rewards(inputs, *generated)
        finally:
            self.reward_funcs = functions
        for values in self._pending_extra_logs.values():
            values += [None] * (slots - self._count)
        # TRL gives a completion with no reward no advantage, and leaves it out of its metrics.
        filler = torch.arange(slots).to(self._real.counts) >= self._real.counts[:, None]
        return rewards.masked_fill(filler.view(-1, 1), torch.nan)


class ChunkGRPOTrainer(_OnlineTrainer, GRPOTrainer):
    """A `GRPOTrainer` fed as `ChunkTrainer` is, with raw rows or by a `Prompts` task."""

    _config, _stock = GRPOConfig, GRPOTrainer

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        output = super()._generate_and_score_completions(inputs)
        trained = output["completion_mask"] * output.get("tool_mask", 1)
        output["num_items_in_batch"] = self.accelerator.gather(trained.sum()).sum()
        return output

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        loss = super()._compute_loss(model, inputs)  # type: ignore[no-untyped-call]
        return loss * inputs["all_over_real"] if self.loss_type in _MEANS_OVER_ROWS else loss


class ChunkRLOOTrainer(_OnlineTrainer, RLOOTrainer):
    """An `RLOOTrainer` fed as `ChunkTrainer` is, with raw rows or by a `Prompts` task."""

    _config, _stock = RLOOConfig, RLOOTrainer

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        output = super()._generate_and_score_completions(inputs)
        output["old_logps"][self._count :] = 0  # Else the ratio to the masked sum may overflow.
        return output

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        return self._trl._compute_loss(model, inputs) * inputs["all_over_real"]


def _on_first(count: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """A reward function that is shown only the first `count` completions."""
    if isinstance(function, torch.nn.Module):
        return function

    def shown(columns: dict[str, Any]) -> dict[str, Any]:
        return {k: each[:count] if isinstance(each, list) else each for k, each in columns.items()}

    def filled(rewards: Any, columns: dict[str, Any]) -> list[Any]:
        return [*rewards, *[0.0] * (len(columns["prompts"]) - count)]

    def call(**columns: Any) -> list[Any]:
        return filled(function(**shown(columns)) if count else (), columns)

    async def wait(**columns: Any) -> list[Any]:
        return filled(await function(**shown(columns)) if count else (), columns)

    return wait if is_async_callable(function) else call
