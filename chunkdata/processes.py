"""This process among those that were launched: its rank, and its share of the cores."""

import os
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist


def process_group_started() -> bool:
    return dist.is_available() and dist.is_initialized()


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, also before the process group has started."""
    if process_group_started():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, -(-quota // period))
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
