import numpy as np
import pytest

from engine.records.training import LOSSES
from tests.sdk.steps import TOKENS, adam, assert_differ, assert_same, chosen, datum, logprobs, table, train
from tests.tiny import VOCAB_SIZE

pytestmark = [pytest.mark.slow, pytest.mark.smoke]

ADVANTAGES = np.array([1.0, -1.0, 2.0, -2.0, 0.5, 0.0, -0.5])
LOG_RATIOS = np.array([0.5, 0.5, -0.5, -0.5, 0.0, 0.1, 1.6])
MASK = np.array([0.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0])


def clipped(ratio, low, high):
    return -np.minimum(ratio * ADVANTAGES, np.clip(ratio, low, high) * ADVANTAGES)


POLICY_LOSSES = [
    ("importance_sampling", None, lambda lp: -np.exp(LOG_RATIOS) * ADVANTAGES),
    ("ppo", None, lambda lp: clipped(np.exp(LOG_RATIOS), 0.8, 1.2)),
    ("ppo", {"clip_low_threshold": 0.7}, lambda lp: clipped(np.exp(LOG_RATIOS), 0.7, 1.2)),
    ("cispo", None, lambda lp: -np.clip(np.exp(LOG_RATIOS), 0, 4) * lp * ADVANTAGES),
    ("dro", {"beta": 0.5}, lambda lp: -lp * ADVANTAGES + 0.25 * LOG_RATIOS**2),
    ("gspo", None, lambda lp: clipped(np.exp(LOG_RATIOS[MASK != 0].mean()), 0.9997, 1.0004)),
]


def test_a_new_run_is_the_base_model_and_learns(new_run, reference, model_name):
    run = new_run()
    info = run.get_info()
    assert (info.model_data.model_name, info.is_lora, info.lora_rank) == (model_name, True, 4)
    assert run.get_tokenizer().vocab_size == 256
    assert_same(logprobs(run), chosen(reference))
    losses = train(run, 5)
    assert_same(losses[0], -chosen(reference).sum())
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(("loss", "config", "formula"), POLICY_LOSSES)
def test_a_policy_loss_is_its_formula(new_run, reference, loss, config, formula):
    assert {"cross_entropy", "stable_reinforce", *(name for name, _, _ in POLICY_LOSSES)} == set(LOSSES)
    expected = chosen(reference)
    inputs = {"logprobs": expected - LOG_RATIOS, "advantages": ADVANTAGES, "sequence_ratio_mask": MASK}
    data = [datum(**{name: inputs[name].tolist() for name in LOSSES[loss].inputs})]
    result = new_run().forward_backward(data, loss, config).result()
    assert_same(result.metrics["loss:sum"], formula(expected).sum())
    assert_same(result.loss_fn_outputs[0]["logprobs"].to_numpy(), expected)


def test_a_step_on_a_gradient_that_is_not_finite_fails_by_name_and_the_run_goes_on(new_run):
    run, twin = new_run(), new_run()
    run.forward_backward([datum(logprobs=[-100.0] * 7, advantages=[1.0] * 7)], "importance_sampling").result()
    with pytest.raises(Exception, match="the gradient is not finite"):
        run.optim_step(adam()).result()
    assert_same(logprobs(run), logprobs(twin))
    assert train(run, 2)[1] < -logprobs(twin).sum()


def test_cross_entropy_gives_each_tokens_loss_and_takes_ones_for_absent_weights(new_run, reference):
    import tinker

    weights, pairs = np.linspace(-1, 2, 7, dtype=np.float32), np.array([TOKENS[1:], TOKENS[:-1]]).T
    data = [datum(weights=weights), datum(target_tokens=tinker.TensorData.from_numpy(pairs))]
    result = new_run().forward_backward(data, "cross_entropy").result()
    weighted, plain = (output["elementwise_loss"].to_numpy() for output in result.loss_fn_outputs)
    assert_same(weighted, -weights * chosen(reference))
    assert_same(plain, -np.take_along_axis(table(reference)[:-1], pairs, 1))
    assert_same(result.metrics["loss:sum"], weighted.sum() + plain.sum())


def test_several_targets_per_position_dense_or_sparse_beside_a_flat_datum(new_run, reference):
    import torch

    targets = torch.randint(VOCAB_SIZE, (7, 9), generator=torch.Generator().manual_seed(0))
    weights = torch.zeros(7, 9).index_put((torch.tensor([1, 5]), torch.tensor([8, 0])), torch.tensor([0.5, 2.0]))
    wide = datum(target_tokens=targets, weights=weights)
    assert wide.loss_fn_inputs["weights"].sparse_crow_indices is not None
    result = new_run().forward_backward([datum(), wide, wide, datum()], "cross_entropy").result()

    expected = np.take_along_axis(table(reference)[:-1], targets.numpy(), axis=1)
    for output, values in zip(
        result.loss_fn_outputs, [chosen(reference), expected, expected, chosen(reference)], strict=True
    ):
        assert output["logprobs"].shape == list(values.shape)
        assert_same(output["logprobs"].to_numpy(), values)
    assert_same(result.metrics["loss:sum"], -2 * (chosen(reference).sum() + (expected * weights.numpy()).sum()))


@pytest.mark.parametrize("traced", [False, True])
def test_a_custom_loss_trains_like_the_same_built_in_one(service, new_run, traced):
    built_in, custom = new_run(), new_run()
    [loss] = train(built_in)
    if traced:
        function = service.create_custom_loss(lambda logprobs: (-logprobs.sum(), {}), {"logprobs": 1}).result()
    else:

        def function(_data, all_logprobs):
            return -all_logprobs[0].sum(), {}

    result = custom.forward_backward_custom([datum()], function)
    custom.optim_step(adam()).result()
    assert_same(result.result().metrics["loss:sum"], loss)
    assert_same(logprobs(custom), logprobs(built_in))


def test_every_step_reports_the_gradient_norm_before_clipping(new_run):
    def norm(copies, **params):
        run = new_run()
        run.forward_backward([datum()] * copies, "cross_entropy")
        return run.optim_step(adam(**params)).result().metrics["grad_norm:mean"]

    assert norm(1) > 1
    assert_same(norm(3, grad_clip_norm=0.01), 3 * norm(1))


def test_a_batch_that_the_sdk_cuts_into_chunks_comes_back_whole_and_in_order(new_run, reference):
    data = [datum([1, index % 256]) for index in range(1100)]
    result = new_run().forward_backward(data, "cross_entropy").result()
    expected = table(reference, [1])[0, np.arange(1100) % 256]
    assert_same([output["logprobs"].data[0] for output in result.loss_fn_outputs], expected)
    assert_same(result.metrics["loss:sum"], -expected.sum())


def test_resuming_with_the_optimizer_continues_the_run_and_without_it_starts_a_fresh_one(service, new_run):
    run = new_run(rank=3, train_mlp=False)
    train(run, 2)
    path, saved = run.save_state("two").result().path, logprobs(run)
    resumed = service.create_training_client_from_state_with_optimizer(path).result()
    fresh = service.create_training_client_from_state(path).result()
    assert fresh.get_info().lora_rank == 3
    assert_same(logprobs(fresh), saved)
    for each in (run, resumed, fresh):
        train(each, tokens=TOKENS[::-1])
    assert_same(logprobs(resumed), logprobs(run))
    assert_differ(logprobs(fresh), logprobs(run))


def test_a_name_clash_fails_unless_overwritten(service, new_run):
    import tinker

    run = new_run()
    run.save_state("latest").result()
    train(run)
    with pytest.raises(tinker.RequestFailedError, match="already exists"):
        run.save_state("latest").result()
    path = run.save_state("latest", overwrite=True).result().path
    assert_same(logprobs(service.create_training_client_from_state(path).result()), logprobs(run))


def test_a_run_that_cannot_be_made_is_refused_by_name(service, new_run, tmp_path):
    import tinker

    refusals = {
        "rank is 129, but may be at most 128": lambda: new_run(rank=129),
        "rank is -1": lambda: new_run(rank=-1),
        "rank 0 trains the whole model": lambda: new_run(rank=0, train_mlp=False),
        "'adamw' or 'dimuon'": lambda: new_run(optimizer=tinker.types.optimizer.OptimizerConfigBase(type="sgd")),
        "'Qwen/Qwen3-8B' is not served here": lambda: service.create_lora_training_client("Qwen/Qwen3-8B").result(),
        "is not served here": lambda: service.create_sampling_client(base_model=str(tmp_path)).result(),
        "not a checkpoint path": lambda: service.create_training_client_from_state(str(tmp_path)).result(),
        "no checkpoint": lambda: service.create_training_client_from_state("tinker://../weights/..").result(),
    }
    for cause, attempt in refusals.items():
        with pytest.raises((tinker.BadRequestError, tinker.NotFoundError), match=cause):
            attempt()
    assert new_run(rank=128).get_info().lora_rank == 128
