"""LoRA over a batch in which each segment of rows has its own adapter.

As in Punica and vLLM, "shrink" is the matmul down to the rank and "expand" is the matmul back up from it.

Segments are never mixed by a mask or a zero, so one tenant's NaN cannot reach another's rows. A backward pass adds to
the tenants' gradients as a side effect, through the `LoraBatch` that its forward pass used.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.batch.packed import Segment
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.specs import Activation
from engine.worker.layout import Section

T = TypeVar("T")
U = TypeVar("U")


class ColumnSlice(NamedTuple):
    """A range of an activation's columns, and the columns of an adapter's [rank, stride] matrix that meet them."""

    # This is the index of the slice's layer among those that are fused, such as q, k and v.
    part: int
    column: int
    width: int
    # The matrix starts this far into its section, in units of the rank.
    offset: int
    # This many of the matrix's columns come before the slice.
    skip: int
    stride: int
    # One expert's matrix lies this far after the previous one, in units of the rank.
    expert_stride: int


@dataclass(frozen=True, eq=False)
class LoraFactor:
    """The A or the B matrices of a fused layer. Every matmul with B is scaled by alpha / rank."""

    section: Section
    is_b: bool
    # This is the number of columns in the activation that the matrices meet.
    width: int
    # The slices are sorted by their part.
    slices: tuple[ColumnSlice, ...]

    @property
    def has_experts(self) -> bool:
        return self.slices[0].expert_stride > 0

    @property
    def parts(self) -> int:
        return self.slices[-1].part + 1


class LoraBatch(ABC):
    """The LoRA operations for the segments of one batch.

    `lora_hidden` is an activation times one factor, and has the shape [rows, parts, at least the rank].
    """

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments

    @abstractmethod
    def shrink(self, x: Tensor, factor: LoraFactor) -> Tensor:
        """Returns `lora_hidden` for `x`, which is [rows, factor.width]."""

    @abstractmethod
    def expand(self, y: Tensor, lora_hidden: Tensor, factor: LoraFactor, residual: Tensor | None = None) -> Tensor:
        """Adds `lora_hidden` times the factor, and any `residual`, to `y` in place, and returns `y`."""

    @abstractmethod
    def accumulate(self, lora_hidden: Tensor, x: Tensor, factor: LoraFactor) -> None:
        """Adds `lora_hidden.T @ x` to the factor's gradient, for each segment that has one.

        The segments that share a gradient must be neighbours. On a GPU, separate runs of them would add to it at once.
        """

    def backward_b(self, dy: Tensor, lora_hidden: Tensor, b: LoraFactor) -> Tensor:
        """Adds to B's gradient, and returns the gradient of `lora_hidden`."""
        return self.overlap(lambda: self.shrink(dy, b), lambda: self.accumulate(lora_hidden, dy, b))[0]

    def backward_a(self, base_term: Callable[[], Tensor], d_hidden: Tensor, x: Tensor, a: LoraFactor) -> Tensor:
        """Adds to A's gradient, and returns the gradient of `x`, which is `base_term()` plus the adapters' term."""
        return self.overlap(lambda: self.expand(base_term(), d_hidden, a), lambda: self.accumulate(d_hidden, x, a))[0]

    def overlap(self, main: Callable[[], T], side: Callable[[], U]) -> tuple[T, U]:
        """Runs two operations that do not depend on each other, and returns both results."""
        return main(), side()

    # The methods below are differentiable.

    def project(self, x: Tensor, weight: BaseWeight | None, a: LoraFactor | None) -> tuple[Tensor, Tensor]:
        """Returns the base matmul's result and `lora_hidden`. The second is empty if `a` is None.

        If `weight` is None, the first is `x` itself. Whoever goes on from that saves adding up two gradients of `x`.
        """
        if torch.is_grad_enabled():
            # A's gradient is a side effect, so the backward pass has to come here even if `x` needs no gradient.
            anchor = None if x.requires_grad or a is None else x.new_empty(0, requires_grad=True)
            return _LoraProjection.apply(x.contiguous(), anchor, self, weight, a)  # type: ignore[no-any-return]
        if weight is None or a is None:
            return weight.matmul(x) if weight else x, self.shrink(x, a) if a else x.new_empty(0)
        return self.overlap(lambda: weight.matmul(x), lambda: self.shrink(x, a))

    def add_update(self, y: Tensor, lora_hidden: Tensor, b: LoraFactor, residual: Tensor | None = None) -> Tensor:
        """Returns `expand` of these arguments, with a gradient. It overwrites `y`."""
        if not torch.is_grad_enabled():
            return self.expand(y, lora_hidden, b, residual)
        return _AddUpdate.apply(y, lora_hidden, residual, self, b)  # type: ignore[no-any-return]

    def activate(
        self,
        gate_up: Tensor,
        lora_hidden: Tensor,
        factors: tuple[LoraFactor, LoraFactor],
        activation: Activation,
        row_scales: Tensor | None = None,
        keeps_little: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Computes the inside of an MLP: adds LoRA's update to gate and up, activates them, and scales each row.

        `factors` are the B of gate and up, and the A of the down projection. The second result is `lora_hidden` for
        that A if the backend gets it for free, and None otherwise. With `keeps_little`, the backward pass may compute
        the first result again.
        """
        if activation.interleaved:
            gate_up = torch.cat([gate_up[:, ::2], gate_up[:, 1::2]], 1)
        inner = activated(self.add_update(gate_up, lora_hidden, factors[0]), activation)
        return inner if row_scales is None else inner * row_scales[:, None].to(inner.dtype), None


def activated(gate_up: Tensor, activation: Activation) -> Tensor:
    """Returns the activation of a gate and an up projection that lie side by side."""
    if not activation.has_gate:
        return gate_up.relu().square()
    gate, up = gate_up.chunk(2, 1)
    match activation.kind:
        case "silu":
            return functional.silu(gate) * up
        case "clamped_swiglu":
            gate = gate.clamp(max=activation.limit)
            up = up.clamp(-activation.limit, activation.limit)
            return gate * (gate * activation.alpha).sigmoid() * (up + 1)
    return functional.gelu(gate, approximate="tanh" if activation.kind == "gelu_tanh" else "none") * up


class _LoraProjection(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor | None, lora: LoraBatch, weight: BaseWeight | None, a: LoraFactor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.lora = lora
        ctx.weight = weight
        ctx.a = a
        ctx.set_materialize_grads(False)
        if a:
            ctx.save_for_backward(x)
        return lora.project(x, weight, a)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, d_hidden: Tensor) -> tuple[Tensor | None, ...]:
        lora = ctx.lora
        weight = ctx.weight
        a = ctx.a
        if a is None:
            return weight.transposed_matmul(dy.contiguous()), None, None, None, None
        (x,) = ctx.saved_tensors
        d_hidden = d_hidden.contiguous()
        if not ctx.needs_input_grad[0]:
            lora.accumulate(d_hidden, x, a)
            return None, None, None, None, None

        def base_term() -> Tensor:
            if weight:
                return weight.transposed_matmul(dy.contiguous())  # type: ignore[no-any-return]
            return torch.zeros_like(x) if dy is None else dy.contiguous()

        return lora.backward_a(base_term, d_hidden, x, a), None, None, None, None


class _AddUpdate(Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, lora_hidden: Tensor, residual: Tensor | None, lora: LoraBatch, b: LoraFactor
    ) -> Tensor:
        ctx.lora = lora
        ctx.b = b
        ctx.has_residual = residual is not None
        ctx.save_for_backward(lora_hidden)
        ctx.mark_dirty(y)
        return lora.expand(y, lora_hidden, b, residual)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        lora = ctx.lora
        b = ctx.b
        (lora_hidden,) = ctx.saved_tensors
        dy = dy.contiguous()
        return dy, lora.backward_b(dy, lora_hidden, b), dy if ctx.has_residual else None, None, None
