"""Operations on several residual streams, which lie side by side in each row, in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.kernels.look_back import LEAST_GATE_PRODUCT
from engine.worker.kernels.specs import NgramNorms, Norm


def add_to_streams(streams: Tensor, y: Tensor, gains: Tensor) -> Tensor:
    return (streams + (gains[:, :, None] * y[:, None]).flatten(1)).to(streams.dtype)


def gate_ngrams(streams: Tensor, keys: Tensor, value: Tensor, norms: NgramNorms) -> tuple[Tensor, Tensor]:
    size = value.shape[1]
    products = (_normed(keys, norms.key, size) * _normed(streams, norms.query, size)).sum(2, keepdim=True) * size**-0.5
    gates = torch.sigmoid(products.abs().clamp(min=LEAST_GATE_PRODUCT).sqrt() * products.sign())
    gated = (gates * value[:, None]).flatten(1)
    return (streams + gated).to(streams.dtype), _normed(gated, norms.output, size).flatten(1).to(streams.dtype)


def _normed(streams: Tensor, norm: Norm, size: int) -> Tensor:
    """Normalizes each stream by itself, and returns float32 [rows, streams, size]."""
    units = functional.rms_norm(streams.float().unflatten(1, (-1, size)), (size,), eps=norm.eps)
    return units * (norm.weight.float() + norm.offset).view(-1, size)
