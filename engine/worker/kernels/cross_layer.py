"""Tensors that later layers of a forward pass read, apart from the hidden states that pass from layer to layer.

Layers may be differentiated one at a time, or run again for their backward pass, so autograd cannot link a tensor to
the layers that borrow it. Each borrower adds its gradient to a sum here instead, which the lender's backward pass takes
up. Both are tied to a tensor on the way from the first layer to the last, and that puts their backward passes in order.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from engine.worker.kernels.autograd import Function


class CrossLayerTensors:
    """The tensors that have been lent in one forward pass, by their keys."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}
        self._gradients: dict[Hashable, Tensor] = {}
        self._constants: set[Hashable] = set()

    def lend(self, key: Hashable, tensor: Tensor, through: Tensor) -> Tensor:
        """Lends `tensor`, and returns the stand-in for `through` from which the caller must go on."""
        self._tensors[key] = tensor.detach()
        return _Lend.apply(through, tensor, self._gradients, key) if torch.is_grad_enabled() else through

    def lend_constant(self, key: Hashable, tensor: Tensor) -> None:
        """Lends a tensor that needs no gradient."""
        self._tensors[key] = tensor
        self._constants.add(key)

    def borrow(self, key: Hashable, through: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tensor of that key, and the stand-in for `through` from which the caller must go on."""
        if key in self._constants or not torch.is_grad_enabled():
            return self._tensors[key], through
        return _Borrow.apply(through, self._tensors[key], self._gradients, key)  # type: ignore[no-any-return]


class _Lend(Function):
    @staticmethod
    def forward(ctx: Any, through: Tensor, tensor: Tensor, gradients: dict[Hashable, Tensor], key: Hashable) -> Tensor:
        ctx.gradients, ctx.key = gradients, key
        return through

    @staticmethod
    def backward(ctx: Any, d_through: Tensor) -> tuple[Tensor | None, ...]:
        return d_through, ctx.gradients.pop(ctx.key).to(d_through.dtype), None, None


class _Borrow(Function):
    @staticmethod
    def forward(
        ctx: Any, through: Tensor, tensor: Tensor, gradients: dict[Hashable, Tensor], key: Hashable
    ) -> tuple[Tensor, Tensor]:
        ctx.gradients, ctx.key = gradients, key
        return tensor, through

    @staticmethod
    def backward(ctx: Any, d_tensor: Tensor, d_through: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.key in ctx.gradients:
            ctx.gradients[ctx.key] += d_tensor
        else:
            ctx.gradients[ctx.key] = d_tensor.to(torch.float32, copy=True)
        return d_through, None, None, None
