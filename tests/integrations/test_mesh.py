from tests.integrations.mesh_job import RESUMES
from tests.integrations.training import check_epochs, check_resumed, check_weights, run_job


def test_a_plain_loop_under_fsdp2_on_a_mesh_learns_as_one_process_does_and_resumes(tmp_path):
    job = run_job("mesh_job", tmp_path, ranks=4)
    whole = job[None]
    check_epochs(whole.steps, 2)
    check_weights(whole.steps, whole.weights)
    assert whole.notes["steps by rank"] == [whole.steps] * 4, "model-parallel peers differ"
    for step in RESUMES:
        check_resumed(whole, job[step], step)
