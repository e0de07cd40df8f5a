"""How a loader's batches make TRL's generations, and how a run resumes inside one.

A generation takes a few of the loader's batches, and each group stays on its prompt's rank.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from accelerate.utils import gather_object, send_to_device
from datasets import Dataset
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from trl.data_utils import is_conversational
from trl.trainer.utils import pad

from chunkdata.errors import ChunkDataError
from chunkdata.integrations.checks import (
    check_hooks,
    check_loader,
    follow_accumulation,
    refuse_varying_steps,
)
from chunkdata.integrations.link import first_epoch
from chunkdata.integrations.transformers.arguments import is_set, set_batch_size
from chunkdata.integrations.trl.base import TrlTrainer
from chunkdata.integrations.trl.prompts import check_processors, rows_of, take_rows
from chunkdata.loader.loader import ChunkLoader

# With any of these, TRL must render the prompts itself.
_RENDERING_OPTIONS = ("tools", "environment_factory", "rollout_func")

_FILE_NAME = "chunkdata_completions.pt"


class GenerationTrainer(TrlTrainer):
    """TRL gets a generation's rows as each of its batches, with None where rows are missing."""

    _stock: ClassVar[type[Any]]
    # The rest are TRL's.
    _step: int  # its count of batches
    _buffered_inputs: Any  # the batches of a generation
    args: Any
    num_iterations: int

    def __init__(self, model: Any, args: Any = None, **options: Any) -> None:
        self._rendering_options = [name for name in _RENDERING_OPTIONS if options.get(name)]
        if getattr(args, "chat_template_kwargs", None):
            self._rendering_options.append("chat_template_kwargs")
        check_loader("train_dataset", options.get("train_dataset"))
        super().__init__(model, args, **options)
        check_hooks(self, "_step", "_buffered_inputs")
        self._at_step_start: tuple[int, Any] = 0, None
        check_processors(self.train_dataset, self.processing_class)

    def _fit_together(self, loader: ChunkLoader, args: Any) -> None:
        refuse_varying_steps(loader, self._stock.__name__)
        take_rows(loader, type(self).__name__, self._rendering_options)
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
        is_inside = self._current_run().link.is_inside_step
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
        elif not self._current_run().link.force:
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
            chats = [is_conversational(row) for row in rows_of(batch)[:1]]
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

    def _evaluation_relay(self, loader: Any) -> Any:
        check_loader("eval_dataset", loader)
        take_rows(loader, type(self).__name__, self._rendering_options)
        check_processors(loader, self.processing_class)
        return super()._evaluation_relay(loader)

    def _evaluation_inputs(self, loader: ChunkLoader) -> Iterator[Any]:
        filled = (self._filled([batch], loader.batch_size) for batch in first_epoch(loader))
        return filter(None, filled)

    def _filled(self, batches: list[Any], size: int) -> list[dict[str, Any] | None]:
        """Empty if skipped images have left no rank a prompt."""
        rows = [row for batch in batches for row in rows_of(batch)]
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


class Generation(NamedTuple):
    """TRL splits a generation into batches, and goes through those `iterations` times."""

    by_rank: Sequence[Sequence[dict[str, Any]]]
    step: int  # TRL's count of batches
    iterations: int

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(self._asdict(), folder / _FILE_NAME)

    @classmethod
    def load(cls, folder: Path) -> "Generation | None":
        if not (path := folder / _FILE_NAME).exists():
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
