"""Running scripts under the real torchrun, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_torchrun(ranks, *arguments, options=(), port=None):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port or free_port()}", *options),
        *map(str, arguments),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, check=True, timeout=500):
    """The job's output. With `check`, it must have exited cleanly."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.terminate()
    assert not check or process.returncode == 0, output[-6000:]
    return output


def torchrun(ranks, *arguments, options=()):
    return finish(start_torchrun(ranks, *arguments, options=options))
