"""Data and rows that cannot have a gradient get no backward pass, and nothing else changes."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from engine.records.training import LOSSES, AdamParams, OptimStep
from engine.worker.batch.packed import Mode
from tests.worker.harness import (
    Rig,
    backpropagate,
    gradient_error,
    record_passes,
    rows_of,
    train,
    with_sampler_top,
    with_tokens,
)
from tests.worker.training import test_numerics
from tests.worker.training.test_numerics import assert_matches_formula

LENGTHS = [70, 20, 30, 50]
# Only the second datum and a part of the third have weights or advantages.
COUNTS = np.isin(np.arange(sum(LENGTHS)), [*range(70, 90), *range(95, 100), 110])[:, None]


@pytest.fixture(scope="module")
def rig(tiny_model, tmp_path_factory):
    return Rig(tiny_model, tmp_path_factory.mktemp("zero"), micro_batch_tokens=1024)


def masked(command, counts):
    batch = command.batch
    name = "weights" if command.loss == "cross_entropy" else "advantages"
    batch = replace(batch, inputs=batch.inputs | {name: batch.inputs[name] * counts})
    if batch.sampler_top:
        batch = with_sampler_top(batch, np.random.default_rng(0), 256)
    return replace(command, batch=batch)


@pytest.mark.parametrize(
    ("loss", "config", "trained_rows"),
    [
        *((loss, {}, 50) for loss in LOSSES if loss not in ("dro", "stable_reinforce")),
        ("dro", {"beta": 0}, 50),
        ("dro", {"beta": 0.7}, 170),
        ("stable_reinforce", {"kl_coeff": 0}, 50),
        ("stable_reinforce", {"kl_coeff": 0.3}, 170),
    ],
)
def test_only_data_with_a_gradient_get_a_backward_pass(rig, monkeypatch, loss, config, trained_rows):
    monkeypatch.setattr(rig.worker.model.head, "chunk_rows", 16)
    monkeypatch.setattr(test_numerics, "LENGTHS", LENGTHS)
    tenant = rig.tenant()
    command = masked(train(tenant[0], LENGTHS, loss=loss, **config), COUNTS)
    expected = rig.do(replace(command, forward_only=True))
    batches = record_passes(rig)
    result = rig.do(command)
    assert (rows_of(batches, Mode.TRAIN), rows_of(batches, Mode.SCORE)) == (trained_rows, 170 - trained_rows)
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-5)
    assert_matches_formula(rig, tenant, command, result)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_the_output_layer_differentiates_only_rows_with_a_gradient(rig, monkeypatch, rank):
    tenant, head, rows = rig.tenant(rank=rank), rig.worker.model.head, []
    backward = head.backward
    monkeypatch.setattr(head, "backward", lambda hidden, *rest: rows.append(len(hidden)) or backward(hidden, *rest))
    command, oracle = masked(train(tenant[0], LENGTHS, width=2), COUNTS), rig.oracle(*tenant)
    np.testing.assert_allclose(rig.do(command).logprobs, backpropagate(oracle, command), atol=1e-4)
    assert sum(rows) == COUNTS.sum()
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4


@pytest.mark.parametrize(("tail", "trained_rows", "scored_rows"), [(8, 128 + 4 * 8, 0), (90, 128 + 90, 128 + 3 * 90)])
def test_data_without_a_gradient_leave_their_group_if_that_saves_work(rig, tail, trained_rows, scored_rows):
    tenant, rng = rig.tenant(), np.random.default_rng(0)
    prompt = rng.integers(0, 256, 128)
    sequences = [np.concatenate([prompt, rng.integers(0, 256, tail)]) for _ in range(4)]
    command = with_tokens(train(tenant[0], [128 + tail] * 4), sequences)
    command = masked(command, np.repeat([0, 1, 0, 0], 128 + tail).astype(bool)[:, None])
    oracle, batches = rig.oracle(*tenant), record_passes(rig)
    np.testing.assert_allclose(rig.do(command).logprobs, backpropagate(oracle, command), atol=1e-4)
    assert (rows_of(batches, Mode.TRAIN), rows_of(batches, Mode.SCORE)) == (trained_rows, scored_rows)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_a_step_after_only_such_data_follows_the_momentum(rig, rank):
    states = []
    for weight in (0, 1e-30):
        name, _ = rig.tenant(rank=rank)
        stepped = rig.do(masked(train(name, [9]), np.float32(weight)), OptimStep(name, AdamParams(1e-2, eps=1e-4)))
        assert (stepped.step, stepped.grad_norm) == (2, 0)
        states.append(rig.state(name))
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_a_few_scored_rows_between_two_batches_share_their_pass_and_cost_no_gradient(rig, rank):
    tenant = rig.tenant(rank=rank)
    scored, first, second = train(tenant[0], [5], forward_only=True), *(train(tenant[0], [9], seed=s) for s in (1, 2))
    oracle, batches = rig.oracle(*tenant), record_passes(rig)
    rig.do(scored, first, scored, second)
    (batch,) = batches
    # The kernels need each gradient's segments side by side.
    assert [segment.weights.gradient is not None for segment in batch.segments] == [True, False]
    backpropagate(oracle, first)
    backpropagate(oracle, second)
    assert gradient_error(rig.gradients(tenant[0]), oracle) < 1e-4
