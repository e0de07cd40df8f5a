"""torchtitan."""

import functools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from chunkdata.arrays import IGNORE_INDEX
from chunkdata.batch.batch import Batch
from chunkdata.data.guards import calling_object
from chunkdata.errors import ChunkDataError, require
from chunkdata.integrations.checks import check_ranks, follow_accumulation, refuse_varying_steps
from chunkdata.integrations.link import TrainerLink, first_epoch, tell, unfinished_epoch
from chunkdata.integrations.sources import refuse_trained_files, sources_of
from chunkdata.loader.adapting import has_phases, is_spent, phase_steps_left
from chunkdata.loader.loader import ChunkLoader
from chunkdata.recipe.loading import holds_rows_out, load_recipe, load_validation

require("torchtitan", "torchtitan", "ChunkDataLoader")
from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402
from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.components.validator import BaseValidator  # noqa: E402
from torchtitan.models.deepseek_v3.mtp import get_mtp_token_counts  # noqa: E402
from torchtitan.trainer import Trainer  # noqa: E402

__all__ = ["ChunkDataLoader"]


class ChunkDataLoader(BaseDataLoader):  # type: ignore[misc]
    """Feeds torchtitan's `Trainer` or `Validator` from a recipe. `loader` is its ChunkLoader."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        recipe: str
        """The path of a recipe whose task is pretrain or sft."""
        repeat: bool | None = None
        """Whether training goes on with the next epoch. None does, unless the recipe has phases."""
        options: dict[str, Any] = field(default_factory=dict)
        """Further options of `load_recipe`, such as `num_threads`."""
        force_override_state_dict: bool = False
        """Resume from a checkpoint of other data or settings."""
        adapt: bool = False
        """Resume with changed files or `seq_len`, without losing the place."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **unused: Any,
    ) -> None:
        self.max_num_documents = config.max_num_documents
        self._config = config
        self._tokens, self._context = num_tokens_per_microbatch, max_context_length
        # torchtitan tells a loader neither whether it validates nor the size of a step.
        self._trainer = calling_object(Trainer)
        self._validates = calling_object(BaseValidator) is not None
        group = _group_of(dp_rank) if dist.is_initialized() else None
        options: dict[str, Any] = {"batch_size": 1, "group": group} | config.options
        if not self._validates:
            self._loaders = [load_recipe(config.recipe, **options)]
        elif holds_rows_out(config.recipe):
            self._loaders = list(load_validation(config.recipe, **options).values())
        else:
            self._loaders = [load_recipe(config.recipe, **options)]
            self._check_held_out()
        self.loader = self._loaders[0]
        self._link = TrainerLink(self.loader, config.force_override_state_dict, config.adapt)
        self._step_batches = self._batches_to_a_step()
        for loader in self._loaders:
            check_ranks(loader, dp_world_size)
            refuse_varying_steps(loader, "torchtitan")
            follow_accumulation(loader, self._step_batches, "microbatches to a step")
            self._fit_rows(loader)

    def _batches_to_a_step(self) -> int:
        if not (trainer := self._trainer):
            return self.loader.accumulation_steps
        groups = 1 if self._validates else trainer.gradient_accumulation_steps
        return int(groups * trainer.num_pp_microbatches)

    def _fit_rows(self, loader: ChunkLoader) -> None:
        """A microbatch is as many rows as make its tokens."""
        tasks = [source.task for source in sources_of(loader)]
        if not all(task and task.batch_type is Batch and task.has_segments for task in tasks):
            raise ValueError(f"torchtitan needs the task pretrain or sft in {self._config.recipe}.")
        if any(task.carried or task.processor for task in tasks):
            raise ValueError(
                f"{self._config.recipe} has fields, weights or images, and torchtitan's loss would "
                "pass over them. Leave them out, or train with ChunkTrainer."
            )
        seq_len = tasks[0].seq_len
        if seq_len > self._context or self._tokens % seq_len:
            raise ValueError(
                f"{self._config.recipe} has seq_len: {seq_len}. That must be at most torchtitan's "
                f"max_context_length={self._context}, and divide its "
                f"num_tokens_per_microbatch_per_dp_rank={self._tokens}."
            )
        loader.batch_size = self._tokens // seq_len
        if self.max_num_documents is not None:
            _limit_documents(tasks, self.max_num_documents, loader.batch_size)

    def _check_held_out(self) -> None:
        training = getattr(self._trainer, "dataloader", None)
        if not isinstance(training, ChunkDataLoader):
            return
        paths = (os.path.expanduser(each._config.recipe) for each in (self, training))
        if os.path.samefile(*paths):
            raise ChunkDataError(
                f"{self._config.recipe} is validated on, but holds no rows out of training. Give a "
                "source `validation: 0.01`, or give the validator a recipe of other files."
            )
        refuse_trained_files(training.loader, self._loaders[0])

    def __iter__(self) -> Iterator[Any]:
        if self._validates:  # Ranks take equal steps, so one pass serves any `steps`.
            for loader in self._loaders:
                yield from self._microbatches(loader, first_epoch(loader))
            return
        loader, repeat = self.loader, self._config.repeat
        if repeat is None and has_phases(loader) and self._trainer:
            self._refuse_steps_beyond_phases(self._trainer)
        repeats = not has_phases(loader) if repeat is None else repeat
        end = math.inf if repeats else 1
        while loader.epoch < end and not is_spent(loader):
            yield from self._microbatches(loader, unfinished_epoch(loader, end))

    def _refuse_steps_beyond_phases(self, trainer: Any) -> None:
        """torchtitan would not finish its schedule, nor save a last checkpoint."""
        end = trainer.engine.num_completed_steps + phase_steps_left(self.loader)
        if (steps := trainer.config.training.steps) > end:
            raise ValueError(
                f"The phases of {self._config.recipe} end at step {end}, but training.steps is "
                f"{steps}. Set it to {end}, or pass repeat=True to start the phases over."
            )

    def _microbatches(self, loader: ChunkLoader, batches: Iterator[Batch]) -> Iterator[Any]:
        """torchtitan drops a step that is short, so empty microbatches complete it."""
        count = 0
        for batch in batches:
            places = batch["segment_ids"].flatten().nonzero()[:, 0]
            count += 1
            missing = -count % self._step_batches if loader.ends_optimizer_step else 0
            count += missing
            yield self._microbatch(batch, places)
            yield from (self._microbatch(batch, places[:0]) for _ in range(missing))

    def _microbatch(self, batch: Batch, places: torch.Tensor) -> Any:
        """The tokens at these places, and then all padding, of which few segments are allowed."""

        def flat(values: torch.Tensor, padding: int) -> torch.Tensor:
            pins = values.is_pinned()
            joined = torch.full((self._tokens,), padding, dtype=values.dtype, pin_memory=pins)
            joined[: len(places)] = values.flatten()[places]
            return joined

        labels, positions = flat(batch["labels"], IGNORE_INDEX), flat(batch["position_ids"], 0)
        labels.copy_(pad(labels[1:], (0, 1), value=IGNORE_INDEX))  # No first token is a target.
        positions[len(places) :] = torch.arange(self._tokens - len(places)) % self._context
        is_padding = torch.arange(self._tokens) >= len(places)
        targets, routed = get_mtp_token_counts(
            target_mask=labels != IGNORE_INDEX,
            positions=positions,
            padding_mask=is_padding,
            num_mtp_layers=self._config.num_mtp_layers,
        )
        return TokenizedTrainingMicrobatch(
            input=flat(batch["input_ids"], 0),
            labels=labels,
            positions=positions,
            padding_mask=is_padding,
            loss_token_counts=targets if self._config.num_mtp_layers else targets[0],
            routing_token_counts=routed,
        )

    def state_dict(self) -> dict[str, Any]:
        return self._link.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._link.load_state_dict(state_dict)

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()


def _group_of(dp_rank: int) -> Any:
    """Collective. The n-th process of each data-parallel rank is in the n-th group."""
    ranks = [0] * dist.get_world_size()
    dist.all_gather_object(ranks, dp_rank)
    return _own_group(tuple(ranks), dist.group.WORLD)


@functools.cache  # A validator builds its loader anew each time.
def _own_group(ranks: tuple[int, ...], world: object) -> Any:
    peers = [[at for at, each in enumerate(ranks) if each == rank] for rank in sorted(set(ranks))]
    divide: Any = dist.new_subgroups_by_enumeration
    return divide([list(group) for group in zip(*peers, strict=True)], backend="gloo")[0]


def _limit_documents(tasks: list[Any], most: int, rows: int) -> None:
    """Rows are packed before it is known which share a microbatch, so each gets an equal part."""
    if most < rows:
        raise ValueError(
            f"A microbatch has {rows} rows, so max_num_documents={most} is too few. Raise it."
        )
    loose = [task for task in tasks if (task.max_documents or math.inf) > most // rows]
    for task in loose:
        task.max_documents = most // rows
    if loose:
        tell(f"The task's max_documents is {most // rows}, from max_num_documents={most}.")
