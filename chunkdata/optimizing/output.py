"""A job's folder: its claim at the start, the receipts of earlier runs, and its manifest."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample, differences, warn
from chunkdata.optimizing.fingerprints import CALLED, CODE
from chunkdata.optimizing.storing import CommonKind
from chunkdata.optimizing.writer import Receipt
from chunkdata.readers.folders.manifest import (
    MANIFEST,
    PART_NAME,
    VERSION,
    Manifest,
    parse_manifest,
)
from chunkdata.reporting import printable
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import StorageError
from chunkdata.storage.folders import Folder
from chunkdata.tally import Tally

_RECEIPT_NAME = re.compile(r"\.part-\d+\.json")
_SCRATCH_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")


@dataclass(frozen=True)
class Summary:
    """What a finished output holds, over all ranks and runs."""

    samples: int
    tokens: int  # 0 for `optimize`
    files: int
    bytes: int
    left_out: dict[str, int]
    changed: dict[str, int]

    def __str__(self) -> str:
        tokens = f" of {self.tokens:,} tokens" if self.tokens else ""
        counts = Tally(Counter(self.left_out), Counter(self.changed)).describe()
        held = f"{self.samples:,} samples{tokens} in {self.files} files of {self.bytes:,} bytes."
        return f"{held} {counts}".strip()


def claim(folder: Folder, job: dict[str, Any], overwrite: bool, any_code: bool) -> list[Receipt]:
    """Mark the folder as this job's, and unfinished. Gives the receipts of its earlier runs."""
    sizes, receipts = folder.list(), []
    if MANIFEST not in sizes:
        if others := [name for name in sizes if not name.startswith(".")]:
            raise StorageError(
                f"{folder.path} holds other files, such as {others[0]}, which would be read with "
                "the output and are never deleted. Choose an empty or a new folder."
            )
    elif not overwrite:
        manifest = parse_manifest(folder.read(MANIFEST) or b"", folder.path_of(MANIFEST))
        if manifest.finished:
            raise StorageError(
                f"{folder.path} holds finished output. Choose another folder, or pass "
                "overwrite=True to replace it."
            )
        if manifest.job and (receipts := _intact_receipts(folder, sizes)):
            _check_same_job(folder, manifest.job, job, any_code)
    if not receipts:
        # If we are killed while clearing, the old receipts belong to no job.
        _put_manifest(folder, Manifest(VERSION, False, {}))
    kept = {part.name for receipt in receipts for part in receipt.files}
    kept |= {receipt.name for receipt in receipts}
    ours = (PART_NAME, _RECEIPT_NAME, _SCRATCH_NAME)
    stale = [name for name in sizes if any(pattern.fullmatch(name) for pattern in ours)]
    overlapped(folder.delete, [name for name in stale if name not in kept])
    _put_manifest(folder, Manifest(VERSION, False, job))
    return receipts


def _put_manifest(folder: Folder, manifest: Manifest) -> None:
    folder.put(MANIFEST, msgspec.json.encode(manifest) + b"\n")


def _intact_receipts(folder: Folder, sizes: dict[str, int]) -> list[Receipt]:
    """The inputs of a receipt that is damaged, or has lost a file, are simply done again."""
    receipts = []
    for data in overlapped(folder.read, list(filter(_RECEIPT_NAME.fullmatch, sizes))):
        with suppress(msgspec.DecodeError):
            receipt = msgspec.json.decode(data or b"", type=Receipt)
            if all(sizes.get(part.name) == part.size for part in receipt.files):
                receipts.append(receipt)
    return receipts


def _check_same_job(
    folder: Folder, old: dict[str, Any], new: dict[str, Any], any_code: bool
) -> None:
    no_code = dict.fromkeys((CODE, CALLED))
    if found := differences(old | no_code, new | no_code, ("there", "here")):
        raise StorageError(
            f"{folder.path} holds the unfinished output of another job: {found}. Restore the "
            "settings to continue it, or pass overwrite=True to start again."
        )
    if not any_code and any(old[key] != new.get(key) for key in old.keys() & no_code):
        raise StorageError(
            f"The function's code has changed since {folder.path} was begun, so the output would "
            "mix the samples of both. Pass overwrite=True to start again, or "
            "accept_changed_code=True if what was written is still right."
        )


def remaining_inputs(folder: Folder, receipts: list[Receipt], inputs: int) -> Ints:
    counts = np.zeros(inputs, np.int64)
    for receipt in receipts:
        for first, end in receipt.inputs:
            counts[first:end] += 1
    if counts.max() > 1:
        raise StorageError(
            f"{folder.path} holds input {counts.argmax()} twice, as two jobs wrote to it at once. "
            "Start one job again, with overwrite=True."
        )
    return np.flatnonzero(counts == 0)


def include_kinds(common: CommonKind, receipts: list[Receipt]) -> None:
    """A writer compares only its own samples; this compares those of different writers."""
    for receipt in receipts:
        try:
            common.include(receipt.kind.kind, receipt.kind.number)
        except BadSample as error:
            raise StorageError(
                f"Input {receipt.kind.number}: {error} Then start again, with overwrite=True."
            ) from None


def finish(folder: Folder, job: dict[str, Any], receipts: list[Receipt]) -> Summary:
    receipts = sorted(receipts, key=lambda receipt: receipt.name)
    include_kinds(CommonKind(), receipts)
    parts = [part for receipt in receipts for part in receipt.files]
    found = {name: size for name, size in folder.list().items() if PART_NAME.fullmatch(name)}
    if wrong := found.items() ^ {(part.name, part.size) for part in parts}:
        raise StorageError(
            f"{folder.path_of(min(wrong)[0])} is not as this job wrote it. Make sure that no other "
            "job writes to the folder, then pass overwrite=True."
        )
    tally = Tally()
    for receipt in receipts:
        tally.add(receipt.tally)
    if not parts:
        overlapped(folder.delete, [receipt.name for receipt in receipts])
        raise StorageError(f"No input gave a sample, so there is no output. {tally.describe()}")
    left_out, changed = dict(tally.left_out), dict(tally.changed)
    _put_manifest(folder, Manifest(VERSION, True, job, left_out, changed, parts))
    overlapped(folder.delete, [receipt.name for receipt in receipts])
    if tally.is_unexpected:
        warn(printable(tally.describe()))
    samples, size = sum(part.samples for part in parts), sum(part.size for part in parts)
    tokens = sum(receipt.tokens for receipt in receipts)
    return Summary(samples, tokens, len(parts), size, left_out, changed)
