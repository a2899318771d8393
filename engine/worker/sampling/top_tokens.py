"""The likeliest tokens of each row of logits. Of equal ones the lower id comes first, whatever else is in the batch.

`topk` breaks ties by the batch's shape, and reads the vocabulary several times. This reads it once, for each block's
maximum: the best k tokens lie in the best k blocks.
"""

import math

import torch
from torch import Tensor

_LARGEST_BLOCK = 128


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """int64 [rows, count], likeliest first."""
    vocabulary = logits.shape[1]
    block = min(_LARGEST_BLOCK, 1 << (vocabulary // count).bit_length() // 2)  # makes both sorts about as long
    whole = vocabulary - vocabulary % block
    maxima = logits[:, :whole].unflatten(1, (-1, block)).amax(2)
    if whole < vocabulary:
        maxima = torch.cat([maxima, logits[:, whole:].amax(1, keepdim=True)], 1)
    blocks = _highest(maxima, count).sort().values
    tokens = torch.add(torch.arange(block, device=logits.device), blocks[..., None], alpha=block).flatten(1)
    if whole < vocabulary:
        values = logits.gather(1, tokens.clamp(max=vocabulary - 1)).masked_fill_(tokens >= vocabulary, -math.inf)
    else:
        values = logits.gather(1, tokens)
    return tokens.gather(1, _highest(values, count))


def _highest(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]
