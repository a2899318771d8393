"""A LoRA's two matrices, and the layouts that they take on a mixture of experts. None of this needs torch.

| Layout | Modules | A | B |
|---|---|---|---|
| PEFT's `target_parameters` | `experts.base_layer` (gate and up), `experts` | [E * rank, in] | [out, rank * E] |
| one pair for each expert | `experts.N.gate_proj`, `up_proj`, `down_proj` | [rank, in] | [out, rank] |
| hosted Tinker's | `experts.w1`, `w3`, `w2` | [E or 1, rank, in] | [E or 1, out, rank] |
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.records.base import Array

PREFIX = "base_model.model."
GATE, UP, DOWN = "w1", "w3", "w2"
PROJECTIONS = {GATE: "gate_proj", UP: "up_proj", DOWN: "down_proj"}
# PEFT wraps the experts once for each parameter, and the wrapper of gate and up is the innermost.
INNER_WRAPPER = ".base_layer"


def key(module: str, side: str) -> str:
    return f"{PREFIX}{module}.lora_{side}.weight"


class Pair(NamedTuple):
    """A LoRA's A and B. Their first dimension is 1 for a plain layer, and for a factor that all experts share."""

    a: Array  # [experts or 1, rank, inputs]
    b: Array  # [experts or 1, outputs, rank]

    @classmethod
    def unpacked(cls, a: Array, b: Array, experts: int = 1) -> "Pair":
        """Returns a pair of views of PEFT's two-dimensional matrices."""
        return cls(a.reshape(experts, -1, a.shape[1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1))

    @property
    def rank(self) -> int:
        return int(self.a.shape[1])

    @property
    def experts(self) -> int:
        return max(len(self.a), len(self.b))

    def expanded(self, experts: int) -> "Pair":
        return Pair(*(np.broadcast_to(side, (experts, *side.shape[1:])) for side in self))


def gate_and_up_rows(outputs: int, interleaved: bool) -> tuple[slice, slice]:
    """Returns the rows of gate and of up among the `outputs` of `gate_up_proj`."""
    if interleaved:
        return slice(0, outputs, 2), slice(1, outputs, 2)
    return slice(0, outputs // 2), slice(outputs // 2, outputs)


def split_gate_up(fused: Pair, interleaved: bool) -> list[Pair]:
    return [Pair(fused.a, fused.b[:, rows]) for rows in gate_and_up_rows(fused.b.shape[1], interleaved)]


def fuse(parts: Sequence[tuple[Pair, slice]], outputs: int) -> Pair:
    """Returns one pair for a layer whose ranges of outputs each had their own.

    Ranks add up, and B is block-diagonal.
    """
    experts = max(pair.experts for pair, _ in parts)
    rank = sum(pair.rank for pair, _ in parts)
    a = np.concatenate([pair.expanded(experts).a for pair, _ in parts], axis=1)
    b = np.zeros((experts, outputs, rank), a.dtype)
    start = 0
    for pair, rows in parts:
        b[:, rows, start : start + pair.rank] = pair.b
        start += pair.rank
    return Pair(a, b)
