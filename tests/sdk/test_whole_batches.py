"""The server's idea of where the SDK cuts a batch, against the SDK itself."""

import numpy as np
import pytest

from engine.api.tinker.parts import PART_DATUMS
from tests.sdk.steps import adam, assert_same, datum, logprobs, prompt, random_tokens, train
from tests.tiny import VOCAB_SIZE

pytestmark = pytest.mark.slow


def short(index):
    return datum(random_tokens(2, index))


def wide(index, last=1):
    """Returns 1.2 MB of targets and weights, so that the SDK cuts after every fourth."""
    import tinker

    targets = np.ones((5, 20_000), np.int64)
    targets[-1, -1] = last
    inputs = {"target_tokens": targets, "weights": np.full(targets.shape, 1e-4, np.float32)}
    return tinker.Datum(
        prompt(random_tokens(5, index)), {name: tinker.TensorData.from_numpy(each) for name, each in inputs.items()}
    )


@pytest.mark.parametrize(
    ("make", "count", "index"),
    [(short, 1100, 1050), (short, PART_DATUMS + 9, PART_DATUMS + 2), (wide, 9, 5), (wide, 8, 1)],
)
def test_a_batch_with_a_bad_datum_moves_no_weights_and_counts_once_when_mended(new_run, make, count, index):
    import tinker

    run, twin = new_run(), new_run()
    for each in (run, twin):
        train(each)  # With momentum, even a step without a gradient would move the weights.
    good = [make(number) for number in range(count)]
    bad = [*good[:index], wide(index, VOCAB_SIZE) if make is wide else datum([VOCAB_SIZE, 1]), *good[index + 1 :]]
    for future in (run.forward_backward(bad, "cross_entropy"), run.optim_step(adam())):
        with pytest.raises(tinker.RequestFailedError, match=rf"data\[{index}\]"):
            future.result()
    assert_same(logprobs(run), logprobs(twin))

    with pytest.raises(tinker.RequestFailedError):
        run.forward_backward(bad, "cross_entropy").result()
    for each in (run, twin):
        each.forward_backward(good, "cross_entropy")
    metrics, expected = (each.optim_step(adam()).result().metrics for each in (run, twin))
    assert_same(metrics["unclipped_grad_l2:mean"], expected["grad_norm:mean"])
    assert_same(logprobs(run), logprobs(twin))


def test_no_step_applies_a_custom_loss_whose_gradient_is_refused_in_one_part(server, new_run):
    import tinker

    def loss(data, logprobs):
        return sum(each.sum() * (np.nan if index == 5 else -1e-4) for index, each in enumerate(logprobs)), {}

    run = new_run()
    backward = run.forward_backward_custom([wide(number) for number in range(9)], loss)
    with pytest.raises(tinker.RequestFailedError, match=r"data\[5\].weights"):
        backward.result()
    # The SDK takes no further calls on such a client, but a step that was queued may have been sent by then.
    step = {"model_id": run.model_id, "seq_id": 7, "adam_params": {}}
    outcome = server.http.post("/api/v1/retrieve_future", json={"request_id": f"{run.model_id}:4"})
    assert outcome.headers["content-type"] == "application/x-protobuf"  # The first part was accepted.
    request_id = server.http.post("/api/v1/optim_step", json=step).json()["request_id"]
    outcome = server.http.post("/api/v1/retrieve_future", json={"request_id": request_id})
    assert "a request before it failed: data[5].weights" in outcome.json()["error"]
