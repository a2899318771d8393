"""What one tenant does, or suffers, changes nothing for another."""

import numpy as np
import pytest
import torch

from engine.records.training import AdamParams, Attach, Detach, OptimStep
from tests.worker.harness import sample, train


def test_company_changes_nothing_even_when_it_is_nan(rig):
    alone, among, (broken, broken_spec) = rig.tenant(seed=1), rig.tenant(seed=1), rig.tenant(rank=9, seed=2)
    rig.poison(broken)
    expected = rig.do(train(alone[0], [5, 9]))
    expected_sample = rig.do(sample(rig.publish(*alone), 9)).completions[0]

    lost, found, _, refused, sampled = rig.run(
        train(broken, [6, 4]),
        train(among[0], [5, 9]),
        OptimStep(broken, AdamParams(weight_decay=0.5)),
        sample(rig.publish(broken, broken_spec), 30),
        sample(rig.publish(*among), 9),
    )

    assert np.isnan(lost.loss)
    assert "not finite" in refused.message
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-5)
    np.testing.assert_allclose(sampled.completions[0].logprobs, expected_sample.logprobs, atol=1e-5)
    torch.testing.assert_close(rig.state(among[0]), rig.state(alone[0]), atol=1e-4, rtol=1e-4)


def test_a_slot_keeps_nothing_of_its_last_tenant(rig):
    name, spec = rig.tenant(steps=0)
    pristine = rig.state(name)
    rig.do(train(name, [9]), OptimStep(name, AdamParams(0.1)), train(name, [9]), Detach(name), Attach(name, spec))
    torch.testing.assert_close(rig.state(name), pristine, atol=0, rtol=0)


def test_a_small_request_does_not_wait_for_anothers_backlog(rig):
    (busy, _), (small, _), answered = rig.tenant(), rig.tenant(), []
    commands = [*(train(busy, [12] * 4) for _ in range(10)), train(small, [5]), sample(None, 5, max_tokens=1)]
    rig.submit(*((command, lambda _, tenant=command.tenant: answered.append(tenant)) for command in commands))
    rig.run()
    assert len(answered) == len(commands)
    assert {small, "sampler"} <= set(answered[:4])


@pytest.mark.parametrize("command", [train("nobody", [3]), OptimStep("nobody", AdamParams())])
def test_a_command_for_a_tenant_without_a_slot_fails_alone(rig, command):
    refused, served = rig.run(command, train(rig.tenant()[0], [3]))
    assert refused.message == "nobody has no slot in this worker"
    assert served.logprobs.shape == (3, 1)
