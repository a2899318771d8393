"""Dimuon against its formula, one matrix at a time in float64."""

import numpy as np
import pytest
import torch

from engine.records.training import Attach, DimuonParams, OptimStep
from engine.records.weights import AdapterSpec
from engine.worker.weights import dimuon
from tests.worker.families import save_family
from tests.worker.harness import Rig, train

POLAR_EXPRESS = [
    (8.287212018, -23.595886519, 17.300387313),
    (4.107059112, -2.947849917, 0.544843108),
    (3.948690853, -2.908902116, 0.551819139),
    (3.318419657, -2.488488024, 0.510048940),
    (2.300652020, -1.668903985, 0.418807312),
]


def reference_step(weights, momentum, gradient, rank, params):
    left, right = (
        np.diag((squares / (squares.max() or 1) + 1e-4) ** -0.25)
        for squares in ((momentum**2).mean(1), (momentum**2).mean(0))
    )
    momentum = params.beta1 * momentum + (1 - params.beta1) * gradient
    if not momentum.any():
        return weights, momentum
    u, values, vt = np.linalg.svd(left @ momentum @ right, full_matrices=False)
    values /= 1.01 * np.linalg.norm(values)
    for a, b, c in POLAR_EXPRESS:
        values = np.polyval([c, 0, b, 0, a, 0], values / 1.01)
    direction = left @ (u * values) @ vt @ right
    direction *= np.sqrt(rank) / np.linalg.norm(direction)
    return weights - params.learning_rate * (rank / 32) ** 0.175 * direction, momentum


def matrices(name, tensor, rank):
    """As a checkpoint holds them: PEFT stacks the experts' A, and interleaves their B."""
    values = tensor.double().numpy()
    if values.ndim == 3:
        return values
    if "lora_A" in name:
        return values.reshape(-1, rank, values.shape[1])
    return values.reshape(len(values), rank, -1).transpose(2, 0, 1)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dimuon")
    return Rig(save_family(folder / "model", "qwen3_moe"), folder, max_resident_adapters=1, host_cache_gb=0)


@pytest.mark.parametrize(("layout", "clip"), [("per_expert", 0.0), ("shared_outer", 0.5)])
def test_each_matrix_steps_as_the_reference_does_though_paged_and_restored(experts, monkeypatch, layout, clip):
    monkeypatch.setattr(dimuon, "_BATCH_ELEMENTS", 1000)
    rig, spec, params = experts, AdapterSpec(3, 0, expert_layout=layout), DimuonParams(0.02, 0.8, clip)
    rig.do(Attach("run", spec))
    for step in range(3):
        rig.do(train("run", [3], seed=step))  # so few tokens that some experts get none
        before = rig.state("run")
        if step == 1:
            rig.do(Attach("run", spec, rig.save("run")))
        else:
            rig.tenant()  # which pages the run out to disk
        stepped, after = rig.do(OptimStep("run", params)), rig.state("run")
        names = [name for name in before if name.startswith("base_model")]
        norm = float(torch.cat([before[f"gradient/{name}"].flatten() for name in names]).norm())
        assert (stepped.step, stepped.grad_norm) == (step + 1, pytest.approx(norm, rel=1e-4))
        assert norm > clip
        for name in names:
            old = (matrices(name, before[kind + name], 3) for kind in ("", "exp_avg/", "gradient/"))
            new = (matrices(name, after[kind + name], 3) for kind in ("", "exp_avg/"))
            for weights, momentum, gradient, *found in zip(*old, *new, strict=True):
                expected = reference_step(weights, momentum, gradient * (clip / norm if clip else 1), 3, params)
                np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("clip", [0, 1])
def test_a_gradient_that_is_not_finite_is_dropped_and_changes_nothing(rig, clip):
    (name, _), params = rig.tenant(steps=0), DimuonParams(0.02, grad_clip_norm=clip)
    rig.do(train(name, [9]), OptimStep(name, params))
    before, command = rig.state(name), train(name, [9], loss="importance_sampling")
    command.batch.inputs["logprobs"][4] = -100
    stepped = rig.do(command, OptimStep(name, params))
    assert (stepped.step, np.isfinite(stepped.grad_norm)) == (1, False)
    torch.testing.assert_close(rig.state(name), before, atol=0, rtol=0)


def test_a_step_that_runs_out_of_memory_halfway_is_taken_once(rig, monkeypatch):
    (name, _), (twin, _), params = rig.tenant(steps=0), rig.tenant(steps=0), DimuonParams(0.02, grad_clip_norm=1)
    expected, polar, calls = rig.do(train(twin, [9]), OptimStep(twin, params)), dimuon._polar, []

    def failing_once(x):
        calls.append(x)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return polar(x)

    monkeypatch.setattr(dimuon, "_polar", failing_once)
    assert rig.do(train(name, [9]), OptimStep(name, params)) == expected
    assert len(calls) > 2
    torch.testing.assert_close(rig.state(name), rig.state(twin), atol=0, rtol=0)
