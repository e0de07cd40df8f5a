"""`tokenize`: text to Megatron files, and conversations to rows with their masks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from chunkdata.arguments import check_bytes, check_int
from chunkdata.errors import require
from chunkdata.load import open_dataset
from chunkdata.optimizing.fingerprints import describe_function
from chunkdata.optimizing.job import run_job
from chunkdata.optimizing.output import Summary
from chunkdata.optimizing.storing import NULL, Item, store
from chunkdata.optimizing.writer import Assignment, Work
from chunkdata.randomness import derive
from chunkdata.readers.base import ChunkDataReader
from chunkdata.readers.folders.manifest import OutputFile
from chunkdata.readers.formats.megatron import MEGATRON_DTYPES, MEGATRON_HEADER, MEGATRON_MAGIC
from chunkdata.readers.formats.optimized import Kind
from chunkdata.readers.ids import TokenSpan
from chunkdata.storage.files import Path, Paths, StorageError
from chunkdata.storage.folders import open_folder
from chunkdata.stream.blocks import Job
from chunkdata.stream.source import Source
from chunkdata.tally import Tally
from chunkdata.tasks.context import BlockContext
from chunkdata.tasks.pretrain import Pretrain
from chunkdata.tasks.protocol import Task
from chunkdata.tasks.sft import SFT

# Fixed, so that the files do not depend on the machine. The tokenizer has threads of its own.
_THREADS = 2
_PIECE_SAMPLES = 1000
_MEGATRON_CODES = {np.dtype(dtype): code for code, dtype in MEGATRON_DTYPES.items()}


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
    accept_changed_code: bool = False,
    progress: bool = True,
    distributed: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **reader_options: Any,
) -> Summary:
    """Tokenize once, in the order of the data. `load(output_dir, task, ...)` packs the result.

    It continues and spreads over ranks as `optimize` does, and takes `open_reader`'s options,
    `filters` and `exclude`.

    Args:
        task: `Pretrain` writes Megatron `.bin` and `.idx` files, which serve any `seq_len`. `SFT`
            writes `input_ids`, `labels` and `token_types`, within its `seq_len`.
        file_bytes: About the most that a file holds.
        num_workers: Processes, for work in pure Python such as chat templates. 0 uses threads.
        storage_options: For the input and the output.
    """
    if not (isinstance(task, Task) and task.can_be_stored):
        raise ValueError(f"task must be Pretrain(...) or SFT(...), not {task!r}.")
    if not task.masks_tokens:
        _check_ids_suffice(cast(Pretrain, task))
    check_int("num_workers", num_workers, 0)
    most_bytes = check_bytes("file_bytes", file_bytes)
    folder = open_folder(output_dir, storage_options)
    if not callable(paths_or_reader):
        reader_options["storage_options"] = storage_options
    dataset = open_dataset(
        paths_or_reader,
        task,
        shuffle=False,
        transform=transform,
        on_error=on_error,
        **reader_options,
    )
    reader, chunks = dataset.chunk_reader, dataset.chunk_sampler.num_chunks
    source = dataset.source()
    for file, _ in getattr(source.reader, "files", ()):
        if file.path == folder.path_of(file.name):
            raise StorageError(f"{file.path} is an input. Choose another folder for the output.")
    if not chunks:
        raise StorageError("The reader has no chunks, so there is nothing to tokenize.")

    work: Work
    if task.masks_tokens:
        require("pyarrow", "arrow", "Tokenizing conversations")
        # The dataset's copy knows the types of the fields.
        work = _ConversationWork(source, cast(SFT, dataset.task))
    else:
        work = _DocumentWork(source, cast(Pretrain, task))
    job = task.settings() | describe_function(transform)
    fingerprint = getattr(reader, "fingerprint", None)
    job |= {"data": fingerprint and str(fingerprint()), "chunks": chunks}
    if dataset.filters:
        job["filters"] = str(dataset.filters)
    if dataset.exclude:
        job["exclude"] = dataset.exclude.digest
    return run_job(
        Assignment(work, folder, most_bytes, math.inf, ordered=True),
        range(chunks),
        job,
        workers=num_workers or (1 if source.reader.is_custom else _THREADS),
        processes=num_workers > 0,
        overwrite=overwrite,
        accept_changed_code=accept_changed_code,
        progress=progress,
        distributed=distributed,
    )


def _check_ids_suffice(task: Pretrain) -> None:
    if task.infiller:
        raise ValueError(
            "fim_rate cuts texts anew in each pass and for each seq_len, which stored ids cannot "
            "follow. Give the texts to the loader as they are, or tokenize without fim_rate."
        )
    if task.carried:
        raise ValueError(
            "Megatron files hold only ids, so fields and weights would be lost. Give the rows to "
            "the loader as they are, or store them with optimize."
        )


def _blocks(
    source: Source, chunk: int, tally: Tally
) -> Iterator[tuple[Sequence[Any], BlockContext]]:
    """A chunk's samples, parsed and transformed, a piece at a time."""
    needs = source.builder.needs(piece_samples=_PIECE_SAMPLES)
    for number, piece in enumerate(source.reader.pieces(chunk, needs)):
        tally.add(piece.tally)
        job = Job.of(piece, derive(chunk, number))
        job = source.excluded.marked(job) if source.excluded else job
        samples, context, *_, splits = source.builder.samples(job)
        source.judge.splits.check(splits)
        if job.excluded:
            kept = [n for n in range(len(samples)) if context.origin(n) not in job.excluded]
            tally.left_out["excluded"] += len(samples) - len(kept)
            samples, context = [samples[n] for n in kept], context.among(kept)
        yield samples, context
        tally.add(context.tally)
        if not number and context.tally.needs_judging:
            source.judge.check()


@dataclass(frozen=True)
class _DocumentWork(Work):
    source: Source
    task: Pretrain

    @property
    def dtype(self) -> str:
        tokenizer, encoder = self.task.tokenizer, self.task.encoder
        size = tokenizer and tokenizer.vocabulary_size
        small = size and max(size - 1, encoder.bos_id or 0, encoder.eos_id or 0) < 2**16
        return "<u2" if small else "<i4"

    def items(self, chunk: int, tally: Tally) -> Iterator[Item]:
        for samples, context in _blocks(self.source, chunk, tally):
            if samples and type(samples[0]) is TokenSpan:
                raise StorageError(
                    f"{context.origin(0).source} holds bare tokens, and does not say where "
                    "its documents end. Give it to the loader as it is."
                )
            documents = self.task.encoder.encode(samples, context)
            (ids,), _, offsets, owners, ignored, edges, *_ = documents
            if ignored is not None and len(masked := np.setdiff1d(ignored.nonzero()[0], offsets)):
                origin = context.origin(owners[offsets.searchsorted(masked[0]) - 1])
                raise StorageError(
                    f"{origin} masks some of its tokens, which Megatron files cannot hold. Give "
                    "the rows to the loader as they are, or name the mask in ignore_fields."
                )
            if not len(ids):
                continue
            if ids.max() > np.iinfo(self.dtype).max:
                raise StorageError(
                    f"{context.origin(0).source}: the tokenizer gave the id {ids.max()}, which its "
                    "vocabulary lacks. Make its get_vocab() list every token."
                )
            narrow = ids.astype(self.dtype)
            yield Item(NULL, (narrow, np.diff(offsets), edges), narrow.nbytes, len(ids))

    def files(self, stem: str, items: list[Item], kind: Kind) -> list[tuple[OutputFile, bytes]]:
        """Megatron's `.bin` and `.idx`, with one sequence for each document."""
        dtype = np.dtype(self.dtype)
        tokens = b"".join(item.value[0].data for item in items)
        lengths = np.concatenate([item.value[1] for item in items], dtype="<i8")
        documents, code = len(lengths), _MEGATRON_CODES[dtype]
        sections = [
            MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, code, documents, documents + 1),
            lengths.astype("<i4").tobytes(),
            ((np.cumsum(lengths) - lengths) * dtype.itemsize).astype("<i8").tobytes(),
            np.arange(documents + 1, dtype="<i8").tobytes(),
        ]
        index = b"".join(sections)
        opens, closes = np.concatenate([item.value[2] for item in items], axis=1)
        part = OutputFile(f"{stem}.bin", len(tokens), documents)
        part.unopened, part.unclosed = _ranges_of(~opens), _ranges_of(~closes)
        return [(part, tokens), (OutputFile(f"{stem}.idx", len(index)), index)]


def _ranges_of(flags: NDArray[np.bool_]) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


@dataclass(frozen=True)
class _ConversationWork(Work):
    source: Source
    task: SFT

    def items(self, chunk: int, tally: Tally) -> Iterator[Item]:
        for samples, context in _blocks(self.source, chunk, tally):
            for example in self.task.encode(samples, context):
                yield store(example.as_row(self.task.carried))._replace(tokens=len(example.ids))
