"""Adds up the terms of the tensor-parallel ranks."""

import torch
from torch import Tensor


def sum_in_order(terms: Tensor) -> Tensor:
    """Returns the sum over the first dimension. Unlike `Tensor.sum`, it has one order for every shape."""
    total = terms[0].to(torch.float32, copy=True)
    for term in terms[1:]:
        total += term
    return total.to(terms.dtype)
