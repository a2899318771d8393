"""Lets sequences leave and join transformers' own caches. Shorter ones are padded on the left, as in `generate`."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map
from transformers import DynamicCache

_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_RECURRENT_LAYERS = {
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}


class Past(NamedTuple):
    """Where one sequence's state is: in row `row` of a cache that has `rows` rows."""

    cache: Any
    row: int
    rows: int


def can_join(cache: Any) -> bool:
    """Returns whether `join` knows every kind of layer in this cache."""
    return type(cache) is DynamicCache and _kinds(cache) <= _ATTENTION_LAYERS | _RECURRENT_LAYERS


def is_attention_only(cache: Any) -> bool:
    return can_join(cache) and _kinds(cache) <= _ATTENTION_LAYERS


def join(pasts: Sequence[Past], longest: int) -> Any:
    """Returns one cache with these sequences as its rows. Between most decoding steps they are in one already."""
    first = pasts[0].cache
    if all(past.cache is first and past[1:] == (row, len(pasts)) for row, past in enumerate(pasts)):
        return first
    joined = copy.copy(first)
    joined.layers = [_join_layer(pasts, index, longest) for index in range(len(first.layers))]
    return joined


def _join_layer(pasts: Sequence[Past], index: int, longest: int) -> Any:
    layer = copy.copy(pasts[0].cache.layers[index])
    kept = min(longest, getattr(layer, "sliding_window", longest + 1) - 1)

    def stack(*batches: Tensor | None, by_position: bool = False) -> Tensor | None:
        rows = [batch[past.row] for batch, past in zip(batches, pasts, strict=True) if batch is not None]
        if by_position:
            # A negative padding crops the row instead.
            rows = [functional.pad(row, (0, 0, kept - row.shape[-2], 0)) for row in rows]
        return torch.stack(rows) if rows else None

    for name, value in vars(layer).items():
        values = [getattr(past.cache.layers[index], name) for past in pasts]
        if name in ("keys", "values"):
            value = stack(*values, by_position=True)
        elif name in ("conv_states", "recurrent_states"):
            value = tree_map(stack, *values)
        elif name.startswith("cumulative_length"):
            # This keeps the value's type, which is either a number or a tensor.
            value = value * 0 + longest
        setattr(layer, name, value)
    return layer


def _kinds(cache: Any) -> set[str]:
    return {type(layer).__name__ for layer in cache.layers}
