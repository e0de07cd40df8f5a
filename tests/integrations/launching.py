"""One launch on 2 ranks for the jobs of all test files, since ranks take long to import trainers.

A test file names its job as `JOB`, and takes the fixture `job`: what that module's `main(folder)`
returned on rank 0, and its "folder". Only the jobs of the selected tests are run.
"""

import os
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
from tests.support.torchrun import torchrun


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
        if not (root / "results.pt").exists():
            for module, write_data in jobs:
                (root / module).mkdir(parents=True, exist_ok=True)
                write_data(root / module)
            torchrun(2, "-m", __name__, root, *(each.module for each in jobs))
    return root


@pytest.fixture(scope="module")
def job(request, launch):
    name = request.module.JOB.module
    return torch.load(launch / "results.pt", weights_only=False)[name] | {"folder": launch / name}


if __name__ == "__main__":
    root, results = Path(sys.argv[1]), {}
    for name in sys.argv[2:]:
        results[name] = import_module(name).main(root / name)
        torch.distributed.barrier()
        reset_accelerate()
    finish_job(root, results)
