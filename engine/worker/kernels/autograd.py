"""Helpers for operations whose backward pass is written by hand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Function(torch.autograd.Function):
    """An autograd function whose `apply` has a type, which torch leaves out."""

    apply: Any


class LinearMap(Function):
    """Makes a linear map differentiable, given its transpose."""

    @classmethod
    def of(cls, x: Tensor, function: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns `function(x)`, whose gradient is computed by `transpose`."""
        y: Tensor = cls.apply(x, function, transpose) if torch.is_grad_enabled() else function(x.contiguous())
        return y

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Any, transpose: Any) -> Any:
        ctx.transpose = transpose
        return function(x.contiguous())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transpose(dy.contiguous()), None, None


@contextmanager
def remaking(tensor: Tensor, remake: Callable[[], Tensor]) -> Iterator[None]:
    """Returns a context whose operations do not keep `tensor` for their backward pass, which calls `remake` instead.

    Of nested contexts, only the innermost has any effect.
    """
    # The hooks live as long as the saved tensors do, so they must not refer to this one.
    identity = id(tensor)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: None if id(saved) == identity else saved.detach(),
        lambda packed: remake() if packed is None else packed,
    ):
        yield
