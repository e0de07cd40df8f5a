"""Real ranks, of which one has no image; and a kill with a resume on other ranks."""

import gc

import pytest
import torch
import torch.distributed as dist

from tests.jobs.images import KILLED_AFTER, train
from tests.support.images import write_chats
from tests.support.torchrun import finish, start_torchrun

JOB = "tests/jobs/images.py"


def test_ddp_and_fsdp_train_and_a_killed_run_goes_on_with_the_same_steps(tmp_path):
    kinds = {"images": lambda _: True, "text": lambda _: False, "mixed": lambda n: n % 3 == 0}
    for name, has_images in kinds.items():
        (tmp_path / name).mkdir()
        write_chats(tmp_path / name, 40 if name == "mixed" else 12, has_images=has_images)
    output = finish(start_torchrun(2, JOB, tmp_path, "wrappers", "whole", "killed"), check=False)
    assert (tmp_path / "killed.pt").exists() and "SIGKILL" in output, output[-6000:]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        train(tmp_path, "resumed")
    finally:
        gc.collect()  # A DDP model must not outlive its group.
        dist.destroy_process_group()

    runs = (torch.load(tmp_path / f"{each}.pt") for each in ("whole", "killed", "resumed"))
    whole, killed, resumed = runs
    assert len(killed["steps"]) == KILLED_AFTER < len(whole["steps"]) - 2
    for ours, theirs in zip(resumed["steps"], whole["steps"], strict=True):
        assert ours[0] == theirs[0] and ours[1] == pytest.approx(theirs[1], rel=1e-4)
    torch.testing.assert_close(resumed["model"], whole["model"], atol=1e-4, rtol=0)
