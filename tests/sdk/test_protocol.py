import httpx
import pytest

from tests.sdk.steps import TOKENS, adam, assert_same, datum, logprobs, prompt, random_tokens, sample, train
from tests.tiny import VOCAB_SIZE

pytestmark = pytest.mark.slow


def test_queued_requests_take_effect_in_the_order_they_were_issued(new_run):
    def issue(run):
        for step in range(6):
            yield run.forward_backward([datum(random_tokens(12, step))], "cross_entropy")
            yield run.forward([datum()], "cross_entropy")
            yield run.optim_step(adam(learning_rate=0.003 * (step + 1)))

    def numbers(future):
        metrics = future.result().metrics
        return metrics.get("loss:sum") or metrics["grad_norm:mean"]

    one_by_one = [numbers(future) for future in issue(new_run())]
    assert_same([numbers(future) for future in list(issue(new_run()))], one_by_one)


def test_a_request_whose_reply_was_lost_runs_once_and_keeps_its_result(new_run, monkeypatch):
    import tinker
    from tinker.resources.training import AsyncTrainingResource

    def norm(run):
        loss = run.forward_backward([datum()], "cross_entropy").result().metrics["loss:sum"]
        return loss, run.optim_step(adam()).result().metrics["grad_norm:mean"]

    expected, replies, send = norm(new_run()), [], AsyncTrainingResource.forward_backward

    async def lose_the_first_reply(self, **request):
        replies.append(await send(self, **request))
        if len(replies) == 1:
            raise tinker.APIConnectionError(request=httpx.Request("POST", "http://127.0.0.1"))
        return replies[-1]

    monkeypatch.setattr(AsyncTrainingResource, "forward_backward", lose_the_first_reply)
    assert_same(norm(new_run()), expected)
    assert replies[0].request_id == replies[1].request_id


def test_a_request_that_is_refused_or_never_sent_changes_nothing_and_later_ones_run(new_run):
    import tinker

    expected, run = train(new_run(), 2), new_run()
    image = tinker.ModelInput(chunks=[tinker.types.ImageChunk(data=b"png", format="png", expected_tokens=7)])
    refusals = {
        r"data\[1\].model_input\[0\] is -1": run.forward_backward([datum(), datum([-1, 2])], "cross_entropy"),
        r"target_tokens\[0\] is 272": run.forward_backward([datum([1, VOCAB_SIZE])], "cross_entropy"),
        "takes only text": run.forward_backward([tinker.Datum(image, datum().loss_fn_inputs)], "cross_entropy"),
        "but stable_reinforce takes": run.forward_backward([datum()], "stable_reinforce"),
        "learning_rate is -1": run.optim_step(adam(learning_rate=-1)),
        "beta2 is 1": run.optim_step(adam(beta2=1)),
        "is for dimuon, but the run was made with adamw": run.optim_step(tinker.types.DimuonParams(learning_rate=1)),
        "'../../up' cannot name a checkpoint": run.save_state("../../up"),
        "ttl_seconds is 0": run.save_weights_for_sampler("brief", ttl_seconds=0),
        "it is not an age1": run.save_weights_external("x", age_encryption_recipients=["age1"]),
    }
    never_sent = run.forward_backward([datum()], "cross_entropy", {"beta": None})
    assert_same(train(run, 2), expected)
    with pytest.raises(TypeError):
        never_sent.result()
    for cause, future in refusals.items():
        with pytest.raises(tinker.RequestFailedError, match=cause) as caught:
            future.result()
        assert caught.value.category == "user"


@pytest.mark.parametrize("bad_id", [-1, VOCAB_SIZE])
def test_a_bad_token_in_a_prompt_is_refused_at_once(base_sampler, bad_id):
    import tinker

    with pytest.raises(tinker.BadRequestError, match=rf"prompt\[1\] is {bad_id}"):
        sample(base_sampler, [1, bad_id])
    assert len(sample(base_sampler).sequences[0].tokens) == 8


def test_two_thousand_samples_and_large_batches_all_finish_and_heartbeats_are_answered(
    server, service, base_sampler, new_run
):
    import tinker

    run, params = new_run(), tinker.SamplingParams(max_tokens=2, stop=[])
    before = logprobs(run)
    samples = [base_sampler.sample(prompt(TOKENS[: 1 + n % 8]), 1, params) for n in range(2000)]
    batches = [run.forward([datum(random_tokens(250, n))] * 2, "cross_entropy") for n in range(100)]
    heartbeat = {"session_id": service.holder.get_session_id()}
    for future in samples[::50]:
        # Within the time that the SDK gives a heartbeat.
        assert server.http.post("/api/v1/session_heartbeat", json=heartbeat, timeout=10).status_code == 200
        future.result()
    assert all(len(future.result().sequences[0].tokens) == 2 for future in samples)
    assert all(len(future.result().loss_fn_outputs) == 2 for future in batches)
    assert_same(logprobs(run), before)
