"""These need DeepSpeed, which no extra installs, since its presence slows the other trainers."""

from importlib.util import find_spec

import pytest

from tests.integrations.deepspeed_job import STAGES
from tests.integrations.training import check_epochs, check_weights, run_job

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return run_job("deepspeed_job", tmp_path_factory.mktemp("deepspeed"))


@pytest.mark.parametrize("name", ["accelerate", *STAGES])
def test_two_ranks_learn_what_one_plain_process_does_also_in_a_short_last_step(job, name):
    assert len(job[name].steps) == 4
    check_epochs(job[name].steps, 2)
    check_weights(job[name].steps, job[name].weights)


@pytest.mark.parametrize("stage", STAGES)
def test_lightning_counts_a_short_last_step(job, stage):
    assert job[stage].notes["global step"] == 4


def test_accelerates_auto_micro_batch_is_the_loaders(job):
    assert job["accelerate"].notes["micro-batch"] == 2
