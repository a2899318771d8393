"""Computes LoRA on experts as further grouped matmuls. PEFT builds every expert's full matrix in each forward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from engine.bench.model import expert_modules
from engine.records.weights import LORA_ALPHA

GROUPED_LORA = "grouped_lora"


def add_expert_adapters(model: Any, rank: int) -> None:
    """Adds adapters whose factor on the hidden side is shared among the experts, as in the server.

    Gate and up have one adapter between them.
    """
    for experts in expert_modules(model).values():
        count, inner, hidden = _matrices(experts, "down_proj").shape
        like = experts.down_proj
        experts.gate_up_a = nn.Parameter(like.new_empty(hidden, rank).normal_(std=hidden**-0.5))
        experts.gate_up_b = nn.Parameter(like.new_zeros(count, rank, 2 * inner))
        experts.down_a = nn.Parameter(like.new_empty(count, inner, rank).normal_(std=inner**-0.5))
        experts.down_b = nn.Parameter(like.new_zeros(rank, hidden))
        experts.config._experts_implementation = GROUPED_LORA


def _matrices(experts: Any, name: str) -> Tensor:
    """Returns the experts' weights in the shape [experts, inputs, outputs]."""
    stored: Tensor = getattr(experts, name)
    return stored if experts.is_transposed else stored.mT


def _forward(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Returns the experts' output for `hidden`, [tokens, hidden]. `chosen` and `shares` are [tokens, top_k]."""
    owners, order = chosen.flatten().sort()
    tokens = order // chosen.shape[1]
    every_expert = torch.arange(len(experts.down_proj), device=hidden.device)
    ends = torch.searchsorted(owners, every_expert, right=True, out_int32=True)
    scale = LORA_ALPHA / len(experts.down_b)

    def frozen(rows: Tensor, name: str) -> Tensor:
        projected = grouped_mm(rows, _matrices(experts, name), offs=ends)
        return projected + getattr(experts, f"{name}_bias")[owners] if experts.has_bias else projected

    lora_hidden = (scale * (hidden @ experts.gate_up_a))[tokens]
    gate_up = frozen(hidden[tokens], "gate_up_proj") + grouped_mm(lora_hidden, experts.gate_up_b, offs=ends)
    inner = experts._apply_gate(gate_up)
    rows = frozen(inner, "down_proj") + (scale * grouped_mm(inner, experts.down_a, offs=ends)) @ experts.down_b
    mixed: Tensor = (rows[order.argsort()].unflatten(0, chosen.shape) * shares[..., None]).sum(1)
    return mixed.to(hidden.dtype)


ALL_EXPERTS_FUNCTIONS.register(GROUPED_LORA, _forward)
