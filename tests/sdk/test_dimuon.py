"""A run has one optimizer for good, and its checkpoints know which."""

import pytest

from tests.sdk.steps import adam, assert_differ, assert_same, datum, logprobs, train

pytestmark = pytest.mark.slow


def steps(run, count):
    import tinker

    for _ in range(count):
        run.forward_backward([datum()], "cross_entropy")
        run.optim_step(tinker.DimuonParams(learning_rate=0.03, grad_clip_norm=-1)).result()
    return logprobs(run)


def test_it_learns_and_resumes_and_only_a_new_run_switches(service, server, new_run, rest):
    import tinker

    dimuon = tinker.DimuonOptimizerConfig()
    run = new_run(optimizer=dimuon)
    before, saved = logprobs(run), steps(run, 2)
    assert saved.sum() > before.sum() + 5
    path = rest.copy_weights(run.save_state("two").result().path, destination_project_id="archive").result()
    resumed = service.create_training_client_from_state_with_optimizer(path).result()
    afresh = service.create_training_client_from_state(path, optimizer=dimuon).result()
    switched = service.create_training_client_from_state(path).result()
    described = [rest.get_weights_info_by_tinker_path(path).result(), resumed.get_info(), switched.get_info()]
    assert [each.optimizer_config.type for each in described] == ["dimuon", "dimuon", "adamw"]

    with pytest.raises(Exception, match=r"is for adamw, but the run was made with dimuon.*To switch"):
        run.optim_step(adam()).result()
    assert_same(steps(resumed, 1), expected := steps(run, 1))
    assert_differ(steps(afresh, 1), expected)
    assert_same(train(switched)[0], -saved.sum())
    said = [each["tenant"] for each in server.log_records() if "numbers may differ" in each["event"]]
    assert said.count(run.model_id) == 1

    old_style = {"model_id": switched.model_id, "seq_id": 100, "path": path, "optimizer": True}
    loading = server.http.post("/api/v1/load_weights", json=old_style).json()
    refusal = server.http.post("/api/v1/retrieve_future", json={"request_id": loading["request_id"]}).json()
    assert "holds the state of dimuon, but this run uses adamw" in refusal["error"]
    with pytest.raises(Exception, match="rank 0 has none"):
        new_run(rank=0, optimizer=dimuon)
