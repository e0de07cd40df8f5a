"""A loader's batches as the rows that TRL's online trainers generate from."""

from collections.abc import Mapping
from typing import Any

from chunkdata.errors import ChunkDataError, release_of
from chunkdata.images.processor import Processor
from chunkdata.images.reference import Reference
from chunkdata.integrations.sources import fields_of, tasks_of
from chunkdata.loader.adapting import expect_empty_batches
from chunkdata.loader.loader import ChunkLoader
from chunkdata.tasks.prompts import PromptBatch
from chunkdata.tokenizing.description import is_processor

# Where a row carries the ids that a task rendered. Reward functions do not get it.
PROMPT_IDS = "chunkdata_prompt_ids"


def take_rows(loader: ChunkLoader, trainer: str, rendering_options: list[str]) -> None:
    """Make the loader give whole rows. With any of those options, TRL renders the prompts."""
    expect_empty_batches(loader)
    if loader.task is None:
        loader.collate_fn = loader.collate_fn or list
    elif loader.task.batch_type is not PromptBatch or loader.collate_fn:
        raise ValueError(
            f"{trainer} needs prompts: make the loader with no task, or with "
            "chunkdata.Prompts(tokenizer, seq_len) and no collate_fn."
        )
    elif names := fields_of(loader):
        raise ValueError(
            f"The task's fields {sorted(names)} would not reach the loss, which TRL takes on "
            "completions of its own. Leave out fields=: the reward functions get every column."
        )
    elif rendering_options:
        raise ValueError(
            f"With {rendering_options[0]}, TRL must render the prompts itself. Make the loader "
            "with no task."
        )
    else:
        for task in tasks_of(loader):
            task.keep_columns = True


def check_processors(loader: ChunkLoader, processing_class: Any) -> None:
    """The task has counted each image's tokens, and TRL makes its pixels."""
    if not (ours := {task.processor.settings() for task in tasks_of(loader) if task.processor}):
        return
    if release_of("trl") < (1, 21):
        raise ChunkDataError(
            "Prompts with a processor need TRL 1.21. Upgrade it, or make the loader with no "
            "task. For text alone, give the task processor.tokenizer."
        )
    if not is_processor(processing_class) or ours != {Processor(processing_class).settings()}:
        raise ValueError(
            "TRL makes the pixels with its processing_class, which is not the task's processor "
            "or has other settings. Pass that processor as processing_class."
        )


def rows_of(batch: Any) -> list[dict[str, Any]]:
    if isinstance(batch, PromptBatch):
        return [_prompt_row(batch, at) for at in batch["prompt_weight"].nonzero()[:, 0].tolist()]
    if not isinstance(batch, list) or not all(isinstance(row, Mapping | str) for row in batch):
        raise ChunkDataError(
            "TRL needs lists of rows, each a dict with a 'prompt'. Give the loader no collate_fn, "
            "and a transform if its samples have another form."
        )
    return [{"prompt": row} if isinstance(row, str) else dict(row) for row in batch]


def _prompt_row(batch: PromptBatch, at: int) -> dict[str, Any]:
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
    return row | {"prompt": messages, PROMPT_IDS: ids.tolist()}


def _opened(image: Reference) -> Any:
    opened = image.open().copy()
    opened.info.clear()  # A checkpoint may hold it, and must load as plain data.
    return opened


def _parts(content: Any) -> list[dict[str, Any]]:
    """With places for TRL to put the images in. It would put them before a bare text too."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{"type": "image"} if part["type"] == "image" else part for part in parts]
