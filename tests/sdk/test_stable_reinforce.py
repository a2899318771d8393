"""The default loss of the cookbook's RL, from sampling to the step, against transformers."""

import numpy as np
import pytest

from engine.records.sampling import RECORDED_TOP
from engine.store import Store
from tests.sdk.steps import TOKENS, adam, assert_differ, assert_same, datum, logprobs, sample, table, train

pytestmark = pytest.mark.slow


def rollout(sequence, advantage):
    """As `rl_loop` makes it."""
    from tinker import PromptProvenanceSpan as Prompt
    from tinker import SampledProvenanceSpan as Sampled

    padding, count, named = [0.0] * (len(TOKENS) - 1), len(sequence.tokens), {"sequence_id": sequence.sequence_id}
    inputs = {"logprobs": padding + list(sequence.logprobs), "advantages": padding + [advantage] * count}
    return datum(TOKENS + list(sequence.tokens), **inputs).with_provenance(
        [Prompt(**named, length=len(TOKENS)), Sampled(**named, length=count - 1)],
        [Prompt(**named, offset=1, length=len(padding)), Sampled(**named, length=count)],
    )


def test_on_policy_and_without_kl_it_steps_as_importance_sampling_does(new_run, server):
    run, twin = new_run(), new_run()
    train(run), train(twin)
    sampler = run.save_weights_and_get_sampling_client(record_stability_info=True).result()
    sequences = sample(sampler, n=4, seed=1).sequences
    assert sequences[0].topk_logprobs_np is None
    data, before = list(map(rollout, sequences, [1.0, -0.5, 0.0, 2.0])), logprobs(run)
    for half in (data[:2], data[2:]):
        run.forward_backward(half, "stable_reinforce", {"kl_coeff": 0})
    twin.forward_backward(data, "importance_sampling")
    assert_same(*(each.optim_step(adam(1e-3)).result().metrics["grad_norm:mean"] for each in (run, twin)))
    assert_same(logprobs(run), logprobs(twin))
    assert_differ(logprobs(run), before)
    said = [each["tenant"] for each in server.log_records() if "numbers may differ" in each["event"]]
    assert (said.count(run.model_id), said.count(twin.model_id)) == (1, 0)


@pytest.mark.parametrize(("config", "asked"), [(None, 2), ({"kl_estimator": "k3", "kl_coeff": 0.5}, 20)])
def test_off_policy_it_is_its_formula(new_run, reference, config, asked):
    """The learner is the base model, and the sampler another run, whose top tokens the client asks for too."""
    other = new_run(seed=1)
    train(other, learning_rate=3e-3)
    sampler = other.save_weights_and_get_sampling_client(record_stability_info=True).result()
    (sequence,) = sample(sampler, seed=2, options={"topk_sample_logprobs": asked}).sequences
    top = sample(sampler, seed=2, options={"topk_sample_logprobs": RECORDED_TOP}).sequences[0].topk_logprobs_np
    assert sequence.topk_logprobs_np.token_ids.shape == (8, asked)

    rows = table(reference, TOKENS + list(sequence.tokens))[len(TOKENS) - 1 : -1]
    lp, head = rows[range(8), sequence.tokens], np.take_along_axis(rows, top.token_ids, 1)
    q, p, r = np.exp(top.logprobs), np.exp(head), np.exp(lp - sequence.logprobs)
    centering = ((q - (1 - q.sum(1, keepdims=True)) / (1 - p.sum(1, keepdims=True)) * p) * head).sum()
    kl = 0.5 * (r - 1 - np.log(r)).sum() if config else -0.01 * np.log(r).sum()
    result = new_run().forward_backward([rollout(sequence, 1.5)], "stable_reinforce", config).result()
    assert_differ(centering, 0)
    assert_same(result.metrics["loss:sum"], -1.5 * (lp.sum() - centering) + kl)
    assert_same(result.loss_fn_outputs[0]["logprobs"].to_numpy()[-8:], lp)


def test_a_sequence_that_this_session_did_not_record_is_refused(server, new_run, base_sampler, model_name):
    run = new_run()
    with server.client() as stranger:
        recording = stranger.create_sampling_client(base_model=model_name, record_stability_info=True).result()
        for sampler in (base_sampler, recording):
            with pytest.raises(Exception, match="this session has no record"):
                run.forward_backward([rollout(sample(sampler).sequences[0], 1.0)], "stable_reinforce").result()


def test_a_tempered_dimuon_run_is_replayed_without_its_records_and_goes_on_with_those_left(
    start_server, model_name, reference
):
    import tinker

    def step(run, data):
        run.forward_backward(data, "stable_reinforce").result()
        run.optim_step(tinker.DimuonParams(learning_rate=0.01)).result()
        return logprobs(run)

    server = start_server("--sampled-logprobs", "tempered")
    with server.client() as service:
        sampler = service.create_sampling_client(base_model=model_name, record_stability_info=True).result()
        sequences = sample(sampler, n=4, seed=0, temperature=0.5).sequences
        rows = table(reference, TOKENS + list(sequences[0].tokens))[len(TOKENS) - 1 : -1] / 0.5
        assert_same(sequences[0].logprobs, rows[range(8), sequences[0].tokens] - np.logaddexp.reduce(rows, 1))

        data, dimuon = list(map(rollout, sequences, [1.0, -1.0, 2.0, -2.0])), tinker.DimuonOptimizerConfig()
        run, twin = (service.create_lora_training_client(model_name, 4, 0, optimizer=dimuon).result() for _ in "12")
        expected = [step(twin, data[:2]), step(twin, data[2:])]
        assert_differ(*expected)
        step(run, data[:2])
        server.kill()
        with Store.open(server.data_dir, server=False) as store:
            ids = [each.sequence_id for each in sequences[:2]]
            assert store.database.write("DELETE FROM sampling_records WHERE sequence_id IN (?, ?)", *ids) == 2
        server.start()
        assert_same([logprobs(run), step(run, data[2:])], expected)
