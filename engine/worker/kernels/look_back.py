"""The operations in which a token reads a few of the tokens before it, and what they need to know of their layers.

They are Qwen4's n-gram embeddings, the convolution that follows those, and the indexer of its sparse attention. In the
sampler each keeps its latest inputs in a ring buffer, which lies behind the recurrent layers' part of a sequence's
state. Forks, preemption, speculation and the prefix cache therefore need to know nothing of it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.specs import IndexerSpec, Ring, Rotation

# A gate is the signed square root of a dot product, whose size counts as at least this much.
LEAST_GATE_PRODUCT = 1e-6


@dataclass(frozen=True, eq=False)
class NgramSpec:
    """Embeddings of the n-grams that end at each token. Each head hashes one length of n-gram into its own rows."""

    # On a GPU this lies in the host's memory, from where the kernel reads its rows.
    table: Tensor  # [all heads' rows, head size]
    # The token that lies so many positions back is multiplied by this number.
    multipliers: Tensor  # int64 [longest n-gram]
    head_rows: Tensor  # int64 [heads]
    first_rows: Tensor  # int64 [heads]
    # The first so many heads take pairs of tokens, the next ones triples, and so on.
    heads_per_length: int
    # This token stands for all that precedes it, and for all that precedes a sequence.
    end_token: int
    ring: Ring


@dataclass(frozen=True, eq=False)
class ConvolutionSpec:
    """A causal convolution of each channel by itself, whose taps lie `dilation` tokens apart, followed by SiLU."""

    weight: Tensor  # [channels, 1, taps]
    dilation: int
    ring: Ring


class LookBack(NamedTuple):
    """The three operations over the spans of one batch."""

    # This returns [rows, heads * head size], given the batch's tokens.
    embed_ngrams: Callable[[Tensor, NgramSpec], Tensor]
    convolve: Callable[[Tensor, ConvolutionSpec], Tensor]
    # This returns the blocks of keys that each row attends to, in a form that only the same kernels' `Attention` reads.
    # It takes the indexer's queries and key side by side, in float32, and has no gradient.
    select_blocks: Callable[[Tensor, IndexerSpec, Rotation], Tensor]


def ring_rows(ring: Ring) -> int:
    """Returns a ring buffer's height. As a recurrent layer's, it reaches back from the start of the open chunk."""
    return CHUNK_TOKENS + ring.reach + 1


def ring_floats(ring: Ring) -> int:
    """Returns a ring buffer's size in float32s, rounded up to 16 bytes."""
    return -(-ring_rows(ring) * ring.width * ring.dtype.itemsize // 16) * 4


def keys_with_angles(projected: Tensor, spec: IndexerSpec, rotation: Rotation) -> Tensor:
    """Returns the rows of an indexer's ring buffer. A block's key takes the rotation of the block's first token."""
    return torch.cat([projected[:, -spec.head_size :], rotation.cos, rotation.sin], 1)
