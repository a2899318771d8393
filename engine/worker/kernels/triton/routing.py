"""A router's choice of experts, in one kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.worker.kernels.autograd import Function
from engine.worker.kernels.triton.launch import await_inputs, launched_early
from engine.worker.kernels.triton.sizes import next_power_of_2


@launched_early
@triton.jit
def _top_k_softmax(
    logits: tl.tensor,
    chosen: tl.tensor,
    probabilities: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDE: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """Routes one row. Of equal logits the first is taken, so a row's choices differ whatever it holds."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, WIDE)
    own = tl.load(logits + row * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    keys = tl.where(own == own, own, float("inf"))
    places = tl.full((WIDE,), -1, tl.int32)
    for choice in range(CHOICES):
        greatest = tl.max(tl.where(places < 0, keys, -float("inf")))
        first = tl.min(tl.where((places < 0) & (keys == greatest), experts, WIDE))
        places = tl.where(experts == first, choice, places)
    weights = tl.where(places >= 0, tl.exp(own - tl.max(keys)), 0.0)
    tl.store(chosen + row * CHOICES + places, experts, places >= 0)
    tl.store(probabilities + row * CHOICES + places, weights / tl.sum(weights), places >= 0)


def top_k_softmax(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen = logits.new_empty(rows, count, dtype=torch.int64)
    probabilities = logits.new_empty(rows, count)
    _top_k_softmax[(rows,)](
        logits,
        chosen,
        probabilities,
        experts,
        next_power_of_2(experts),
        count,
        num_warps=1,
    )
    return chosen, probabilities


class TopKSoftmax(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        chosen, probabilities = top_k_softmax(logits, count)
        ctx.shape = logits.shape
        ctx.save_for_backward(chosen, probabilities)
        return chosen, probabilities

    @staticmethod
    def backward(ctx: Any, _: Tensor, d_probabilities: Tensor) -> tuple[Tensor, None]:
        chosen, probabilities = ctx.saved_tensors
        d_chosen = torch.ops.aten._softmax_backward_data(d_probabilities, probabilities, 1, probabilities.dtype)
        return probabilities.new_zeros(ctx.shape).scatter_(1, chosen, d_chosen), None
