"""Chooses how an attention layer stores its keys and values when the cache is asked to be in FP8.

The choice follows from the base weights alone. It is therefore the same in training and in sampling, on every rank and
after every restart, and no tenant's tokens can change it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from engine.worker.kernels.base_weight import FP8, FP8_MAX, TINY
from engine.worker.kernels.specs import KvFormat, Norm

_FP8_ROUNDING_ERROR = 0.026  # This is the root mean square of the relative error, with three bits of mantissa.
_MOST_SCORE_ERROR = 0.1  # Keys without a bias give attention scores an error of about a third of this.


@torch.no_grad()
def choose_kv_format(module: Any, input_norm: Norm, key_norm: Norm | None, dtype: torch.dtype) -> KvFormat:
    """Returns scales that fit the layer into FP8's range, or the model's dtype if FP8 is too coarse for the layer."""
    if dtype != FP8:
        return KvFormat(dtype)
    if module.k_proj.weight.is_meta:
        # A plan that is made without the weights must hold whatever their biases are.
        may_be_too_coarse = key_norm is None and module.k_proj.bias is not None
        return KvFormat(module.k_proj.weight.dtype if may_be_too_coarse else FP8)
    if key_norm is None and _score_error_from_key_bias(module, input_norm) > _MOST_SCORE_ERROR:
        return KvFormat(module.k_proj.weight.dtype)
    if key_norm is None:
        # The rotary embedding can turn a pair of channels so that one of them holds the length of both.
        largest_key = math.sqrt(2) * _largest_output(module.k_proj, input_norm)
    else:
        largest_key = math.sqrt(module.head_dim) * float(_gains(key_norm).abs().max())
    has_value_norm = hasattr(module, "v_norm")
    largest_value = math.sqrt(module.head_dim) if has_value_norm else _largest_output(module.v_proj, input_norm)
    return KvFormat(FP8, _scale_for(largest_key), _scale_for(largest_value))


def _score_error_from_key_bias(module: Any, input_norm: Norm) -> float:
    """Estimates what rounding the keys' bias to FP8 adds to an attention score, in the head where that is worst.

    Qwen2's first layers have biases in the hundreds, on which the part of a key that depends on the token is lost.
    No scale helps there, because a floating-point format has the same relative error at every scale.
    """
    size = module.head_dim
    queries = _typical_outputs(module.q_proj, input_norm).square() + _bias(module.q_proj).square()
    keys = _bias(module.k_proj).square().view(-1, 1, size)
    # The rotary embedding mixes each channel with the one half a head away.
    keys = (keys + keys.roll(size // 2, -1)) / 2
    variances = (queries.view(len(keys), -1, size) * keys).sum(-1)
    return float(_FP8_ROUNDING_ERROR * module.scaling * variances.max().sqrt())


def _largest_output(linear: Any, input_norm: Norm) -> float:
    """Returns a bound on every output. It holds for any token, since the norm fixes the length of the input."""
    bounds = math.sqrt(linear.in_features) * _typical_outputs(linear, input_norm) + _bias(linear).abs()
    return float(bounds.max())


def _typical_outputs(linear: Any, input_norm: Norm) -> Tensor:
    norms: Tensor = (linear.weight.float() * _gains(input_norm)).norm(dim=1)
    return norms


def _gains(norm: Norm) -> Tensor:
    return norm.weight.float() + norm.offset


def _bias(linear: Any) -> Tensor:
    bias: Tensor = linear.weight.new_zeros(linear.out_features) if linear.bias is None else linear.bias
    return bias.float()


def _scale_for(largest: float) -> float:
    """Returns a power of two, because multiplying and dividing by one rounds nothing."""
    return math.ldexp(1, min(math.floor(math.log2(FP8_MAX / max(largest, TINY))), 32))
