"""Telling the kinds of token file apart: bare, llm.c, lit-gpt, datatrove, `.npy` and Megatron."""

import re
import struct
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from chunkdata.errors import ChunkDataError
from chunkdata.readers.content import Head
from chunkdata.readers.format import Format, damaged
from chunkdata.readers.formats.boundaries import boundaries_of
from chunkdata.readers.formats.megatron import MEGATRON_DTYPES, megatron_format
from chunkdata.readers.formats.token_arrays import (
    FlatTokensFormat,
    NpyHeader,
    TokenRowsFormat,
    npy_header,
)
from chunkdata.readers.options import FormatOptions, Limits
from chunkdata.storage.files import File

_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_OTHERS = {
    20240522: "an evaluation file of llm.c, with multiple-choice questions",
    20240326: "a model of llm.c",
    20240328: "a tokenizer of llm.c",
}
_LITGPT_MAGIC = b"LITPKDS"
_LITGPT_HEADER = struct.Struct("<7sQBQ")
# The tokenizer, the bytes of a token (in newer releases), and the number of tokens.
_DATATROVE_METADATA = re.compile(rb"[^\n]*?(?:\|([248]))?\r?\n(\d{1,18})(?:\s|$)")
_LARGEST_VOCABULARY = 1 << 19
_FEWEST_JUDGED_IDS = 8


class TokenFormat(Format):
    """Never made itself: a file's header, or what lies beside it, tells its layout."""

    name = "tokens"
    suffixes = (".bin", ".npy", ".idx", ".ds")
    magic = rb"\x93NUMPY|LITPKDS\x01\0"

    @classmethod
    def from_head(cls, head: Head, options: FormatOptions) -> Format:
        head.refuse_codec(cls.name)
        return _layout_of(head.file, head.stored, options.dtype, options.limits)


def _npy_format(file: File, header: NpyHeader, limits: Limits) -> Format:
    shape, by_column, dtype, start = header
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        raise ChunkDataError(
            f"{file.path} holds {dtype} of shape {shape}{' in Fortran order' * by_column}. Token "
            "files hold integers in C order: one long array, or a document in each row."
        )
    if file.size != header.file_size:
        raise damaged(file.path, f"{file.size} bytes do not fit its header's {header.size} tokens")
    if len(shape) == 1 or not header.size:
        return FlatTokensFormat(dtype.str, start, boundaries_of(file))
    return TokenRowsFormat(dtype.str, start, shape[0], shape[1], limits)


def _litgpt_format(file: File, head: bytes) -> Format:
    _, version, code, tokens = _LITGPT_HEADER.unpack_from(head.ljust(_LITGPT_HEADER.size, b"\0"))
    if version != 1 or code not in MEGATRON_DTYPES:
        raise damaged(file.path, "its LITPKDS header is not that of integer tokens in version 1")
    return _after_header(file, MEGATRON_DTYPES[code], _LITGPT_HEADER.size, tokens)


def _after_header(file: File, dtype: str, header_bytes: int, tokens: int) -> Format:
    if file.size != header_bytes + tokens * np.dtype(dtype).itemsize:
        raise damaged(file.path, f"{file.size} bytes do not fit its header's {tokens} tokens")
    return FlatTokensFormat(dtype, header_bytes)


def _datatrove_width(file: File) -> int | None:
    metadata = file.sibling(f"{file.name}.metadata") if file.name.endswith(".ds") else None
    if not metadata or not (match := _DATATROVE_METADATA.match(metadata.read(0, 4096))):
        return None
    tokens = int(match[2])
    width = int(match[1]) if match[1] else 4 if file.size == 4 * tokens else 2
    if file.size < tokens * width or file.size % width:
        raise damaged(
            file.path, f"{file.size} bytes do not fit the {tokens} tokens of its metadata"
        )
    return width


def _refuse_wider_ids(file: File, head: bytes, given: np.dtype[Any]) -> None:
    """Wide ids that are read as narrow ones give each token, and then zeros or nearly so."""
    for width in 8, 4:
        count = len(head) // width
        if width <= given.itemsize or file.size % width or count < _FEWEST_JUDGED_IDS:
            continue
        wide = np.frombuffer(head, f"<u{width}", count)
        parts = wide.view(f"<u{given.itemsize}").reshape(count, -1)
        if wide.max() < _LARGEST_VOCABULARY and (parts[:, 0] > parts[:, 1:].max()).mean() > 0.5:
            raise ChunkDataError(
                f"{file.path} read as {given} begins {parts.ravel()[:8].tolist()} and goes on so, "
                f'which shows ids of {width} bytes. Pass dtype="{wide.dtype}". If these really '
                "are its ids, save them with numpy.save, which records their type."
            )


def _layout_of(file: File, head: bytes, dtype: DTypeLike | None, limits: Limits) -> Format:
    """`head` is the start of the file."""
    if header := npy_header(file, head):
        return _npy_format(file, header, limits)
    if head.startswith(_LITGPT_MAGIC):
        return _litgpt_format(file, head)
    if megatron := megatron_format(file, limits):
        return megatron
    magic, version, tokens = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if stored := _LLMC_DTYPES.get((magic, version)):
        return _after_header(file, stored, _LLMC_HEADER_BYTES, tokens)
    if magic in _LLMC_OTHERS and version < 16:
        raise ChunkDataError(
            f"{file.path} is {_LLMC_OTHERS[magic]}, and no file of tokens. Choose the training "
            "files with a glob."
        )
    if width := _datatrove_width(file):
        fits = dtype is not None and np.dtype(dtype).itemsize == width
        return FlatTokensFormat(
            np.dtype(dtype).str if fits else f"<u{width}", 0, boundaries_of(file)
        )
    if dtype is None:
        raise ChunkDataError(
            f"{file.path} has no header and no .idx beside it, so the width of its tokens is "
            'unknown. Pass dtype="uint16" (as nanoGPT writes) or dtype="uint32".'
        )
    given = np.dtype(dtype)
    if file.size % given.itemsize:
        raise ChunkDataError(
            f"{file.path} has {file.size} bytes, which is no whole number of {given} tokens. "
            "Check dtype, and that the file is complete."
        )
    _refuse_wider_ids(file, head, given)
    return FlatTokensFormat(given.str, 0, boundaries_of(file))
