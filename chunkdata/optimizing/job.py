"""A job from start to finish, on one rank or many: what `optimize` and `tokenize` share.

Rank 0 claims the folder, every rank writes its share of the inputs that have no receipt yet, and
rank 0 puts all receipts into the manifest.
"""

import functools
import inspect
import itertools
import json
import multiprocessing
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch.distributed as dist
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from chunkdata.arrays import Ints
from chunkdata.errors import BadSample, ChunkDataError, differences, warn
from chunkdata.hashing import best_digest, digest
from chunkdata.loader.ranks import GlooTransport, Transport
from chunkdata.optimizing.storing import CommonKind
from chunkdata.optimizing.writers import Plan, Receipt, check_pickles, run_writers
from chunkdata.processes import launched_ranks, process_group_started
from chunkdata.readers.folders.manifest import (
    MANIFEST,
    PART_NAME,
    VERSION,
    Manifest,
    parse_manifest,
)
from chunkdata.readers.memory import Indexable
from chunkdata.reporting import printable
from chunkdata.storage.concurrency import overlapped
from chunkdata.storage.files import StorageError
from chunkdata.storage.folders import Folder
from chunkdata.tally import Tally

# The entries of a job that may change on request, since a failing function needs mending.
_CODE, _CALLED = "code", "called"
_RECEIPT_NAME = re.compile(r"\.part-\d+\.json")
_SCRATCH_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
_BAR_NAME = 24  # The bar is cut to the terminal's width, so a longer one would hide the progress.

T = TypeVar("T")

_JOIN_TIME = timedelta(minutes=10)
# A rank may finish long before the others. A dead one is noticed at once, by its socket.
_FINISH_TIME = timedelta(days=7)
_groups = itertools.count()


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


def run_job(
    plan: Plan,
    inputs: Indexable,
    job: dict[str, Any],
    *,
    workers: int,
    processes: bool,
    overwrite: bool,
    accept_changed_code: bool,
    progress: bool,
    distributed: bool,
) -> Summary:
    """`job` holds, as JSON values, all that decides the samples."""
    if multiprocessing.current_process().name.startswith("chunkdata-worker"):
        raise ChunkDataError(
            "A worker process, which imports the script, reached the call that started it. "
            "Put that call under `if __name__ == '__main__':`."
        )
    if processes:
        check_pickles(plan, inputs[0])
    job, folder = json.loads(json.dumps(job)), plan.folder
    with _connect(distributed) as peers:
        jobs = peers.gather(job)
        for rank, other in enumerate(jobs):
            if found := differences(jobs[0], other, ("on rank 0", f"on rank {rank}")):
                raise ChunkDataError(
                    f"The ranks have different jobs: {found}. Give each all inputs, in the same "
                    "order; they divide them by themselves."
                )
        earlier = peers.on_first_rank(lambda: _claim(folder, job, overwrite, accept_changed_code))
        if not all(sees := peers.gather(folder.read(MANIFEST) is not None)):
            raise ChunkDataError(
                f"Rank {sees.index(False)} does not see what rank 0 wrote to the output folder. "
                "Choose a bucket or a network file system, so that all ranks share it."
            )
        remaining = _remaining_inputs(folder, earlier, len(inputs))
        mine = np.array_split(remaining, peers.ranks)[peers.rank]
        kind, receipts = CommonKind(), []
        _include_kinds(kind, earlier)
        done = (len(inputs) - len(remaining)) // peers.ranks
        name = printable(folder.path)
        name = name if len(name) <= _BAR_NAME else f"...{name[3 - _BAR_NAME :]}"
        bar = tqdm(
            desc=name if peers.ranks == 1 else f"{name}, rank 0 of {peers.ranks}",
            total=done + len(mine),
            initial=done,
            disable=not progress or peers.rank > 0,
            mininterval=0.5,
        )
        with bar, closing(run_writers(plan, inputs, mine, workers, processes)) as turns:
            for used, written in turns:
                _include_kinds(kind, written)
                receipts += written
                bar.update(used)
        everyone = earlier + [receipt for each in peers.gather(receipts) for receipt in each]
        return peers.on_first_rank(lambda: _finish(folder, job, everyone))


def describe_function(function: Callable[..., Any] | None) -> dict[str, Any]:
    """Its name, its bound arguments and its source, as far as they can be told."""
    if function is None:
        return {"function": None}
    arguments: list[Any] = []
    while isinstance(function, functools.partial):
        arguments += [function.args, function.keywords]
        function = function.func
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    own = {"function": named.__qualname__, "arguments": best_digest(arguments), _CODE: _code(named)}
    called = sorted(filter(None, map(_code, _called_by(named))))
    return own | ({_CALLED: digest(called)} if called else {})


def _code(named: Any) -> str | None:
    try:
        return digest(inspect.getsource(named))
    except (OSError, TypeError):  # built in, or typed at a prompt
        return None


def _called_by(named: Any) -> list[Any]:
    """The functions of its own module that it names, and those that they name."""
    found, pending = [named], [*vars(named).values()] if inspect.isclass(named) else [named]
    while pending:
        if not inspect.isfunction(function := getattr(each := pending.pop(), "__func__", each)):
            continue
        codes, values = [function.__code__], list[Any]()
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            values += map(function.__globals__.get, code.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                values.append(cell.cell_contents)
        for value in filter(inspect.isfunction, values):
            if value.__module__ == named.__module__ and value not in found:
                found.append(value)
                pending.append(value)
    return found[1:]


# The output folder.


def _claim(folder: Folder, job: dict[str, Any], overwrite: bool, any_code: bool) -> list[Receipt]:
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
    no_code = dict.fromkeys((_CODE, _CALLED))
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


def _remaining_inputs(folder: Folder, receipts: list[Receipt], inputs: int) -> Ints:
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


def _include_kinds(common: CommonKind, receipts: list[Receipt]) -> None:
    """A writer compares only its own samples; this compares those of different writers."""
    for receipt in receipts:
        try:
            common.include(receipt.kind.kind, receipt.kind.source)
        except BadSample as error:
            raise StorageError(
                f"Input {receipt.kind.source}: {error} Then start again, with overwrite=True."
            ) from None


def _finish(folder: Folder, job: dict[str, Any], receipts: list[Receipt]) -> Summary:
    receipts = sorted(receipts, key=lambda receipt: receipt.name)
    _include_kinds(CommonKind(), receipts)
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


# The ranks.


@dataclass
class _Peers:
    rank: int = 0
    ranks: int = 1
    transport: Transport = field(default_factory=Transport)

    def gather(self, message: T) -> list[T]:
        try:
            return self.transport.gather(message)
        except RuntimeError as error:
            raise ChunkDataError(
                f"Rank {self.rank} lost contact with another rank, so the output is unfinished. "
                "Look at the other ranks' logs, then run the job again; it continues where it "
                "stopped."
            ) from error

    def on_first_rank(self, action: Callable[[], T]) -> T:
        """Rank 0's result, or its error, on every rank."""
        try:
            results = [action()] if self.rank == 0 else []
        except ChunkDataError as error:
            self.gather(([], str(error)))
            raise
        results, failure = self.gather((results, ""))[0]
        if failure:
            raise ChunkDataError(failure)
        return results[0]

    def close(self) -> None:
        self.transport.close()


@contextmanager
def _connect(distributed: bool) -> Iterator[_Peers]:
    """The ranks that share the job, with or without a process group of the caller's."""
    rank, ranks = launched_ranks()
    if not distributed or ranks == 1:
        yield _Peers()
        return
    with ExitStack() as cleanup:
        try:
            if not process_group_started():
                _start_group(rank, ranks)
                cleanup.callback(dist.destroy_process_group)
            # A roll call first, which does not wait for days. It stays open, since a rank that
            # is still joining would fail if another left, and that one would then wait for it.
            roll_call = dist.new_group(backend="gloo", timeout=_JOIN_TIME)
            cleanup.callback(dist.destroy_process_group, roll_call)
            peers = _Peers(rank, ranks, GlooTransport(None, _FINISH_TIME.total_seconds()))
        except (RuntimeError, ValueError) as error:
            raise ChunkDataError(
                f"Rank {rank} of {ranks} could not reach the other ranks. All must make this call; "
                f"to write on one alone, pass distributed=False. ({error})"
            ) from error
        yield cleanup.enter_context(closing(peers))


def _start_group(rank: int, ranks: int) -> None:
    untyped: Any = dist
    store, _, _ = next(untyped.rendezvous("env://", rank, ranks, timeout=_JOIN_TIME))
    # torchrun's store outlives a group, whose stale keys would mislead the next one.
    prefix = f"chunkdata/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_groups)}"
    store = untyped.PrefixStore(prefix, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=_JOIN_TIME)
