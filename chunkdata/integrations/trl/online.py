"""GRPO and RLOO, which train on what the model generates.

A generation takes a few of the loader's batches, and each group stays on its prompt's rank.
TRL needs equal shapes on all ranks, so an epoch's last generation is filled up with copies of a
prompt, which reach no reward function and have no part in the loss.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
from accelerate.utils import gather_object, send_to_device
from datasets import Dataset
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from trl.data_utils import is_conversational
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.rloo_config import RLOOConfig
from trl.trainer.rloo_trainer import RLOOTrainer
from trl.trainer.utils import is_async_callable

from chunkdata.errors import ChunkDataError
from chunkdata.images.blank import blank_image_where_none
from chunkdata.images.processor import Handle, Processor, is_processor
from chunkdata.images.reference import Reference
from chunkdata.integrations.accumulation import refuse_varying_steps
from chunkdata.integrations.feeding import (
    check_loader,
    fields_of,
    first_epoch,
    follow_accumulation,
    sources_of,
)
from chunkdata.integrations.hooks import check_hooks, release_of
from chunkdata.integrations.trainer_arguments import is_set, set_batch_size
from chunkdata.integrations.trl.base import RealRows, TrlTrainer
from chunkdata.integrations.trl.completions import Generation
from chunkdata.loader.adapting import expect_empty_batches
from chunkdata.loader.loader import ChunkLoader
from chunkdata.tasks.prompts import PromptBatch, Prompts

Row = dict[str, Any]

# Where a row carries the ids that a task rendered. Reward functions do not get it.
_IDS = "chunkdata_prompt_ids"
# With any of these, TRL must render the prompts itself.
_RENDERING_OPTIONS = ("tools", "environment_factory", "rollout_func")
# These losses are a mean over all completions, which would count the filler.
_MEANS_OVER_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")
_HOOKS = (
    "_generate_and_score_completions",
    "_generate",
    "_tokenize_prompts",
    "_calculate_rewards",
    "_compute_loss",
)


class _OnlineTrainer(TrlTrainer):
    _stock: ClassVar[type[Any]]
    # The rest are TRL's.
    _step: int  # its count of batches
    _buffered_inputs: Any  # the batches of a generation
    args: Any
    num_iterations: int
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
        self._own_prompts = [name for name in _RENDERING_OPTIONS if options.get(name)]
        if getattr(args, "chat_template_kwargs", None):
            self._own_prompts.append("chat_template_kwargs")
        check_loader("train_dataset", options.get("train_dataset"))
        super().__init__(model, args, reward_funcs=reward_funcs, **options)
        check_hooks(self, "_step", "_buffered_inputs")
        self._at_step_start: tuple[int, Any] = 0, None
        self._check_processors(self.train_dataset)
        tasks = (source.task for source in sources_of(self.train_dataset))
        handles = (Handle.of(task.processor) for task in tasks if task and task.processor)
        self._handle = next(handles, None) if self.args.world_size > 1 else None

    def _check_processors(self, loader: ChunkLoader) -> None:
        """The task has counted each image's tokens, and TRL makes its pixels."""
        tasks = (source.task for source in sources_of(loader))
        if not (ours := {task.processor.settings() for task in tasks if task and task.processor}):
            return
        if release_of("trl") < (1, 21):
            raise ChunkDataError(
                "Prompts with a processor need TRL 1.21. Upgrade it, or make the loader with no "
                "task. For text alone, give the task processor.tokenizer."
            )
        theirs = self.processing_class
        if not is_processor(theirs) or ours != {Processor(theirs).settings()}:
            raise ValueError(
                "TRL makes the pixels with its processing_class, which is not the task's processor "
                "or has other settings. Pass that processor as processing_class."
            )

    def _take_rows(self, loader: ChunkLoader) -> None:
        """Make the loader give whole rows."""
        expect_empty_batches(loader)
        if loader.task is None:
            loader.collate_fn = loader.collate_fn or list
        elif not isinstance(loader.task, Prompts) or loader.collate_fn:
            raise ValueError(
                f"{type(self).__name__} needs prompts: make the loader with no task, or with "
                "chunkdata.Prompts(tokenizer, seq_len) and no collate_fn."
            )
        elif names := fields_of(loader):
            raise ValueError(
                f"The task's fields {sorted(names)} would not reach the loss, which TRL takes on "
                "completions of its own. Leave out fields=: the reward functions get every column."
            )
        elif self._own_prompts:
            raise ValueError(
                f"With {self._own_prompts[0]}, TRL must render the prompts itself. Make the loader "
                "with no task."
            )
        else:
            for source in sources_of(loader):
                source.task.keep_columns = True

    def _fit_together(self, loader: ChunkLoader, args: Any) -> None:
        refuse_varying_steps(loader, self._stock.__name__)
        self._take_rows(loader)
        spread, per_batch = args.steps_per_generation, loader.batch_size * args.num_generations
        completions = args.per_device_train_batch_size * spread
        if completions % per_batch and not is_set(args, "per_device_train_batch_size"):
            set_batch_size(args, per_batch)
            completions = per_batch * spread
            args.generation_batch_size = completions * args.world_size
        if completions % per_batch:
            raise ValueError(
                f"Each rank generates {completions} completions at a time (its batch size times "
                f"{spread} steps_per_generation), but a batch of the loader makes {per_batch} "
                f"(batch_size={loader.batch_size} prompts times num_generations). Make the first a "
                "multiple of the second: lower batch_size, or raise gradient_accumulation_steps."
            )
        follow_accumulation(loader, completions // per_batch, "batches to a generation")

    @property
    def _cycle(self) -> int:
        """How many of TRL's batches a generation lasts."""
        return int(self.args.steps_per_generation * self.num_iterations)

    def _steps_of(self, batches: int) -> int:
        generations = math.ceil(batches / self.train_dataset.accumulation_steps)
        return super()._steps_of(generations * self._cycle)

    def _steps_left(self) -> int:
        generations, rest = super()._steps_left(), -self._step % self._cycle
        return super()._steps_of(generations * self._cycle + rest)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        self._at_step_start = self._step, self._buffered_inputs
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _trained_generation(self) -> tuple[int, Any]:
        """TRL's count and batches as of the last optimizer step, like the loader's position."""
        is_inside = self._current_course().position.is_inside_step
        return self._at_step_start if is_inside else (self._step, self._buffered_inputs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, batches = self._trained_generation()
        if step % self._cycle:
            by_rank = gather_object([send_to_device(batches, "cpu")])
            if self.args.should_save:
                name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
                generation = Generation(by_rank, step, self.num_iterations)
                generation.save(Path(self._get_output_dir(trial), name))
        super()._save_checkpoint(model, trial)

    def _resume(self, folder: str | None, saved: Any) -> None:
        self._step, self._buffered_inputs = (0, None) if folder else self._trained_generation()
        super()._resume(folder, saved)
        if not (folder and (generation := Generation.load(Path(folder)))):
            return
        args = self.args
        shape = args.world_size, args.steps_per_generation, args.per_device_train_batch_size
        share = generation.share(args.process_index, shape, args.device)
        if share and generation.iterations == self.num_iterations:
            self._buffered_inputs, self._step = share
        elif not self._current_course().position.force:
            ranks, batches, size = generation.shape
            raise ChunkDataError(
                f"{folder} was saved inside a generation of {ranks * batches * size} completions, "
                f"trained {ranks * size} at a time over all ranks with num_iterations="
                f"{generation.iterations}, and these settings cannot finish it. Keep those "
                "numbers, or pass force_override_state_dict=True to leave the rest of it untrained."
            )

    def _stand_in(self, dataset: Any, args: Any) -> Any:
        """TRL tells from the first row whether completions end with an assistant's turn."""
        if not hasattr(self, "_first_row"):
            batch = dataset.peek() or []
            chats = [is_conversational(row) for row in _rows_of(batch)[:1]]
            chat = any(gather_object(chats + [True] * bool(getattr(batch, "images", ()))))
            self._first_row = {"prompt": [{"role": "user", "content": ""}] if chat else ""}
        return Dataset.from_list([self._first_row])

    def _inputs(self, loader: ChunkLoader, batches: Iterator[Any]) -> Iterator[Any]:
        if rest := -self._step % self._cycle:
            yield from [[]] * rest  # TRL looks at prompts only at the start of a cycle.
            if not loader.step or loader.peek() is None:  # It was an epoch's last generation.
                return
        else:
            self._step = 0
        while group := list(islice(batches, loader.accumulation_steps)):
            if filled := self._filled(group, loader.accumulation_steps * loader.batch_size):
                yield from [filled] * self._cycle

    def _evaluation_feed(self, loader: Any) -> Any:
        check_loader("eval_dataset", loader)
        self._take_rows(loader)
        self._check_processors(loader)
        return super()._evaluation_feed(loader)

    def _evaluation_inputs(self, loader: ChunkLoader) -> Iterator[Any]:
        filled = (self._filled([batch], loader.batch_size) for batch in first_epoch(loader))
        return filter(None, filled)

    def _filled(self, batches: list[Any], size: int) -> list[Row | None]:
        """Empty if skipped images have left no rank a prompt."""
        rows = [row for batch in batches for row in _rows_of(batch)]
        if getattr(batches[0], "handle", None):
            if not (have_images := gather_object([bool(row.get("images")) for row in rows])):
                return []
            self._refuse_uneven_towers(have_images)
        bad = [row for row in rows if "prompt" not in row]
        if bad and not getattr(self, "environment_factories", None):
            raise ChunkDataError(
                f"TRL reads the column 'prompt', and a row has only {sorted(bad[0])}. Give the "
                "loader a transform that adds it, or the task chunkdata.Prompts."
            )
        return [*rows, *[None] * (size - len(rows))]

    def _refuse_uneven_towers(self, have_images: list[bool]) -> None:
        """`generate` takes no blank image, so some ranks would wait for the others' towers."""
        stage = getattr(self.accelerator.state.deepspeed_plugin, "zero_stage", 0)
        if len(set(have_images)) > 1 and (self.is_fsdp_enabled or stage == 3):
            raise ChunkDataError(
                "Some prompts of this generation have images and others have none, which would "
                f"hang {self._stock.__name__} with a sharded model. Train under DDP, or give every "
                "prompt an image."
            )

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
        self._prompt_ids = [row.pop(_IDS) for row in rows] if _IDS in blank else None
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
    def _logging_images(self, rows: list[Row]) -> Iterator[None]:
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


def _rows_of(batch: Any) -> list[Row]:
    if isinstance(batch, PromptBatch):
        return [_prompt_row(batch, at) for at in batch["prompt_weight"].nonzero()[:, 0].tolist()]
    if not isinstance(batch, list) or not all(isinstance(row, Mapping | str) for row in batch):
        raise ChunkDataError(
            "TRL needs lists of rows, each a dict with a 'prompt'. Give the loader no collate_fn, "
            "and a transform if its samples have another form."
        )
    return [{"prompt": row} if isinstance(row, str) else dict(row) for row in batch]


def _prompt_row(batch: PromptBatch, at: int) -> Row:
    answer, reasoning, labels = batch.answers[at], batch.reasoning[at], batch.labels[at]
    row = {"answer": answer, "reasoning": reasoning, "labels": labels}
    if isinstance(columns := batch.columns[at], Mapping):
        row |= {name: value for name, value in columns.items() if value is not None}
    ids = batch["input_ids"][at][batch["attention_mask"][at] > 0]
    messages = batch.messages[at]
    images = [_opened(image) for number, _, image in batch.images if number == at]
    if images or row.keys() & {"image", "images"}:  # TRL would take those for its own.
        row["images"] = images
    if images and messages:
        messages = [each | {"content": _parts(each["content"])} for each in messages]
    return row | {"prompt": messages, _IDS: ids.tolist()}


def _opened(image: Reference) -> Any:
    opened = image.open().copy()
    opened.info.clear()  # A checkpoint may hold it, and must load as plain data.
    return opened


def _parts(content: Any) -> list[dict[str, Any]]:
    """With places for TRL to put the images in. It would put them before a bare text too."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{"type": "image"} if part["type"] == "image" else part for part in parts]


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
