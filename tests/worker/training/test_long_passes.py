"""A sequence that is longer than a turn pauses between layers. Here it pauses at every chance."""

import numpy as np
import pytest
import torch

from engine.records.errors import CANCELLED
from engine.records.training import AdamParams, OptimStep
from engine.records.wire import Cancel
from engine.worker.training import long_pass
from tests.worker.harness import backpropagate, gradient_error, sample, train

LONG = 200


@pytest.fixture(autouse=True)
def _shortest_turns(monkeypatch):
    monkeypatch.setattr(long_pass, "_TURN_S", -1)


def start(rig, *commands, user="ada"):
    outcomes = []
    return rig.submit(*((command, outcomes.append) for command in commands), users=[user] * len(commands)), outcomes


def test_others_train_and_sample_in_its_pauses_and_it_still_matches_peft(rig):
    own, other = rig.tenant(), rig.tenant(seed=1)
    request, oracle, command = sample(rig.publish(*other), 9, max_tokens=1), rig.oracle(*own), train(own[0], [LONG])
    alone = rig.do(request).completions[0].logprobs

    _, long = start(rig, command)
    _, small = start(rig, train(other[0], [7]), OptimStep(other[0], AdamParams()), user="bob")
    _, sampled = start(rig, request, user="cyd")
    while len(small) < 2 or not sampled:
        rig.worker.step()

    assert not long and rig.worker.budget.lent_bytes > 0
    assert small[1].step == 2
    np.testing.assert_allclose(sampled[0].completions[0].logprobs, alone, atol=1e-5)
    rig.run()
    np.testing.assert_allclose(long[0].logprobs, backpropagate(oracle, command), atol=1e-4)
    assert gradient_error(rig.gradients(own[0]), oracle) < 1e-4
    assert rig.worker.budget.lent_bytes == 0


@pytest.mark.parametrize(("has_company", "lead"), [(False, 3), (True, 0)])
def test_the_host_runs_ahead_of_the_device_only_while_nobody_else_would_wait(rig, has_company, lead, monkeypatch):
    monkeypatch.setattr(long_pass, "_LEAD_TOKENS", 3 * LONG)
    monkeypatch.setattr(rig.worker.schedule, "_note_seen", lambda _: None)
    own, _ = rig.tenant()
    monkeypatch.setattr(rig.worker.schedule, "_user_seen_at_s", dict.fromkeys(["ada", "bob"][: 1 + has_company], 0))
    running, leads = [], []
    monkeypatch.setattr(rig.worker.device, "mark", lambda: running.append(None) or running.pop)

    _, outcomes = start(rig, train(own, [LONG]))
    while not outcomes:
        leads.append(len(running))
        rig.worker.step()

    assert max(leads) == lead


def test_its_own_step_and_another_long_sequence_wait_for_it(rig):
    (own, _), (other, _) = rig.tenant(), rig.tenant()
    _, first = start(rig, train(own, [LONG]), OptimStep(own, AdamParams()))
    _, second = start(rig, train(other, [LONG]), user="bob")
    while not first:
        assert rig.worker.trainer.long_pass.tenant == own
        rig.worker.step()
    rig.run()
    assert first[1].grad_norm > 0 and len(second[0].logprobs) == LONG


def test_what_does_not_fit_beside_it_waits_and_then_runs(rig, monkeypatch):
    own, other = rig.tenant(), rig.tenant()
    request = sample(rig.publish(*other), 9, max_tokens=1)
    _, long = start(rig, train(own[0], [LONG]))
    with monkeypatch.context() as patch:
        patch.setattr(rig.worker.budget, "available_bytes", lambda *_: 0)
        patch.setattr(rig.worker.cache, "take", lambda _: None)
        _, waiting = start(rig, train(other[0], [7]), request, user="bob")
        while not long:
            assert not waiting
            rig.worker.step()
    rig.run()
    assert sorted(type(outcome).__name__ for outcome in waiting) == ["Logprobs", "Samples"]


def test_cancelled_in_its_backward_pass_it_leaves_the_gradient_as_it_was(rig):
    own, _ = rig.tenant()
    rig.do(train(own, [9]))
    before = rig.gradients(own)
    (request_id,), outcomes = start(rig, train(own, [LONG]))
    while (rig.worker.trainer.slots.get(own).gradient != 0).float().mean() < 0.3:
        rig.worker.step()
    start(rig, Cancel(request_id))
    assert outcomes[0].message == CANCELLED and not rig.worker.has_work
    torch.testing.assert_close(rig.gradients(own), before, atol=0, rtol=0)
    assert rig.worker.budget.lent_bytes == 0
