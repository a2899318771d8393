"""Transposed copies of FP8 weights take only spare memory, and are the first to give it back."""

import torch
from torch.nn import functional

from engine.worker.kernels.base_weight import DenseWeight
from engine.worker.kernels.triton.matmul import ScaledWeight
from engine.worker.memory.budget import Cost, MemoryBudget
from engine.worker.memory.transposes import KeptTransposes
from tests.worker.kernels import interpreter


def test_copies_are_kept_as_far_as_they_fit_and_freed_at_no_cost():
    values = torch.randn(3, 112, 16, device="cuda" if interpreter.ON_GPU else "cpu")
    weights = [ScaledWeight(each, most_rows=128) for each in values]
    budget, transposes = MemoryBudget(4800), KeptTransposes([*weights, DenseWeight(values[0])])
    budget.consumers.append(transposes)

    transposes.grow(budget.free_bytes)
    assert [weight.kept_transpose is not None for weight in weights] == [False, True, True]
    assert torch.equal(weights[2].kept_transpose.float(), functional.pad(weights[2]._values.float().T, (0, 16)))
    assert (budget.free_bytes, budget.available_bytes(Cost.NOTHING)) == (4800 - 2 * 2048, 4800)

    assert budget.make_room(2400, Cost.NOTHING)
    assert [weight.kept_transpose is not None for weight in weights] == [False, False, True]
