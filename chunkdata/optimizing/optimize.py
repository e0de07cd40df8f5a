"""`optimize`: a function's samples, computed once and kept in Arrow files."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from dataclasses import dataclass
from typing import Any

from chunkdata.arguments import check_bytes, check_int
from chunkdata.errors import BadSample, require
from chunkdata.optimizing.fingerprints import describe_function, describe_inputs
from chunkdata.optimizing.job import run_job
from chunkdata.optimizing.output import Summary
from chunkdata.optimizing.storing import Item, store
from chunkdata.optimizing.writer import Assignment, Work
from chunkdata.processes import usable_cores
from chunkdata.readers.memory import Indexable
from chunkdata.storage.files import Path
from chunkdata.storage.folders import open_folder
from chunkdata.tally import Tally


def optimize(
    fn: Callable[[Any], Any],
    inputs: Indexable | Iterable[Any],
    output_dir: Path,
    *,
    chunk_bytes: int | str | None = None,
    chunk_size: int | None = None,
    num_workers: int | None = None,
    keep_data_ordered: bool = True,
    overwrite: bool = False,
    accept_changed_code: bool = False,
    progress: bool = True,
    distributed: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Write the samples of `fn` for each input, for `open_reader` or `load` to read back.

    The same call continues an output that was left unfinished. Under torchrun, every rank makes it.

    Args:
        fn: Returns one sample, or yields many. None is left out and counted.
        chunk_bytes: The most that a file holds, such as "64MB". Give this or `chunk_size`.
        chunk_size: The most samples that a file holds.
        num_workers: Processes; by default this rank's share of the cores. 0 uses this process.
        keep_data_ordered: If False, workers share one queue, which balances uneven work.
        overwrite: Discard earlier output, finished or not.
        accept_changed_code: Continue, and keep what was written, although `fn` has been edited.
        distributed: False writes everything from this rank alone.
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function of one input, not {fn!r}.")
    if (chunk_bytes is None) == (chunk_size is None):
        raise ValueError('Pass exactly one of chunk_bytes (such as "64MB") and chunk_size.')
    assignment = Assignment(
        _FunctionWork(fn),
        open_folder(output_dir, storage_options),
        math.inf if chunk_bytes is None else check_bytes("chunk_bytes", chunk_bytes),
        math.inf if chunk_size is None else check_int("chunk_size", chunk_size),
        keep_data_ordered,
    )
    workers = usable_cores() if num_workers is None else check_int("num_workers", num_workers, 0)
    require("pyarrow", "arrow", "optimize")
    inputs = _indexable(inputs)
    job = describe_function(fn) | {"inputs": describe_inputs(inputs), "ordered": keep_data_ordered}
    return run_job(
        assignment,
        inputs,
        job,
        workers=workers or 1,
        processes=workers > 0,
        overwrite=overwrite,
        accept_changed_code=accept_changed_code,
        progress=progress,
        distributed=distributed,
    )


@dataclass(frozen=True)
class _FunctionWork(Work):
    function: Callable[[Any], Any]

    def items(self, given: Any, tally: Tally) -> Iterator[Item]:
        for sample in self._samples(given):
            if sample is None:
                tally.left_out["transform"] += 1
            else:
                yield store(sample)

    def _samples(self, given: Any) -> Iterator[Any]:
        try:
            result = self.function(given)
            yield from result if isinstance(result, Iterator) else (result,)
        except Exception as error:
            raise BadSample(
                f"fn failed with {type(error).__name__}: {error}. Mend it, or return None to leave "
                "the input out. The same call, with accept_changed_code=True, then continues where "
                "it stopped."
            ) from error


def _indexable(inputs: Any) -> Indexable:
    indexed = isinstance(inputs, Sized) and hasattr(inputs, "__getitem__")
    walkable = indexed or isinstance(inputs, Iterable)
    if isinstance(inputs, str | bytes | Mapping | Set) or not walkable:
        raise ValueError(
            f"inputs must be a list or another sequence, not a {type(inputs).__name__}: its order "
            "decides who writes what. For a folder's files, pass sorted(glob.glob(...))."
        )
    listed: Indexable = inputs if indexed else list(inputs)
    if not len(listed):
        raise ValueError("inputs is empty, so there is nothing to write. Check how it is made.")
    return listed
