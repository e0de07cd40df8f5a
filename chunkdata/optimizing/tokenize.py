"""`tokenize`: text to Megatron files, and conversations to rows with their masks."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from chunkdata.common.checks import check_bytes, check_int, require
from chunkdata.common.seeding import Rngs, derive, takes_rngs
from chunkdata.common.tally import Tally
from chunkdata.errors import BadSample, describe_failure
from chunkdata.load import open_dataset
from chunkdata.optimizing.job import describe_function, run_job
from chunkdata.optimizing.output import Summary
from chunkdata.optimizing.storing import NULL, Item, store
from chunkdata.optimizing.writers import Plan, Work
from chunkdata.readers.base import ChunkDataReader, as_piece_reader
from chunkdata.readers.ids import TokenSpan
from chunkdata.readers.optimized import Kind, Part
from chunkdata.readers.origins import reject
from chunkdata.readers.pieces import Needs, Piece
from chunkdata.readers.subset import CustomSubset
from chunkdata.readers.tokens import MEGATRON_DTYPES, MEGATRON_HEADER, MEGATRON_MAGIC
from chunkdata.storage.files import Path, Paths, StorageError
from chunkdata.storage.folders import open_folder
from chunkdata.tasks.pretrain import Pretrain
from chunkdata.tasks.protocol import BlockContext, Task
from chunkdata.tasks.sft import SFT

# Fixed, so that the files do not depend on the machine. The tokenizer has threads of its own.
_THREADS = 2
_PIECE_SAMPLES = 1000
_MEGATRON_CODES = {np.dtype(dtype): code for code, dtype in MEGATRON_DTYPES.items()}
# A transform need not be thread-safe.
_transforming = threading.Lock()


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
    for file, _ in getattr(as_piece_reader(reader), "files", ()):
        if file.path == folder.path_of(file.name):
            raise StorageError(f"{file.path} is an input. Choose another folder for the output.")
    if not chunks:
        raise StorageError("The reader has no chunks, so there is nothing to tokenize.")

    # A transform may read any column.
    needs = replace(task.needs, columns=None) if transform else task.needs
    source = _Source(reader, needs, transform, dataset.on_error)
    work: Work
    if isinstance(task, Pretrain):
        work = _DocumentWork(source, task)
    else:
        require("pyarrow", "arrow", "Tokenizing conversations")
        work = _ConversationWork(source, task)
    job = task.settings() | describe_function(transform)
    fingerprint = getattr(reader, "fingerprint", None)
    job |= {"data": fingerprint and str(fingerprint()), "chunks": chunks}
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
    reader: Any
    needs: Needs
    transform: Callable[..., Any] | None
    on_error: str

    def blocks(self, chunk: int, tally: Tally) -> Iterator[tuple[Sequence[Any], BlockContext]]:
        """A chunk's samples, parsed and transformed, a piece at a time."""
        for number, piece in enumerate(_pieces(self.reader, chunk, self.needs)):
            tally.add(piece.tally)
            samples = self._decode(piece, tally)
            if self.transform:
                with _transforming:
                    rngs = Rngs(derive(chunk, number))
                    samples = dict(_transformed(self.transform, samples, piece, rngs, tally))
            kept = replace(piece, positions=piece.positions[list(samples)])
            yield list(samples.values()), BlockContext(kept.origin, tally, self.on_error)

    def _decode(self, piece: Piece, tally: Tally) -> dict[int, Any]:
        """The samples, by the numbers of their records."""
        if piece.decoder is None:
            return dict(enumerate(piece.records))
        if (clean := piece.decoder.decode_clean(piece.records)) is not None:
            return dict(enumerate(clean))
        samples = {}
        for index, record in enumerate(piece.records):
            try:
                samples[index] = piece.decoder.decode(record, tally)
            except BadSample as error:
                reject(error, piece.origin(index), self.on_error, tally)
        return samples


def _pieces(reader: Any, chunk: int, needs: Needs) -> Iterator[Piece]:
    if isinstance(reader, CustomSubset):
        return map(reader.sieve.apply, _pieces(reader.whole, chunk, needs))
    ours = as_piece_reader(reader)
    return _custom_pieces(reader, chunk) if ours is None else ours.pieces(chunk, needs)


def _custom_pieces(reader: Any, chunk: int) -> Iterator[Piece]:
    source = f"{getattr(reader, '__name__', type(reader).__name__)}, chunk {chunk}"
    try:
        result = reader(chunk)
        is_table = hasattr(result, "columns") and hasattr(result, "shape")
        if is_table or isinstance(result, str | bytes | Mapping):
            raise TypeError(f"it returned a {type(result).__name__}, not a list of samples.")
        size = len(result) if isinstance(result, list | tuple) else _PIECE_SAMPLES
        samples = iter(result)
        for first in count(0, size):
            if not (records := list(islice(samples, size))):
                return
            positions = first + np.arange(len(records))
            yield Piece(records, np.ones_like(positions), source, "sample", positions)
    except Exception as error:
        raise StorageError(f"{source}: reading failed with {describe_failure(error)}") from error


def _transformed(
    transform: Callable[..., Any], samples: dict[int, Any], piece: Piece, rngs: Rngs, tally: Tally
) -> Iterator[tuple[int, Any]]:
    options = {"rngs": rngs} if takes_rngs(transform) else {}
    for index, sample in samples.items():
        try:
            # A reader may keep its samples, and transforms often edit a dict in place.
            result = transform(sample.copy() if type(sample) is dict else sample, **options)
        except Exception as error:
            raise StorageError(
                f"{piece.origin(index).with_line()}: the transform failed with "
                f"{describe_failure(error)}. To drop a sample, return None."
            ) from error
        if result is None:
            tally.left_out["transform"] += 1
        else:
            yield index, result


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
                raise StorageError(
                    f"{context.origin(0).source} is a bare token stream, which does not say where "
                    "its documents end. Give it to the loader as it is."
                )
            ids, offsets, _ = self.task.encoder.encode(samples, context)
            if not len(ids):
                continue
            if ids.max() > np.iinfo(self.dtype).max:
                raise StorageError(
                    f"{context.origin(0).source}: the tokenizer gave the id {ids.max()}, which its "
                    "vocabulary lacks. Make its get_vocab() list every token."
                )
            narrow = ids.astype(self.dtype)
            yield Item(NULL, (narrow, np.diff(offsets)), narrow.nbytes, len(ids))

    def files(self, stem: str, items: list[Item], kind: Kind) -> list[tuple[Part, bytes]]:
        """Megatron's `.bin` and `.idx`, with one sequence for each document."""
        dtype = np.dtype(self.dtype)
        tokens = b"".join(item.value[0].data for item in items)
        lengths = np.concatenate([item.value[1] for item in items], dtype="<i8")
        documents = len(lengths)
        sections = [
            MEGATRON_HEADER.pack(
                MEGATRON_MAGIC, 1, _MEGATRON_CODES[dtype], documents, documents + 1
            ),
            lengths.astype("<i4").tobytes(),
            ((np.cumsum(lengths) - lengths) * dtype.itemsize).astype("<i8").tobytes(),
            np.arange(documents + 1, dtype="<i8").tobytes(),
        ]
        index = b"".join(sections)
        return [
            (Part(f"{stem}.bin", len(tokens), documents), tokens),
            (Part(f"{stem}.idx", len(index)), index),
        ]


@dataclass(frozen=True)
class _ConversationWork(Work):
    source: _Source
    task: SFT

    def items(self, source: int, tally: Tally) -> Iterator[Item]:
        for samples, context in self.source.blocks(source, tally):
            for example in self.task.encode(samples, context):
                yield store(example.as_row())._replace(tokens=len(example.ids))
