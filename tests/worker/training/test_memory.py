"""Paging tenants out, recomputing activations and running out of memory all leave the numbers as they were."""

import itertools

import pytest
import torch

from engine.records.errors import StartupError
from engine.records.training import AdamParams, Attach, Detach, OptimStep
from engine.records.weights import AdapterSpec
from engine.records.wire import Inspect
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.memory.activations import Activations
from engine.worker.model.stepwise import Recompute
from tests.worker.harness import Rig, train


@pytest.mark.parametrize("host_cache_gb", [1, 0], ids=["host", "disk"])
def test_paged_out_tenants_come_back_with_moments_and_unstepped_gradients(rig, tiny_model, tmp_path, host_cache_gb):
    cramped = Rig(tiny_model, tmp_path, max_resident_adapters=1, host_cache_gb=host_cache_gb)
    states = []
    for each in (rig, cramped):
        names = [each.tenant(rank=2 + seed, seed=seed)[0] for seed in range(3)]
        each.do(*(train(name, [9, 4]) for name in names))
        each.do(*(OptimStep(name, AdamParams(eps=1e-4)) for name in names), *(train(name, [7]) for name in names))
        states.append([each.state(name) for name in names])
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)
    usage = cramped.do(Inspect())
    assert (len(usage.resident), usage.paged_out) == (1, 2)
    assert len(list((tmp_path / "scratch").iterdir())) == (0 if host_cache_gb else 2)
    cramped.do(*map(Detach, names))
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("recompute", [Recompute(1), Recompute(2), Recompute(2, nested=True)], ids=str)
def test_recomputing_activations_gives_the_same_gradient(rig, monkeypatch, recompute):
    (kept, _), (recomputed, _) = rig.tenant(), rig.tenant()
    rig.do(train(kept, [40]))
    monkeypatch.setattr(Activations, "choices", [recompute])
    rig.do(train(recomputed, [40]))
    torch.testing.assert_close(rig.gradients(recomputed), rig.gradients(kept))


def run_out_of_memory(monkeypatch, when):
    calls, accumulate = itertools.count(), LoopedLora.accumulate

    def failing(lora, lora_hidden, x, factor):
        if when(next(calls), len(x)):
            raise torch.OutOfMemoryError
        accumulate(lora, lora_hidden, x, factor)

    monkeypatch.setattr(LoopedLora, "accumulate", failing)


@pytest.mark.parametrize("failing_call", [1, 9], ids=["in the head", "between layers"])
def test_running_out_of_memory_in_a_backward_pass_loses_and_repeats_nothing(rig, monkeypatch, failing_call):
    def gradients():
        fresh, loaded = rig.tenant(seed=1)[0], rig.tenant(seed=2)[0]
        rig.do(train(loaded, [8]))
        yield
        rig.do(train(fresh, [5, 6]), train(loaded, [7, 4]))
        yield [rig.gradients(fresh), rig.gradients(loaded)]

    _, expected = gradients()
    disturbed = gradients()
    next(disturbed)
    run_out_of_memory(monkeypatch, lambda call, _: call == failing_call)
    torch.testing.assert_close(next(disturbed), expected, atol=1e-4, rtol=1e-4)


def test_a_sequence_that_never_fits_fails_its_request_and_changes_nothing(rig, monkeypatch):
    name, _ = rig.tenant()
    rig.do(train(name, [8]))
    before = rig.state(name)
    run_out_of_memory(monkeypatch, lambda call, rows: rows >= 100 and call % 4 == 3)
    (refused,) = rig.run(train(name, [5, 100, 6]))
    assert (refused.kind, "100 tokens does not fit" in refused.message) == ("user", True)
    torch.testing.assert_close(rig.state(name), before, atol=0, rtol=0)


def test_what_cannot_fit_is_refused_with_its_size(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 2_000_000}))
    with pytest.raises(StartupError, match=r"is too large: .* raise --memory-fraction"):
        Rig(tiny_model, tmp_path, memory_fraction=0.1)
    small = Rig(tiny_model, tmp_path, memory_fraction=1)
    full, overlong = small.run(Attach("full", AdapterSpec(0, 0)), train(small.tenant()[0], [1000]))
    assert "full fine-tuning of this model needs" in full.message
    assert "1000 tokens does not fit" in overlong.message
