"""Runs Inkling's attention on a piece of its queries at a time, with transformers' own arithmetic.

Its scores have a bias for each distance and a sink for each token, so transformers has no fused attention for it. It
holds every head's scores at once, in tens of GB for 8,192 tokens, and scores the keys outside a sliding window too.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

_NAME = "eager_in_pieces"
# A piece has at most about this many scores, over all its sequences and heads, and at most this many queries.
_PIECE_SCORES = 1 << 25
_PIECE_QUERIES = 1024


class _Bias(NamedTuple):
    by_distance: Tensor  # [sequences, heads, queries, distances], which is zero at the last distance
    distances: Tensor  # [queries, keys]


def attend_in_pieces(decoder: Any) -> dict[nn.Module, Callable[..., Any]]:
    """Returns the replacements for `forward` under which the decoder attends in pieces. Other families have none."""
    biases = [each for each in decoder.modules() if type(each).__name__ == "Inkling2LoopRelativePositionBias"]
    if biases:
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, eager_mask)
        decoder.config._attn_implementation = _NAME
    return {module: partial(_bias, module.forward, module.rel_extent) for module in biases}


def _bias(forward: Callable[..., Tensor], extent: int, x: Tensor, distances: Tensor, positions: Tensor) -> _Bias:
    every_distance = torch.arange(extent + 1, device=x.device).expand(len(distances), -1)
    return _Bias(forward(x, every_distance, positions), distances)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    """Takes [sequences, heads, tokens, head size], as transformers calls it. The queries are the keys' last tokens."""
    eager = vars(inspect.getmodule(module))["eager_attention_forward"]
    bias = options.get("position_bias")
    if not isinstance(bias, _Bias):
        return eager(module, q, k, v, mask, **options)[0], None

    def piece(rows: slice, keys: slice) -> Tensor:
        # The mask hides the keys at negative distances.
        index = bias.distances[rows, keys].clamp(0, bias.by_distance.shape[-1] - 1).expand(*q.shape[:2], -1, -1)
        own = {"position_bias": bias.by_distance[:, :, rows].gather(-1, index), "sinks": options["sinks"][:, :, rows]}
        out: Tensor = eager(
            module, q[:, :, rows], k[:, :, keys], v[:, :, keys], mask[:, :, rows, keys], **options | own
        )[0]
        return out

    sequences, heads, queries, _ = q.shape
    earlier = k.shape[2] - queries
    window = options["sliding_window"] or k.shape[2]
    step = min(_PIECE_QUERIES, max(1, _PIECE_SCORES // (sequences * heads * window)))
    run = partial(checkpoint, piece, use_reentrant=False, preserve_rng_state=False) if q.requires_grad else piece
    pieces = [
        run(slice(at, at + step), slice(max(0, earlier + at + 1 - window), earlier + at + step))
        for at in range(0, queries, step)
    ]
    return torch.cat(pieces, 1), None
