"""Megatron's `.bin` and `.idx`, with one sequence for each document."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkdata.readers.optimized import Part
from chunkdata.readers.tokens import MEGATRON_DTYPES, MEGATRON_HEADER, MEGATRON_MAGIC

_CODES = {np.dtype(dtype): code for code, dtype in MEGATRON_DTYPES.items()}


def megatron_files(
    stem: str, runs: Sequence[tuple[NDArray[Any], NDArray[Any]]]
) -> list[tuple[Part, bytes]]:
    """`runs` are pairs of flat ids, all of one dtype, and the lengths of their documents."""
    dtype = runs[0][0].dtype
    lengths = np.concatenate([lengths for _, lengths in runs], dtype="<i8")
    count = len(lengths)
    tokens = b"".join(ids.data for ids, _ in runs)
    index = b"".join(
        [
            MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, _CODES[dtype], count, count + 1),
            lengths.astype("<i4").tobytes(),
            ((np.cumsum(lengths) - lengths) * dtype.itemsize).astype("<i8").tobytes(),
            np.arange(count + 1, dtype="<i8").tobytes(),
        ]
    )
    return [
        (Part(f"{stem}.bin", len(tokens), count), tokens),
        (Part(f"{stem}.idx", len(index)), index),
    ]
