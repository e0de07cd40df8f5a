"""These need DeepSpeed, which `make test-trainers` installs. It would slow the other tests."""

from importlib.util import find_spec

import pytest

from tests.integrations.phases_job import STEPS, phased, plain_steps, steer
from tests.integrations.training import check_epochs, check_resumed, check_weights, run_job

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs make test-trainers")

STAGES, ENGINES = [0, 2], ["engine 0", "engine 2", "engine 3"]


def on_cpu(folder, ranks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return run_job("deepspeed_job", folder, ranks)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return on_cpu(tmp_path_factory.mktemp("deepspeed"), 2)


@pytest.fixture(scope="module")
def alone(job):
    return on_cpu(job["folder"], 1)


@pytest.mark.parametrize("name", ["accelerate", *STAGES, *ENGINES])
def test_two_ranks_learn_what_one_plain_process_does_also_in_a_short_last_step(job, name):
    assert len(job[name].steps) == 4
    check_epochs(job[name].steps, 2)
    check_weights(job[name].steps, job[name].weights)


@pytest.mark.parametrize("name", STAGES + ENGINES)
def test_a_short_last_step_is_counted(job, name):
    assert job[name].notes["global step"] == 4


def test_accelerates_auto_micro_batch_is_the_loaders(job):
    assert job["accelerate"].notes["micro-batch"] == 2


def test_zero_resumes_identically_and_keeps_the_users_own_state(job):
    check_resumed(job["engine 2"], job["resumed"], 1)
    assert job["resumed"].notes["mine"] == 7


@pytest.mark.parametrize(("batch", "step"), [(4, 1), (5, 1), (6, 2)])
def test_one_rank_resumes_with_the_losses_of_two_also_from_inside_a_step(job, alone, batch, step):
    whole, resumed = job["engine 0"], alone[batch]
    assert list(map(sorted, resumed.steps)) == list(map(sorted, whole.steps[step:]))
    assert resumed.notes["losses"] == pytest.approx(whole.notes["losses"][step:], rel=1e-5)
    check_weights(whole.steps, resumed.weights)


def test_what_would_repeat_samples_is_refused_unless_overridden(alone):
    for words, (refusal, overridden) in alone["refusals"].items():
        assert words in refusal and overridden is None


@pytest.mark.parametrize("name", ["phases 0", "phases 2", "accelerate in phases"])
def test_phases_set_the_accumulation_and_changes_hold_from_the_next_step(job, name):
    run, changes = job[name], [] if "accelerate" in name else [steer]
    assert list(map(sorted, run.steps)) == plain_steps(phased(job["folder"]), *changes)
    check_weights(run.steps, run.weights)


def test_one_rank_finishes_the_phases_under_the_changes_that_two_made(job, alone):
    whole, resumed = job["phases 0"], alone["phases"]
    assert list(map(sorted, resumed.steps)) == list(map(sorted, whole.steps[2:]))
    assert resumed.notes["global step"] == whole.notes["global step"] == STEPS
    check_weights(whole.steps, resumed.weights)


def test_the_manuals_loop_trains_two_epochs(job):
    check_epochs(job["documented"].steps, 2)
