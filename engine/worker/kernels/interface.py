"""The operations that layers call. Those that depend on the batch come in the context of its pass."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import PackedBatch, Segment
from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.expert_weights import ExpertWeights
from engine.worker.kernels.lora import LoraBatch
from engine.worker.kernels.specs import AttentionSpec, Norm, RecurrentSpec, Rotation

VOCABULARY_BLOCK = 512
COLDEST = 1e-6  # stands in for temperature 0 as a divisor


class Tables(Protocol):
    """Brings a pass's small integer arrays to the device."""

    @property
    def is_static(self) -> bool:
        """Whether each name keeps one address, for a CUDA graph to read."""

    def put(self, name: str, values: Array) -> Tensor: ...


class DoesNotFitGraphError(Exception):
    """The batch needs more than a graph of its size has room for, so it is to run without one."""


class Attention(Protocol):
    def __call__(self, qkv: Tensor, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        """From the fused projection to the output projection's input."""


class Recurrence(Protocol):
    def __call__(self, projected: Tensor, spec: RecurrentSpec) -> Tensor:
        """From the fused projection to the output projection's input."""


class ExpertGroups(Protocol):
    """The pairs of a token and one of its experts, sorted by expert and then by token."""

    @property
    def lora(self) -> LoraBatch:
        """Over the pairs, each with its own expert's matrices."""

    def sort(self, by_choice: Tensor) -> Tensor:
        """From [rows, experts per token] to one value for each pair."""

    def dispatch(self, x: Tensor) -> Tensor:
        """From a row for each token to one for each pair."""

    def combine(self, pairs: Tensor) -> Tensor:
        """The sum of each token's pairs."""

    def dispatch_product(self, x: Tensor, weights: ExpertWeights) -> Tensor:
        """`dispatch`, then each pair times its expert's matrix, plus its bias."""

    def combine_product(self, pairs: Tensor, weights: ExpertWeights) -> Tensor:
        """Each pair times its expert's matrix, then `combine`."""


class Mixers(NamedTuple):
    """One layer of each kind that the model has. All layers of a kind have the same shape."""

    attention: AttentionSpec | None
    recurrent: RecurrentSpec | None


@dataclass(frozen=True)
class PassContext:
    """All that layers know of a pass. They take it as an argument, and a backward pass holds its own."""

    kernels: "Kernels"
    lora: LoraBatch
    attention: Attention | None
    recurrence: Recurrence | None
    uses_full_weights: bool  # a fully fine-tuned model stands in for the base
    variant: Hashable = None  # passes of one size and variant launch the same kernels


class Targets(NamedTuple):
    """Tokens to score, sorted by their row of logits."""

    rows: Tensor  # int64 [count]
    tokens: Tensor  # int64 [count]
    row_starts: Tensor  # int64 [rows + 1]


class SamplingLimits(NamedTuple):
    """float32 [rows] each. A `top_k` of 0 keeps all."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor


class Cutoffs(NamedTuple):
    """Where each row of logits is cut: it keeps the logits above `least`, and those equal to it up to `last_token`."""

    least: Tensor  # float32 [rows]
    last_token: Tensor  # float32 [rows], which holds any token id exactly


class Kernels(Protocol):
    def context(self, batch: PackedBatch, rows: int, mixers: Mixers, tables: Tables) -> PassContext:
        """`rows` counts padding too."""

    def lora(self, segments: Sequence[Segment]) -> LoraBatch: ...

    def base_weight(self, values: Tensor, fp8: bool) -> BaseWeight: ...

    def narrow_weight(self, values: Tensor) -> BaseWeight:
        """For a router: its product is in float32, where fewer experts tie."""

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        """Overwrites `y`. The bias is frozen."""

    def rms_norm(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Also returns `x` for the residual connection, so that one kernel can add the two gradients."""

    def top_k_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Where each row's greatest logits are, and the softmax of those. A NaN counts as greatest."""

    def group_by_expert(self, chosen: Tensor, experts: range, lora: LoraBatch) -> ExpertGroups:
        """`chosen` is [rows, experts per token]. Choices outside `experts` are left to other ranks."""

    def logsumexp(self, logits: Tensor) -> Tensor:
        """float32 [rows]"""

    def logit_gradient(
        self, logits: Tensor, logsumexp: Tensor, targets: Targets, d_logprobs: Tensor, softcap: float
    ) -> None:
        """Overwrite the logits with their gradient, as of before the cap."""

    def cutoffs(self, logits: Tensor, truncation: SamplingLimits) -> Cutoffs:
        """What each row keeps after top-k, top-p of what is left, and min-p. Of equal logits, lower ids come first."""

    def soft_maxima(self, logits: Tensor, temperatures: Tensor, cutoffs: Cutoffs) -> Tensor:
        """`t * logsumexp(logits / t)` over what each block of a row keeps, which at t = 0 is the maximum."""

    def choose(self, logits: Tensor, maxima: Tensor, cutoffs: Cutoffs, noise: Tensor) -> Tensor:
        """In the block with the greatest soft maximum, the greatest logit that is kept; both with noise added.

        A row of `noise` has a block's tokens, then the blocks.
        """
