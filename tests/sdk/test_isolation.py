import math

import numpy as np
import pytest

from tests.sdk.steps import (
    TOKENS,
    adam,
    assert_differ,
    assert_same,
    chosen,
    datum,
    logprobs,
    random_tokens,
    sample,
    train,
)

pytestmark = pytest.mark.slow


def test_a_tenant_that_turns_to_nan_changes_nobody_else(new_run):
    import tinker

    alone, healthy, broken = new_run(), new_run(), new_run(rank=8)
    expected = train(alone, 8)
    overflowing = datum(logprobs=[-1e30] * 7, advantages=[1.0] * 7)
    assert not math.isfinite(broken.forward_backward([overflowing], "importance_sampling").result().metrics["loss:sum"])
    with pytest.raises(tinker.RequestFailedError, match="gradient is not finite"):
        broken.optim_step(adam()).result()
    with pytest.raises(tinker.RequestFailedError, match="would leave weights that are not finite"):
        train(broken, 1, learning_rate=1e30, weight_decay=1e30)
    train(broken, 2)
    broken.optim_step(adam(learning_rate=1e30)).result()  # The weights are finite, but their products are not.
    assert np.isnan(logprobs(broken)).all()

    # Queued first and long enough to be in the passes that the healthy tenant joins.
    company = [broken.forward_backward([datum(random_tokens(200, n))] * 8, "cross_entropy") for n in range(16)]
    assert_same(train(healthy, 8), expected)
    assert all(math.isnan(each.result().metrics["loss:sum"]) for each in company)
    assert_same(logprobs(healthy), logprobs(alone))
    with pytest.raises(tinker.RequestFailedError, match="diverged"):
        sample(broken.save_weights_and_get_sampling_client().result())


def test_weight_decay_touches_only_its_own_tenant(new_run):
    decaying, other = new_run(), new_run()
    for run in (decaying, other):
        train(run, 2)
    before = logprobs(other)
    decaying.optim_step(adam(weight_decay=50)).result()
    assert_differ(logprobs(decaying), before)
    assert_same(logprobs(other), before)


def test_a_tenant_that_leaves_passes_on_neither_weights_nor_gradients(server, model_name, new_run, reference):
    with server.client() as leaving:
        run = leaving.create_lora_training_client(model_name, rank=4, seed=0).result()
        expected = train(run, 3)
        run.forward_backward([datum(TOKENS[::-1])], "cross_entropy").result()
    assert new_run().optim_step(adam()).result().metrics["grad_norm:mean"] == 0
    run = new_run()
    assert_same(logprobs(run), chosen(reference))
    assert_same(train(run, 3), expected)


def test_a_sequence_has_the_same_logprobs_packed_with_others_as_alone(new_run):
    runs = [new_run(rank=rank, seed=rank) for rank in (1, 4, 16)]
    sequences = [random_tokens(length, length) for length in (2, 9, 130, 40)]
    for run in runs:
        train(run)
    alone = [[logprobs(run, tokens) for tokens in sequences] for run in runs]
    together = [run.forward_backward([datum(tokens) for tokens in sequences], "cross_entropy") for run in runs]
    for future, expected in zip(together, alone, strict=True):
        outputs = [output["logprobs"].to_numpy() for output in future.result().loss_fn_outputs]
        assert_same(np.concatenate(outputs), np.concatenate(expected))


def test_a_small_request_does_not_wait_for_another_tenants_backlog(new_run):
    small, large = new_run(), new_run()
    data = [datum(random_tokens(500, 0))] * 8
    backlog = [large.forward_backward(data, "cross_entropy") for _ in range(60)]
    backlog[0].result()
    train(small)
    assert not backlog[-1].future().done()
