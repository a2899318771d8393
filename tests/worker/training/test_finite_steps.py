"""No step that is accepted leaves a number that is not finite, and none is taken on a batch that failed."""

import pytest
import torch
from msgspec.structs import replace

from engine.records.errors import Failure
from engine.records.training import AdamParams, DimuonParams, OptimStep
from engine.records.wire import Ok
from tests.worker.harness import train

EXTREMES = [
    AdamParams(eps=0),
    AdamParams(eps=1e-50, beta2=0),
    AdamParams(learning_rate=0, eps=0),
    AdamParams(learning_rate=1e30),
    AdamParams(learning_rate=1e30, beta1=1 - 1e-12),
    AdamParams(learning_rate=1e30, weight_decay=1e30),
    AdamParams(learning_rate=1, weight_decay=1e30),
    AdamParams(beta1=1 - 1e-16, beta2=1 - 1e-16),
    AdamParams(grad_clip_norm=1e-50),
    AdamParams(learning_rate=float("nan")),
    DimuonParams(1e30),
    DimuonParams(1e30, beta1=1 - 1e-16, grad_clip_norm=1e-50),
]


@pytest.mark.parametrize("rank", [4, 0])
def test_extreme_settings_leave_everything_finite_and_a_step_that_would_overflow_changes_nothing(rig, rank):
    overflows = 0
    for params in (each for each in EXTREMES if rank or isinstance(each, AdamParams)):
        name, _ = rig.tenant(rank, steps=0)
        for batches in ([train(name, [9])], [], []):
            before = rig.state(name)
            stepped = rig.do(*batches, OptimStep(name, params))
            after = rig.state(name)
            assert all(tensor.isfinite().all() for tensor in after.values()), params
            if stepped.overflows:
                overflows += 1
                torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert overflows


def test_a_step_without_eps_is_taken_and_moves_each_weight_by_the_rate(rig):
    name, _ = rig.tenant(steps=0)
    before = rig.state(name)
    assert rig.do(train(name, [9]), OptimStep(name, AdamParams(0.01, eps=0))).step == 1
    after = rig.state(name)
    moves = torch.cat([(after[key] - before[key]).abs().flatten() for key in before if key.startswith("base_model")])
    assert moves.max() == pytest.approx(0.01, rel=1e-3)


def test_a_step_behind_a_batch_that_fails_in_the_worker_only_drops_the_gradient(rig):
    name, _ = rig.tenant()
    before, too_long = rig.state(name), train(name, [rig.worker.plan.longest_beside(0) + 1])
    good, bad = replace(train(name, [9]), position=1), replace(too_long, position=2)
    _, failure, dropped = rig.run(good, bad, OptimStep(name, AdamParams(), needs=(1, 2)))
    assert isinstance(failure, Failure) and dropped == Ok()
    torch.testing.assert_close(rig.state(name), before, atol=0, rtol=0)
    assert rig.do(replace(good, position=2), OptimStep(name, AdamParams(), needs=(2,))).step == 2
