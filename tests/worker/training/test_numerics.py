"""Losses, gradients and steps against PEFT and torch's AdamW, in float32."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine.records.training import LOSSES, AdamParams, OptimStep
from engine.worker.batch.packed import Mode
from tests.worker.harness import (
    all_logprobs,
    backpropagate,
    branching,
    gradient_error,
    record_passes,
    rows_of,
    target_logprobs,
    train,
    trained,
    with_tokens,
)

LENGTHS = [30, 7, 19]


def published_formula(loss, lp, inputs, config):
    """Written from the definitions, without the worker's code."""
    if loss == "cross_entropy":
        return -(inputs["weights"] * lp).sum()
    q, advantage = inputs["logprobs"], inputs["advantages"]
    ratio = torch.exp(lp - q)
    if loss == "stable_reinforce":  # without its centering
        kl = q - lp if config["kl_estimator"] == "k1" else ratio - 1 - ratio.log()
        return (-advantage * lp + config["kl_coeff"] * kl * inputs["is_sampled"]).sum()
    if loss == "gspo":
        parts = zip((lp - q).split(LENGTHS), inputs["sequence_ratio_mask"].split(LENGTHS), strict=True)
        means = torch.cat([gap[mask > 0].mean().expand_as(gap) for gap, mask in parts])
        ratio = torch.exp(means.detach() + lp - lp.detach())
    if loss == "importance_sampling":
        return -(ratio * advantage).sum()
    if loss == "dro":
        return (-lp * advantage + 0.5 * config["beta"] * (lp - q) ** 2).sum()
    clipped = torch.clamp(ratio, config["clip_low_threshold"], config["clip_high_threshold"])
    if loss == "cispo":
        return -(clipped.detach() * lp * advantage).sum()
    return -torch.min(ratio * advantage, clipped * advantage).sum()


def centering(oracle, batch):
    sequences = np.split(batch.tokens, np.cumsum(batch.lengths)[:-1])
    advantages = torch.from_numpy(batch.inputs["advantages"])
    rows = advantages[:, 0] != 0
    lp = torch.cat([all_logprobs(oracle, tokens) for tokens in sequences])[rows]
    lp, q = (
        lp.gather(1, torch.from_numpy(batch.sampler_top.tokens).long()),
        torch.tensor(batch.sampler_top.logprobs).exp(),
    )
    rho = (1 - q.sum(1, keepdim=True)) / (1 - lp.exp().sum(1, keepdim=True)).clamp(min=1e-6)
    return (advantages[rows] * (q - rho * lp.exp()).detach() * lp).sum()


def assert_matches_formula(rig, tenant, command, result):
    oracle = rig.oracle(*tenant)
    inputs = {name: torch.from_numpy(values) for name, values in command.batch.inputs.items()}
    expected = published_formula(command.loss, target_logprobs(oracle, command.batch), inputs, command.config)
    if command.batch.sampler_top:
        expected = expected + centering(oracle, command.batch)
    expected.backward()
    assert result.loss == pytest.approx(expected.item(), rel=1e-4, abs=1e-3), command.loss
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4, command.loss


def test_all_losses_in_one_pass_match_their_formulas(rig, monkeypatch):
    monkeypatch.setattr(rig.worker.model.head, "chunk_rows", 16)  # so that sequences span chunks
    tenants = [rig.tenant(rank=2 + index, seed=index) for index in range(len(LOSSES))]
    settings = {"cispo": {"clip_high_threshold": 1.1}, "dro": {"beta": 0.7}}
    commands = [
        train(name, LENGTHS, seed=3, loss=loss, **settings.get(loss, {}))
        for (name, _), loss in zip(tenants, LOSSES, strict=True)
    ]
    for tenant, command, result in zip(tenants, commands, rig.run(*commands), strict=True):
        assert_matches_formula(rig, tenant, command, result)


def test_stable_reinforce_shares_prefixes_and_its_forward_pass_adds_nothing(rig):
    tenant, sequences = rig.tenant(), branching(np.random.default_rng(0))
    command = train(tenant[0], list(map(len, sequences)), loss="stable_reinforce", kl_estimator="k3", kl_coeff=0.3)
    command, batches = with_tokens(command, sequences), record_passes(rig)
    scored, result = rig.run(replace(command, forward_only=True), command)
    assert 0 < rows_of(batches, Mode.TRAIN) < sum(map(len, sequences)) * 1.5  # for both requests
    assert scored.loss == pytest.approx(result.loss, rel=1e-5)
    assert_matches_formula(rig, tenant, command, result)


@pytest.mark.parametrize("loss", ["importance_sampling", "ppo", "cispo", "gspo"])
def test_a_placeholder_logprob_without_an_advantage_adds_nothing(rig, loss):
    results = []
    for placeholder in (-100.0, 0.0):
        name, _ = rig.tenant()
        command = train(name, [9], loss=loss)
        command.batch.inputs["advantages"][::3], command.batch.inputs["logprobs"][::3] = 0, placeholder
        results.append((rig.do(command).loss, rig.gradients(name)))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_clipped_ratio_adds_no_gradient_even_if_it_overflows(rig):
    name, _ = rig.tenant()
    command = train(name, [9], loss="ppo")
    command.batch.inputs["advantages"][:], command.batch.inputs["logprobs"][:] = 1, -100
    assert rig.do(command).loss == pytest.approx(-9 * 1.2)
    assert rig.do(OptimStep(name, AdamParams())).grad_norm == 0


@pytest.mark.parametrize("clip", [0, 1])
def test_a_gradient_that_is_not_finite_is_dropped_and_changes_nothing(rig, clip):
    name, _ = rig.tenant()
    before, command = rig.state(name), train(name, [9], loss="importance_sampling")
    command.batch.inputs["logprobs"][4] = -100
    stepped = rig.do(command, OptimStep(name, AdamParams(weight_decay=0.5, grad_clip_norm=clip)))
    assert (stepped.step, np.isfinite(stepped.grad_norm)) == (1, False)
    torch.testing.assert_close(rig.state(name), before, atol=0, rtol=0)


def test_several_targets_for_a_position_may_repeat(rig):
    tenant, neighbour = rig.tenant(), rig.tenant()
    command = train(tenant[0], [12, 5], width=3)
    command.batch.targets[::2, 2] = command.batch.targets[::2, 0]
    result, _ = rig.run(command, train(neighbour[0], [6]))
    oracle = rig.oracle(*tenant)
    np.testing.assert_allclose(result.logprobs, backpropagate(oracle, command), atol=1e-4)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4


def test_gradients_add_up_over_calls_and_forward_adds_nothing(rig):
    tenant = rig.tenant()
    first, second = train(tenant[0], [9, 60], seed=1), train(tenant[0], [11], seed=2)
    rig.do(first, train(tenant[0], [8], seed=3, forward_only=True), second)
    oracle = rig.oracle(*tenant)
    backpropagate(oracle, first)
    backpropagate(oracle, second)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4


def test_a_pass_may_have_a_single_token(rig):
    tenant = rig.tenant()
    command, oracle = train(tenant[0], [1]), rig.oracle(*tenant)
    np.testing.assert_allclose(rig.do(command).logprobs, backpropagate(oracle, command), atol=1e-4)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4


@pytest.mark.parametrize("rank", [5, 0], ids=["lora", "full"])
def test_queued_steps_match_adamw_as_every_field_changes(rig, rank):
    tenant = rig.tenant(rank=rank, steps=0)
    oracle = rig.oracle(*tenant)
    optimizer = torch.optim.AdamW(oracle.parameters())
    steps = [
        AdamParams(1e-3, eps=1e-4),
        AdamParams(2e-3, beta1=0.5, beta2=0.7, eps=1e-3, weight_decay=0.3),
        AdamParams(1e-3, eps=1e-4, grad_clip_norm=0.05),
    ]
    batches = [train(tenant[0], [20, 35], seed=seed) for seed in range(len(steps))]

    pairs = zip(batches, steps, strict=True)
    results = rig.run(*(command for batch, adam in pairs for command in (batch, OptimStep(tenant[0], adam))))

    for batch, adam, stepped in zip(batches, steps, results[1::2], strict=True):
        backpropagate(oracle, batch)
        norm = torch.nn.utils.clip_grad_norm_(oracle.parameters(), adam.grad_clip_norm or float("inf"))
        assert stepped.grad_norm == pytest.approx(norm.item(), rel=1e-3)
        optimizer.param_groups[0].update(
            lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps, weight_decay=adam.weight_decay
        )
        optimizer.step()
        optimizer.zero_grad()
    state = rig.state(tenant[0])
    for name, expected in trained(oracle).items():
        torch.testing.assert_close(state[name], expected.detach(), atol=2e-5, rtol=0)


def test_full_fine_tuning_leaves_the_base_as_it_was(rig):
    probe = train(rig.tenant(steps=0)[0], [15], forward_only=True)
    before = rig.do(probe).logprobs
    rig.tenant(rank=0, steps=2)
    np.testing.assert_array_equal(rig.do(probe).logprobs, before)


@pytest.mark.parametrize(
    ("flag", "modules"),
    [
        ("train_attn", {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ("train_mlp", {"gate_proj", "up_proj", "down_proj"}),
        ("train_unembed", {"lm_head"}),
    ],
)
def test_each_flag_trains_its_own_modules(rig, flag, modules):
    flags = {"train_attn": False, "train_mlp": False, "train_unembed": False} | {flag: True}
    tenant = rig.tenant(**flags)
    command, oracle = train(tenant[0], [10]), rig.oracle(*tenant)
    rig.do(command)
    backpropagate(oracle, command)
    gradients = rig.gradients(tenant[0])
    assert {name.split(".")[-3] for name in gradients} == modules
    assert gradient_error(gradients, oracle) < 1e-4


def test_a_new_adapter_is_pefts_distribution_and_a_function_of_its_seed(rig):
    one, same, other = (rig.state(rig.tenant(rank=64, seed=seed, steps=0)[0]) for seed in (7, 7, 8))
    name = "base_model.model.model.layers.1.mlp.down_proj.lora_A.weight"
    torch.testing.assert_close(one, same, atol=0, rtol=0)
    assert abs(np.corrcoef(one[name].flatten(), other[name].flatten())[0, 1]) < 0.05
    scaled = one[name] * 96**0.5
    assert 0.99 < scaled.abs().max() <= 1
    assert scaled.var() == pytest.approx(1 / 3, rel=0.05)
    assert not any(tensor.any() for name, tensor in one.items() if "lora_B" in name)
