"""What a kernel needs to know of a layer. Tensors are the model's own parameters, or this rank's shards of them."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS

NO_WINDOW = 1 << 30
# The delta rule uses this epsilon to normalize its queries and keys.
L2_EPS = 1e-6
# Sparse attention selects keys in blocks of this many tokens.
INDEX_BLOCK_TOKENS = 4


class Norm(NamedTuple):
    """An RMSNorm that scales its result by `offset + weight`."""

    weight: Tensor
    eps: float
    offset: float = 0.0


class Activation(NamedTuple):
    """How an MLP combines its gate and up projections. With `squared_relu` it has no gate."""

    kind: Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu", "squared_relu"]
    # Only `clamped_swiglu` uses `alpha` and `limit`.
    alpha: float = 1.0
    limit: float = 0.0
    # If this is true, the columns of gate and up alternate instead of lying side by side.
    interleaved: bool = False

    @property
    def has_gate(self) -> bool:
        return self.kind != "squared_relu"


class Rotation(NamedTuple):
    """The cosines and sines of RoPE, as float32 [rows, half of the rotated dimensions]."""

    cos: Tensor
    sin: Tensor
    # Some models multiply each row's queries by a number that depends on its position. These are float32 [rows].
    query_scales: Tensor | None = None


class KvFormat(NamedTuple):
    """How a layer stores its keys and values, in training too. Each is multiplied by its scale before it is rounded."""

    dtype: torch.dtype
    key_scale: float = 1.0
    value_scale: float = 1.0


class StreamMixerSpec(NamedTuple):
    """The weights that gate several residual streams. The norm treats each stream by itself."""

    streams: int
    norm: Norm
    down: Tensor  # [rank, streams * hidden]
    up: Tensor  # [streams * hidden, rank]
    gains: Tensor | None  # [streams, streams * hidden]


class NgramNorms(NamedTuple):
    """The norms around the gate of n-gram embeddings. Each treats each stream by itself."""

    query: Norm
    key: Norm
    output: Norm


@dataclass(frozen=True, eq=False)
class Ring:
    """A ring buffer in a sequence's state, for an operation that reads the `reach` tokens before each token."""

    width: int
    dtype: torch.dtype
    reach: int


@dataclass(frozen=True, eq=False)
class IndexerSpec:
    """The indexer of a sparse attention layer, which scores each complete block of earlier tokens for each token.

    A token attends to its best `budget_blocks`, and to the block that is not yet complete. A block's key is the mean of
    its tokens' keys, normalized and rotated, and its score is the sum over the heads of the positive dot products.
    """

    # This is the index of its attention layer.
    index: int
    heads: int
    head_size: int
    budget_blocks: int
    q_norm: Norm
    k_norm: Norm
    # Queries and keys are rounded to this type.
    dtype: torch.dtype
    ring: Ring


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """An attention layer, whose input is queries, keys and values side by side.

    With `gated`, each query head is followed by its gate.
    """

    # The index counts attention layers only. Layers that share their keys and values have the same one.
    index: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    kv_format: KvFormat
    window: int = NO_WINDOW
    softcap: float = 0.0
    gated: bool = False
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    # The values go through an RMSNorm that has the epsilon of `k_norm`, and no weight.
    normalizes_values: bool = False
    sinks: Tensor | None = None  # [heads]
    indexer: IndexerSpec | None = None

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns views of the queries, gates, keys and values, each [rows, heads, head size].

        A layer without gates gets a view of width 0.
        """
        size = self.head_size
        kv_width = self.kv_heads * self.head_size
        q, k, v = qkv.split([qkv.shape[1] - 2 * kv_width, kv_width, kv_width], 1)
        q, gate = q.unflatten(1, (self.heads, -1)).split([size, size if self.gated else 0], 2)
        return q, gate, k.unflatten(1, (-1, size)), v.unflatten(1, (-1, size))


@dataclass(frozen=True, eq=False, kw_only=True)
class RecurrentSpec:
    """A recurrent layer: a causal convolution, a matrix for each head that tokens write and read, and a gated norm.

    A sequence's state is the matrices as of its last whole chunk, a ring buffer of its latest inputs, and the
    convolution's outputs in the open chunk, which is the one that is not yet full. Every forward pass computes that
    chunk anew from those, so a token has the same bits however it is reached, and decoding writes the matrices only
    once a chunk.
    """

    # Each head has this many scalar inputs, which follow the convolution's inputs.
    scalars: ClassVar[int]

    # The index counts recurrent layers only.
    index: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_weight: Tensor  # [conv width, 1, taps]
    conv_bias: Tensor | None = None
    a_log: Tensor  # [value heads]
    dt_bias: Tensor
    norm: Norm

    @property
    def taps(self) -> int:
        return self.conv_weight.shape[-1]

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def conv_width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def ring_shape(self) -> tuple[int, int]:
        """The ring buffer's shape. Position p lies in row p modulo the height, which holds all of its inputs but z."""
        return CHUNK_TOKENS + self.taps, self.conv_width + self.scalars * self.value_heads

    @property
    def matrix_floats(self) -> int:
        return self.value_width * self.key_size

    @property
    def ring_floats(self) -> int:
        """The ring buffer's size in float32s, rounded up to 16 bytes."""
        return -(-torch.Size(self.ring_shape).numel() * self.conv_weight.itemsize // 16) * 4

    @property
    def state_floats(self) -> int:
        """The size of a layer's state, which is one row of float32 whose parts stay aligned for vector loads."""
        return self.matrix_floats + self.ring_floats + CHUNK_TOKENS * self.conv_width * self.conv_weight.itemsize // 4

    def views(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the matrices [value heads, value size, key size] and the ring buffer in one sequence's state."""
        matrices, ring = state[self.index].split([self.matrix_floats, self.state_floats - self.matrix_floats])
        ring = ring.view(self.conv_weight.dtype)[: torch.Size(self.ring_shape).numel()]
        return matrices.view(self.value_heads, self.value_size, self.key_size), ring.view(self.ring_shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaRuleSpec(RecurrentSpec):
    """A gated delta net. Its input is q, k, v, b, a and z side by side."""

    scalars = 2

    # The norm's gate is the sigmoid of z, and not its SiLU.
    has_sigmoid_gate: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class MambaSpec(RecurrentSpec):
    """A Mamba-2 layer. Its input is z, x, B, C and dt side by side.

    x plays the part of the values, B of the keys and C of the queries. A key head is one of Mamba's groups, and the key
    size is its state size.
    """

    scalars = 1

    # This is Mamba's D, of shape [value heads].
    skip: Tensor
    dt_limits: tuple[float, float]
