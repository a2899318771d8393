"""Transposed copies of FP8 weights take only spare memory, and are the first to give it back."""

import torch

from engine.worker.kernels.base_weight import DenseWeight
from engine.worker.kernels.triton.matmul import ScaledWeight
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.transposes import KeptTransposes
from tests.worker.kernels import interpreter


def test_copies_are_kept_as_far_as_they_fit_and_freed_at_no_cost():
    values = torch.randn(3, 32, 16, device="cuda" if interpreter.ON_GPU else "cpu")
    weights = [ScaledWeight(each, most_rows=128) for each in values]
    budget, transposes = MemoryBudget(1200), KeptTransposes([*weights, DenseWeight(values[0])])
    budget.consumers.append(transposes)

    transposes.grow(budget.free_bytes)
    assert [weight.kept_transpose is not None for weight in weights] == [False, True, True]
    assert torch.equal(weights[2].kept_transpose.float(), weights[2]._values.float().T)
    assert (budget.free_bytes, budget.available_bytes(Cost.NOTHING)) == (1200 - 2 * 512, 1200)

    assert budget.make_room(600, Cost.NOTHING)
    assert [weight.kept_transpose is not None for weight in weights] == [False, False, True]
