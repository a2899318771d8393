"""A run whose optimizer state does not fit on the device keeps it on the host. Here the CPU plays both."""

import pytest
import torch

from engine.records.training import AdamParams, Attach, Detach, DimuonParams, OptimStep
from engine.records.weights import AdapterSpec
from engine.worker.memory.activations import Activations
from engine.worker.training.capacity import largest_rank, longest_sequence
from tests.worker.harness import Rig, train
from tests.worker.memory.checks import check_offloading_changes_nothing


@pytest.fixture
def offloading(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.worker.weights.transfers._STAGE_ELEMENTS", 1 << 10)
    return Rig(tiny_model, tmp_path, {"offloads_optimizer": True}, dtype="bfloat16", max_lora_rank=512)


def test_steps_saves_loads_and_paging_have_the_bits_of_a_resident_slot(offloading, monkeypatch):
    check_offloading_changes_nothing(offloading, offloading.tenant(rank=8), monkeypatch)


def test_a_long_pass_offloads_its_own_tenant_and_a_step_with_room_brings_it_back(offloading, monkeypatch):
    worker, (name, _) = offloading.worker, offloading.tenant(rank=256)
    slot, activations = worker.trainer.slots.get(name), Activations.of(worker.model)
    vars(worker.plan).update(training_floor_bytes=0)
    with monkeypatch.context() as patch:
        room_bytes = slot.row_bytes + 99 * activations.token_bytes(activations.choices[-1])
        patch.setattr(
            worker.budget, "capacity_bytes", worker.budget.capacity_bytes - worker.budget.free_bytes + room_bytes
        )
        offloading.do(train(name, [30]), OptimStep(name, AdamParams()))
        assert not slot.is_offloaded
        offloading.do(train(name, [150]), OptimStep(name, AdamParams()))
        assert slot.is_offloaded
    offloading.do(train(name, [100]), OptimStep(name, AdamParams()))
    assert not slot.is_offloaded


def test_offloaded_states_count_against_the_hosts_budget(offloading):
    worker, slots = offloading.worker, offloading.worker.trainer.slots
    name, spec = offloading.tenant(rank=256)
    state_bytes, saved, expected = slots.get(name).state_bytes, offloading.save(name), offloading.state(name)
    offloading.do(Detach(name))
    # The device has room for several offloaded slots, but for no whole one.
    worker.budget.capacity_bytes += state_bytes * 4 // 3 - worker.budget.free_bytes
    slots._host_budget_bytes = 2 * state_bytes

    for twin in "abcd":
        offloading.do(Attach(twin, spec, saved))
        assert slots.resident[twin].is_offloaded

    assert (list(slots.resident), list(slots.on_host), slots.paged_out) == (["c", "d"], [], 2)
    torch.testing.assert_close(offloading.state("a"), expected, atol=0, rtol=0)


def test_what_does_not_fit_beside_a_large_rank_is_refused_with_what_does(offloading):
    model, plan = offloading.worker.model, offloading.worker.plan
    room_bytes = 100 * 12 * model.layout.size(AdapterSpec(1, 0))
    vars(plan).update(shared_bytes=plan.slab_bytes + room_bytes, training_bytes=room_bytes, context_slot_bytes=0)
    assert largest_rank(model, plan, AdapterSpec(1, 0)) == 100
    most = longest_sequence(model, plan, AdapterSpec(100, 0))
    offloading.do(Attach("large", AdapterSpec(100, 0)))

    too_long, fitting, dimuon, adam = offloading.run(
        train("large", [most + 1]),
        train("large", [most]),
        OptimStep("large", DimuonParams(1e-3)),
        OptimStep("large", AdamParams()),
    )

    assert f"shorten it to {most} tokens, or use a rank of at most 32" in too_long.message
    assert len(fitting.logprobs) == most
    assert "use Adam, or a rank of at most 66" in dimuon.message
    assert adam.step == 1 and adam.grad_norm > 0
