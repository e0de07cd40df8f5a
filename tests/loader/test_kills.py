import os
import subprocess
import sys

import psutil
import pytest

from tests.support.torchrun import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory maps")
def test_two_jobs_at_once_use_no_shared_memory_and_a_kill_leaves_nothing(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "tests" / "jobs" / "endless.py"]
    jobs = [
        subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    try:
        assert [job.stdout.readline() for job in jobs] == ["running\n"] * 2
        parents = [psutil.Process(job.pid) for job in jobs]
        children = [child for parent in parents for child in parent.children()]
        assert len(children) >= 2
        mapped = [each.path for process in parents + children for each in process.memory_maps()]
        assert [path for path in mapped if path.startswith("/dev/shm")] == []
    finally:
        for job in jobs:
            job.kill()
    for job in jobs:
        job.communicate(timeout=120)  # The pipe closes only when the job's children are gone too.
    assert list(tmp_path.iterdir()) == []
