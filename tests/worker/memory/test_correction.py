"""Training learns from running out of memory, under an allocator whose limit the memory budget does not know."""

from dataclasses import dataclass

import pytest
import torch

from engine.records.training import AdamParams, OptimStep
from engine.worker.memory import correction
from engine.worker.memory.activations import Activations
from engine.worker.memory.budget import Cost
from engine.worker.model.stepwise import KEEP_ALL
from tests.worker.harness import Rig, train

TOKENS = 24


@dataclass
class Crowd:
    """Tenants that take turns, in a budget that has room for a pass and for only some of them."""

    rig: Rig
    names: list[str]
    pass_bytes: int
    stray_bytes: int = 0
    underestimate: float = 1.0
    failures: int = 0

    def unreserved_bytes(self):
        return self.rig.worker.budget.free_bytes + self.rig.worker.plan.idle_workspace_bytes - self.stray_bytes

    def failures_in(self, rounds):
        before = self.failures
        for name in self.names * rounds:
            self.rig.do(train(name, [TOKENS]), OptimStep(name, AdamParams()))
        return self.failures - before


@pytest.fixture
def crowd(tiny_model, tmp_path, monkeypatch):
    rig = Rig(tiny_model, tmp_path, plan={"training_floor_bytes": 0})
    worker, activations, forward = rig.worker, Activations.of(rig.worker.model), rig.worker.model.forward
    crowd = Crowd(rig, [rig.tenant(rank=2)[0] for _ in range(6)], TOKENS * activations.token_bytes(KEEP_ALL))
    worker.budget.make_room(float("inf"), Cost.IDLE_SLOTS)
    room_bytes = crowd.pass_bytes + 4 * worker.trainer.slots.size_of(crowd.names[0])
    worker.budget.capacity_bytes += room_bytes - worker.budget.free_bytes

    def forward_within_the_limit(batch, recompute):
        if len(batch.tokens) * activations.token_bytes(recompute) * crowd.underestimate > crowd.unreserved_bytes():
            crowd.failures += 1
            raise torch.OutOfMemoryError
        return forward(batch, recompute)

    monkeypatch.setattr(worker.model, "forward", forward_within_the_limit)
    monkeypatch.setattr(worker.device, "unreserved_bytes", crowd.unreserved_bytes)
    return crowd


def test_nothing_is_measured_until_a_pass_has_failed(crowd, monkeypatch):
    monkeypatch.setattr(correction, "_CALM_MICRO_BATCHES", 2)
    monkeypatch.setattr(crowd.rig.worker.device, "unreserved_bytes", lambda: pytest.fail("it waited for the device"))
    assert crowd.failures_in(rounds=2) == 0 < crowd.rig.worker.trainer.slots.paged_out


def test_memory_that_is_missing_costs_one_failure_and_is_used_again_once_it_is_back(crowd, monkeypatch):
    monkeypatch.setattr(correction, "_CALM_MICRO_BATCHES", 6)
    own = crowd.rig.worker.trainer.passes.correction
    crowd.stray_bytes = crowd.pass_bytes // 2
    assert crowd.failures_in(rounds=4) == 1 and own.missing_bytes == crowd.stray_bytes

    crowd.stray_bytes = 0
    assert crowd.failures_in(rounds=1) == 0 and own.usable_bytes(crowd.pass_bytes) == crowd.pass_bytes


def test_passes_that_need_more_than_their_estimate_soon_stop_failing(crowd):
    crowd.underestimate = 1.3
    assert 0 < crowd.failures_in(rounds=2) <= 2
    assert crowd.failures_in(rounds=3) == 0
