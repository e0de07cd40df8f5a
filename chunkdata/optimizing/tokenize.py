"""`tokenize`: text to Megatron files, and conversations to rows with their masks."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkdata.common.checks import check_bytes, check_int, require
from chunkdata.common.seeding import derive
from chunkdata.common.tally import Tally
from chunkdata.errors import ChunkDataError
from chunkdata.load import open_dataset
from chunkdata.optimizing.arrow import ArrowWork
from chunkdata.optimizing.job import describe_function, run_job
from chunkdata.optimizing.megatron import megatron_files
from chunkdata.optimizing.output import Summary
from chunkdata.optimizing.storing import NULL, Item, store
from chunkdata.optimizing.writer import Plan, Work
from chunkdata.readers.base import ChunkDataReader, as_piece_reader
from chunkdata.readers.ids import TokenSpan
from chunkdata.readers.opening import open_reader
from chunkdata.readers.optimized import Kind, Part
from chunkdata.shuffling.building import Job
from chunkdata.shuffling.recipe import Recipe
from chunkdata.storage.files import Path, Paths
from chunkdata.storage.folders import open_folder
from chunkdata.tasks.pretrain import Pretrain
from chunkdata.tasks.protocol import BlockContext, Task, items_of
from chunkdata.tasks.sft import SFT

# Fixed, so that the files do not depend on the machine. The tokenizer has threads of its own.
_THREADS = 2
_PIECE_BYTES, _PIECE_SAMPLES = 1 << 20, 1000


def tokenize(
    paths_or_reader: Paths | ChunkDataReader,
    task: Task,
    output_dir: Path,
    *,
    file_bytes: int | str = "128MB",
    num_workers: int = 0,
    transform: Callable[..., Any] | None = None,
    on_error: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    distributed: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **reader_options: Any,
) -> Summary:
    """Tokenize once, in the order of the data. `load(output_dir, task, ...)` packs the result.

    It continues and spreads over ranks as `optimize` does, and takes `open_reader`'s options.

    Args:
        task: `Pretrain` writes Megatron `.bin` and `.idx` files, which serve any `seq_len`. `SFT`
            writes `input_ids`, `labels` and `token_types`, within its `seq_len`.
        file_bytes: About the most that a file holds.
        num_workers: Processes, for work in pure Python such as chat templates. 0 uses threads.
        storage_options: For the input and the output.
    """
    if not isinstance(task, Pretrain | SFT):
        raise ValueError(f"task must be Pretrain(...) or SFT(...), not {task!r}.")
    check_int("num_workers", num_workers, 0)
    most_bytes = check_bytes("file_bytes", file_bytes)
    folder = open_folder(output_dir, storage_options)
    num_chunks = reader_options.pop("num_chunks", None)
    if not callable(paths_or_reader):
        paths_or_reader = open_reader(
            paths_or_reader, storage_options=storage_options, **reader_options
        )
    elif reader_options:
        raise TypeError(f"Unknown options {sorted(reader_options)}. Give them to the reader.")
    dataset = open_dataset(
        paths_or_reader,
        task,
        shuffle=False,
        num_chunks=num_chunks,
        transform=transform,
        on_error=on_error,
    )
    reader, chunks = dataset.chunk_reader, dataset.chunk_sampler.num_chunks
    for file, _ in getattr(as_piece_reader(reader), "files", ()):
        if file.path == folder.path_of(file.name):
            raise ChunkDataError(f"{file.path} is an input. Choose another folder for the output.")
    if not chunks:
        raise ChunkDataError("The reader has no chunks, so there is nothing to tokenize.")

    source = _Source(dataset.recipe(track_origins=True))
    work: Work
    if isinstance(task, Pretrain):
        work = _DocumentWork(source, task)
    else:
        require("pyarrow", "arrow", "Tokenizing conversations")
        work = _ConversationWork(source, task)
    job = task.settings() | describe_function(transform)
    job |= {"data": dataset.data_settings()["data"], "chunks": chunks}
    return run_job(
        Plan(work, folder, most_bytes, math.inf, ordered=True),
        range(chunks),
        job,
        workers=num_workers or (_THREADS if as_piece_reader(reader) else 1),
        processes=num_workers > 0,
        overwrite=overwrite,
        progress=progress,
        distributed=distributed,
    )


@dataclass(frozen=True)
class _Source:
    recipe: Recipe

    def blocks(self, chunk: int, tally: Tally) -> Iterator[tuple[list[Any], BlockContext]]:
        """A chunk's samples, parsed and transformed, in portions."""
        chunks, builder = self.recipe.open_chunks(), replace(self.recipe.builder, task=None)
        size = _PIECE_SAMPLES if self.recipe.is_custom else _PIECE_BYTES
        for number, piece in enumerate(chunks.pieces(chunk, size)):
            owners = np.zeros(len(piece.records), np.int64)
            header = piece.source, piece.unit, piece.decoder
            built = builder.build(
                Job(piece.records, owners, piece.positions, [header], derive(chunk, number))
            )
            tally.add(piece.tally)
            tally.add(built.tally)
            origins = [origin for (origin,) in built.rows.columns["origins"]]
            context = BlockContext(origins.__getitem__, tally, builder.on_error)
            yield items_of(None, built.rows), context


@dataclass(frozen=True)
class _DocumentWork(Work):
    source: _Source
    task: Pretrain

    @property
    def dtype(self) -> str:
        tokenizer, encoder = self.task.tokenizer, self.task.encoder
        size = tokenizer and tokenizer.vocabulary_size
        small = size and max(size - 1, encoder.bos_id or 0, encoder.eos_id or 0) < 2**16
        return "<u2" if small else "<i4"

    def items(self, source: int, tally: Tally) -> Iterator[Item]:
        for samples, context in self.source.blocks(source, tally):
            if samples and type(samples[0]) is TokenSpan:
                raise ChunkDataError(
                    f"{context.origin(0).source} is a bare token stream, which does not say where "
                    "its documents end. Give it to the loader as it is."
                )
            ids, offsets, _ = self.task.encoder.encode(samples, context)
            if not len(ids):
                continue
            if ids.max() > np.iinfo(self.dtype).max:
                raise ChunkDataError(
                    f"{context.origin(0).source}: the tokenizer gave the id {ids.max()}, which its "
                    "vocabulary lacks. Make its get_vocab() list every token."
                )
            narrow = ids.astype(self.dtype)
            yield Item(NULL, (narrow, np.diff(offsets)), narrow.nbytes, len(ids))

    def files(self, stem: str, items: list[Item], kind: Kind) -> list[tuple[Part, bytes]]:
        return megatron_files(stem, [item.value for item in items])


@dataclass(frozen=True)
class _ConversationWork(ArrowWork):
    source: _Source
    task: SFT

    def items(self, source: int, tally: Tally) -> Iterator[Item]:
        for samples, context in self.source.blocks(source, tally):
            for example in self.task.encode(samples, context):
                yield store(example.as_row())._replace(tokens=len(example.ids))
