"""The operations that layers call. Those that depend on the batch reach a layer through its `PassContext`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import LayerCache, PackedBatch, Segment
from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.cross_layer import CrossLayerTensors
from engine.worker.kernels.expert_weights import ExpertWeights
from engine.worker.kernels.look_back import LookBack
from engine.worker.kernels.lora import LoraBatch
from engine.worker.kernels.quantized import Quantized
from engine.worker.kernels.specs import (
    Activation,
    AttentionSpec,
    NgramNorms,
    Norm,
    RecurrentSpec,
    Ring,
    Rotation,
    StreamMixerSpec,
)

VOCABULARY_BLOCK = 512
# This stands in for a temperature of 0 wherever the temperature is a divisor.
MIN_TEMPERATURE = 1e-6
# A masked logit is finite, so that top-k can count its token, and far below any other at any temperature.
MASKED_LOGIT = -1e20


class Tables(Protocol):
    """Uploads the small integer arrays that describe a forward pass to the device."""

    @property
    def is_static(self) -> bool:
        """Whether each name keeps one address, for a CUDA graph to read."""

    def put(self, name: str, values: Array) -> Tensor:
        """Returns `values` as a flat int64 tensor on the device."""


class DoesNotFitGraphError(Exception):
    """The batch needs more than a graph of its size has room for, so it is to run without one."""


class Attention(Protocol):
    """Attention over the spans of one batch."""

    def __call__(
        self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation, keeps_little: bool, selection: Tensor | None = None
    ) -> Tensor:
        """Returns the input of the output projection, given the result of the fused input projection.

        With `keeps_little`, the backward pass may compute the rotated queries and keys again. No result changes.
        A layer with an indexer gives the `selection` that `LookBack.select_blocks` has returned.
        """


class Recurrence(Protocol):
    """A recurrent layer's convolution, scan and gated norm over the spans of one batch."""

    def __call__(self, projected: Tensor, spec: RecurrentSpec, keeps_scan: bool) -> Tensor:
        """Returns the input of the output projection, given the result of the fused input projection.

        With `keeps_scan`, it takes more memory so that the backward pass need not scan again. No result changes.
        """

    def hand_over(
        self, projected: Tensor, state: Tensor | None, spec: RecurrentSpec, keeps_scan: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the same for a batch that `hands_over`, and also the last state of its first span.

        That span's children, if it has any, start from `state`, which an earlier call returned. Both have gradients.
        """


class StreamMixer(Protocol):
    """Makes a block's input from several residual streams, which lie side by side in each row."""

    def __call__(self, streams: Tensor, /) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gated mean of the normalized streams, their gains in float32, and the streams as the residual."""


class ExpertGroups(Protocol):
    """The pairs of a token and one of its experts, sorted by expert and then by token."""

    @property
    def lora(self) -> LoraBatch:
        """LoRA over the pairs, in which each pair uses its own expert's matrices."""

    def sort(self, by_choice: Tensor) -> Tensor:
        """Returns one value for each pair, given values of shape [rows, experts per token]."""

    def dispatch(self, x: Tensor) -> Tensor:
        """Returns a row for each pair, given a row for each token."""

    def combine(self, pairs: Tensor) -> Tensor:
        """Returns the sum of each token's pairs."""

    def dispatch_matmul(self, x: Tensor, weights: ExpertWeights) -> Tensor:
        """Dispatches `x`, multiplies each pair by its expert's matrix, and adds that expert's bias."""

    def combine_matmul(self, pairs: Tensor, weights: ExpertWeights, stand_in: Tensor | None = None) -> Tensor:
        """Multiplies each pair by its expert's matrix, and combines the results.

        A caller that needs only the backward pass gives a `stand_in` of the result's shape, which may be returned.
        """


class Mixers(NamedTuple):
    """The spec of one layer of each kind that mixes tokens. All layers of a kind have the same shape."""

    # Each size of window is a kind of its own, and may have its own number and size of heads.
    attention: Sequence[AttentionSpec]
    recurrent: RecurrentSpec | None
    # Each ring buffer of `LookBack` starts at this float32 of a sequence's state.
    rings: Mapping[Ring, int] = {}


@dataclass(frozen=True)
class PassContext:
    """Everything that layers know about a forward pass.

    Layers take it as an argument, and a backward pass keeps the one that its forward pass used.
    """

    kernels: "Kernels"
    lora: LoraBatch
    attention: Attention | None
    recurrence: Recurrence | None
    # This is true when a fully fine-tuned model stands in for the base model.
    uses_full_weights: bool
    # Forward passes of the same size and variant launch the same kernels, so they can share a CUDA graph.
    variant: Hashable = None
    # With this, layers drop the activations that one cheap kernel can make again in the backward pass.
    keeps_little: bool = False
    # This is false when a layer runs again only for its backward pass. It then skips its last matmul.
    needs_output: bool = True
    # The first so many recurrent layers keep their scan's results for the backward pass.
    kept_scans: int = 0
    # Through this, a layer reads what an earlier one has made, such as its keys and values.
    cross_layer: CrossLayerTensors | None = None
    look_back: LookBack | None = None
    # The decoder gives these to its layers, as int64 [rows].
    tokens: Tensor | None = None
    # With this, a layer whose keys and values an earlier one has cached may give `attention` its queries alone.
    takes_queries_alone: bool = False


class Targets(NamedTuple):
    """The tokens to score, sorted by their row of logits."""

    rows: Tensor  # int64 [count]
    tokens: Tensor  # int64 [count]
    row_starts: Tensor  # int64 [rows + 1]


class SamplingLimits(NamedTuple):
    """The sampling parameters of each row, as float32 [rows]. A `top_k` of 0 keeps every token."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor


class Cutoffs(NamedTuple):
    """Where each row of logits is cut: it keeps the logits above `least`, and those equal to it up to `last_token`."""

    least: Tensor  # float32 [rows]
    last_token: Tensor  # float32 [rows], which holds any token id exactly


class Noise(NamedTuple):
    """The key and the major counter of `noise.uniform` for each row."""

    keys: Tensor  # int64 [rows, 2]
    positions: Tensor  # int64 [rows]


class LogitProcessors(NamedTuple):
    """The masks, biases and penalties of a batch."""

    # Each row of logits has the index of its mask, or -1 to stay as it is, then the start and end of its adjustments.
    rows: Tensor  # int32 [rows, 4], whose last column is padding
    # Each has a token, its bias, its repetition penalty, and what is then subtracted. A row lists a token at most once.
    # The rows' adjustments lie end to end, in the rows' order.
    adjustments: Tensor  # float32 [count, 4]
    # A mask has a bit for each token that it allows, the lowest bit first.
    masks: Tensor  # int32 [count, at least vocabulary / 32]


class Kernels(Protocol):
    """The operations that both backends implement. They know adapters only by their addresses, and no tenants."""

    def context(self, batch: PackedBatch, rows: int, mixers: Mixers, tables: Tables) -> PassContext:
        """Prepares a forward pass over `batch`. `rows` includes any padding."""

    def lora(self, segments: Sequence[Segment]) -> LoraBatch: ...

    def graphed_lora(self, segments: Sequence[Segment], rows: int, tables: Tables) -> LoraBatch:
        """Returns what `lora` returns, for a CUDA graph of so many `rows` that reads these tables."""

    def base_weight(self, *parts: Tensor | Quantized) -> BaseWeight:
        """Returns the weight whose outputs are those of `parts`. There are several only if their formats differ."""

    def fp8_weight(self, values: Tensor) -> BaseWeight:
        """Returns a weight that is rounded to FP8, and whose matmuls round their inputs to FP8 too."""

    def quantized_experts(self, values: Quantized, bias: Tensor | None) -> ExpertWeights: ...

    def narrow_weight(self, values: Tensor) -> BaseWeight:
        """Returns a router's weight. Its matmul gives float32, in which fewer experts tie."""

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        """Adds a frozen bias to `y` in place, and returns `y`."""

    def rms_norm(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Returns the normalized rows, and `x` as the residual so that one kernel can add both gradients."""

    def add_normed(self, residual: Tensor, y: Tensor, norm: Norm, scale: Tensor | None = None) -> Tensor:
        """Returns the residual plus the normalized rows of `y`, all times any `scale`, which is one frozen number."""

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """Returns the activation of `gate` times `up`. Only torch's kernels give `up` a gradient."""

    def fused_stream_mixer(self, spec: StreamMixerSpec) -> StreamMixer | None:
        """Returns the mixer in fused kernels, or None if its layer is to put it together from other operations."""

    def add_to_streams(self, streams: Tensor, y: Tensor, gains: Tensor) -> Tensor:
        """Returns the streams with `y` added to each, times that stream's gain. `gains` is [rows, streams]."""

    def gate_ngrams(self, streams: Tensor, keys: Tensor, value: Tensor, norms: NgramNorms) -> tuple[Tensor, Tensor]:
        """Gates `value` for each stream by how well that stream matches its key. Both of those are float32.

        It returns the streams with the gated values added, and the gated values normalized.
        """

    def store_kv(self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation, cache: LayerCache, slots: Tensor) -> None:
        """Writes the keys and values that `Attention` would write, without attending.

        `slots` is a counted table with each row's page and its place in that page.
        """

    def sum_in_order(self, terms: Tensor) -> Tensor:
        """Returns the sum over the first dimension of contiguous terms, which are added one by one in float32."""

    def top_k_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns the indices of each row's greatest logits, and the softmax of those. A NaN counts as greatest."""

    def group_by_expert(self, chosen: Tensor, experts: range, lora: LoraBatch) -> ExpertGroups:
        """Groups tokens by `chosen`, [rows, experts per token]. Choices outside `experts` are left to other ranks."""

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replaces each logit with `cap * tanh(logit / cap)`."""

    def logsumexp(self, logits: Tensor) -> Tensor:
        """Returns the logsumexp of each row, as float32 [rows]."""

    def logit_gradient(
        self, logits: Tensor, logsumexp: Tensor, targets: Targets, d_logprobs: Tensor, softcap: float
    ) -> None:
        """Overwrites the logits with the gradient of the values that they had before soft-capping."""

    def process_logits(self, logits: Tensor, processors: LogitProcessors) -> Tensor:
        """Returns a copy of the logits with the adjustments and then the masks applied in float32.

        A processed row is shifted so that its maximum is 0, because bfloat16 cannot tell apart logits that a bias has
        raised by 100.
        """

    def cutoffs(self, logits: Tensor, truncation: SamplingLimits) -> Cutoffs:
        """Returns where top-k, then top-p of what is left, and min-p cut each row. Lower ids win ties."""

    def soft_maxima(self, logits: Tensor, temperatures: Tensor, cutoffs: Cutoffs) -> Tensor:
        """Returns `t * logsumexp(logits / t)` over the kept tokens of each row's blocks, or at t = 0 the maximum."""

    def choose(self, logits: Tensor, maxima: Tensor, temperatures: Tensor, cutoffs: Cutoffs, noise: Noise) -> Tensor:
        """Draws a token for each row by the Gumbel-max trick, first among the blocks and then within the best block.

        Gumbel noise times the temperature is added to the blocks' soft maxima and to the logits that are kept. Its
        minor counter runs over the tokens of a block, and then over the blocks.
        """
