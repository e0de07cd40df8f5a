"""Running each measurement in a process of its own, so that no cache is warm from another."""

import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

Run = dict[str, Any]
_LIMIT_SECONDS = 900


class RunFailed(Exception):
    pass


def together(calls: Sequence[Callable[[], Any]], start_method: str = "forkserver") -> list[Any]:
    """Each call's result. The fork server has imported torch and no more, which saves seconds."""
    context: Any = multiprocessing.get_context(start_method)
    context.set_forkserver_preload(["torch"])
    processes, results = {}, {}
    try:
        for call in calls:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_answer, args=(call, sender))
            process.start()
            processes[receiver] = process
            sender.close()
        while waiting := [each for each in processes if each not in results]:
            if not (ready := wait(waiting, _LIMIT_SECONDS)):
                raise RunFailed(f"No result after {_LIMIT_SECONDS} s.")
            for receiver in ready:
                failure, results[receiver] = receiver.recv()
                if failure:
                    raise RunFailed(failure)
        for process in processes.values():
            process.join(5)
    finally:
        for process in processes.values():
            process.kill()
    return [results[receiver] for receiver in processes]


def fresh(call: Callable[[], Any], start_method: str = "forkserver") -> Any:
    return together([call], start_method)[0]


def on_ranks(ranks: int, call: Callable[[int, int], Any]) -> list[Any]:
    """`call(rank, ranks)` in real processes that form a gloo group on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        return together([partial(_as_rank, call, rank, ranks, store) for rank in range(ranks)])


def in_turn(
    contenders: Mapping[str, Callable[[], Run]],
    repeats: int | Mapping[str, int],
    launch: Callable[[Callable[[], Run]], Run] = fresh,
) -> dict[str, list[Run]]:
    """Round after round of all contenders, so that a slow minute of the machine hits them alike."""
    counts = dict.fromkeys(contenders, repeats) if isinstance(repeats, int) else repeats
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for number in range(max(counts.values())):
        for name, call in contenders.items():
            if number < counts[name]:
                print(f"  {name} ({number + 1}/{counts[name]})", file=sys.stderr, flush=True)
                runs[name].append(launch(call))
    return runs


def spawned(call: Callable[[], Run]) -> Run:
    """For memory: a forked process would not count the pages of torch that it never touches."""
    run: Run = fresh(call, "spawn")
    return run


def peak_megabytes() -> float:
    """Not `ru_maxrss`, which starts at the parent's peak."""
    found = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024 / 1e6


def _answer(call: Callable[[], Any], sender: Connection) -> None:
    os.dup2(2, 1)  # The standard output is for tables.
    multiprocessing.set_start_method(None, force=True)  # the platform's own, for peers' workers
    try:
        sender.send((None, call()))
    except Exception:
        sender.send((traceback.format_exc(), None))


def _as_rank(call: Callable[[int, int], Any], rank: int, ranks: int, store: Path) -> Any:
    import torch
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=ranks)
    result = call(rank, ranks)
    dist.barrier()
    dist.destroy_process_group()
    return result
