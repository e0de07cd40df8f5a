"""One launch on 2 ranks for the jobs of all test files, since ranks take long to import trainers.

A test file names its job as `JOB`, and takes the fixture `job`: what that module's `main(folder)`
returned on rank 0, and its "folder". Only the jobs of the selected tests are run.
They are run once, by whichever xdist worker asks first. A job that fails or hangs ends the launch,
and fails its own tests and those of the later jobs.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from filelock import FileLock

from tests.integrations.training import finish_job, write_corpus
from tests.support.torchrun import finish, start_torchrun


class Job(NamedTuple):
    module: str
    write_data: Callable = write_corpus


def reset_accelerate():
    """It keeps its settings in singletons, which would pass from test to test."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="session")
def launch(request, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trainers"
    files = {item.module for item in request.session.items if "launch" in item.fixturenames}
    # Lightning comes first, so that it starts the process group itself, after the loader is made.
    jobs = sorted(
        (each.JOB for each in files), key=lambda job: ("lightning" not in job.module, job)
    )
    with FileLock(root.with_suffix(".lock")):
        if not root.exists():
            root.mkdir()
            (root / "log").write_text("The launch was broken off. See the first test that failed.")
            (root / "log").write_text(run_jobs(root, jobs))
    return root


def run_jobs(root, jobs):
    """What went wrong, if anything did."""
    for module, write_data in jobs:
        (root / module).mkdir()
        write_data(root / module)
    process = start_torchrun(2, "-m", __name__, root, *(each.module for each in jobs))
    try:
        output = finish(process, check=False)
    except subprocess.TimeoutExpired as error:
        return f"{error}\n{(error.output or b'').decode(errors='replace')[-6000:]}"
    return f"torchrun gave {process.returncode}:\n{output[-6000:]}" if process.returncode else ""


@pytest.fixture(scope="module")
def job(request, launch):
    name = request.module.JOB.module
    log, saved = (launch / "log").read_text(), launch / f"{name}.pt"
    # Once all jobs are done, a launch that ends badly is the fault of any.
    if not saved.exists() or (log and (launch / "results.pt").exists()):
        pytest.fail(log, pytrace=False)
    return torch.load(saved, weights_only=False) | {"folder": launch / name}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name in sys.argv[2:]:
        results = import_module(name).main(root / name)
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            torch.save(results, root / f"{name}.pt")
        reset_accelerate()
    finish_job(root, None)
