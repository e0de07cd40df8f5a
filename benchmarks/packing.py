"""Packed batches, from chunkdata and from the NumPy code that peers get to make the same."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import chunkdata as cd
from benchmarks.checks import BATCH_SIZE, PAD, SEQ_LEN
from benchmarks.inputs import EOS, gpt2

Tensors = dict[str, torch.Tensor]
_NO_CACHE = torch.tensor(False)


def text_task(seq_len: int = SEQ_LEN) -> cd.Pretrain:
    return cd.Pretrain(str(gpt2()), seq_len, pad_token_id=PAD)


def token_loader(paths: Path | list[Path], **options: Any) -> cd.ChunkLoader:
    task = cd.Pretrain(None, SEQ_LEN, eos_token_id=EOS, pad_token_id=PAD)
    return cd.load(cd.TokenReader(paths, dtype="uint16"), task, batch_size=BATCH_SIZE, **options)


def tensors_of(tokens: NDArray[Any]) -> Tensors:
    """One batch from a flat run of tokens, padded if it is short."""
    size, real = BATCH_SIZE * SEQ_LEN, len(tokens)
    ids = (tokens if real == size else np.pad(tokens, (0, size - real))).astype(np.int64)
    is_start = np.zeros(size + 1, bool)
    np.equal(tokens, EOS, out=is_start[1 : real + 1])
    is_start[::SEQ_LEN] = is_start[real] = True
    bounds = np.flatnonzero(is_start)
    starts, lengths = bounds[:-1], bounds[1:] - bounds[:-1]
    numbers = np.arange(1, len(starts) + 1) - np.searchsorted(starts, starts - starts % SEQ_LEN)
    labels, segments = ids.copy(), np.repeat(numbers, lengths)
    labels[starts] = labels[real:] = -100
    segments[real:] = 0
    arrays = {
        "input_ids": ids,
        "labels": labels,
        "position_ids": np.arange(size) - np.repeat(starts, lengths),
        "segment_ids": segments,
    }
    batch = {name: torch.from_numpy(each.reshape(-1, SEQ_LEN)) for name, each in arrays.items()}
    targets = real - np.searchsorted(starts, real)
    bounds, longest = np.append(starts, size).astype(np.int32), np.array(lengths.max())
    return batch | {
        "num_items_in_batch": torch.from_numpy(np.array(max(1, targets), np.float32)),
        "use_cache": _NO_CACHE,
        "seq_idx": batch["segment_ids"],
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.from_numpy(bounds)),
        **dict.fromkeys(["max_length_q", "max_length_k"], torch.from_numpy(longest)),
    }


def packed(runs: Iterable[NDArray[Any]]) -> Iterator[Tensors]:
    """Concatenates runs of tokens, and cuts batches from them."""
    size, rest = BATCH_SIZE * SEQ_LEN, np.zeros(0, np.uint16)
    for run in runs:
        tokens = np.concatenate([rest, run])
        whole = len(tokens) - len(tokens) % size
        yield from map(tensors_of, tokens[:whole].reshape(-1, size))
        rest = tokens[whole:]
    if len(rest):
        yield tensors_of(rest)
