"""Commands for the trainer and their results. One tenant's commands take effect in the order they were sent."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from msgspec import field
from msgspec.structs import replace

from engine.records.base import Array, Record
from engine.records.images import Images
from engine.records.sampling import Candidates
from engine.records.weights import AdapterSpec, Stored, Version

Optimizer: TypeAlias = Literal["adamw", "dimuon"]


class LossSignature(NamedTuple):
    inputs: tuple[str, ...]
    defaults: dict[str, float | str]
    choices: Mapping[str, tuple[str, ...]] = {}  # for the settings that are words


STABLE_REINFORCE = "stable_reinforce"
IS_SAMPLED = "is_sampled"  # a further input of that loss, made from the provenance spans

_POLICY_INPUTS = ("logprobs", "advantages")

LOSSES = {
    "cross_entropy": LossSignature(("weights",), {}),
    "importance_sampling": LossSignature(_POLICY_INPUTS, {}),
    "ppo": LossSignature(_POLICY_INPUTS, {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}),
    "cispo": LossSignature(_POLICY_INPUTS, {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0}),
    "dro": LossSignature(_POLICY_INPUTS, {"beta": 0.05}),
    "gspo": LossSignature(
        (*_POLICY_INPUTS, "sequence_ratio_mask"), {"clip_low_threshold": 0.9997, "clip_high_threshold": 1.0004}
    ),
    STABLE_REINFORCE: LossSignature(
        _POLICY_INPUTS, {"kl_coeff": 0.01, "kl_estimator": "k1"}, {"kl_estimator": ("k1", "k3")}
    ),
}


class Batch(Record, frozen=True):
    """Sequences laid end to end. Those with fewer targets per position than the widest are padded with zeros."""

    lengths: Array  # int32 [sequences], each at least 1
    widths: Array  # int32 [sequences]: targets per position as the client shaped them, 0 for a flat tensor
    tokens: Array  # int32 [tokens]
    targets: Array  # int32 [tokens, width]
    inputs: dict[str, Array]  # float32 [tokens, width], for each input of the loss's signature
    sampler_top: Candidates | None = None  # for `stable_reinforce`: a row for each token whose advantage is not zero


class AdamParams(Record, frozen=True):
    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0


class DimuonParams(Record, frozen=True):
    learning_rate: float
    beta1: float = 0.9
    grad_clip_norm: float = 0.0


class Attach(Record, frozen=True):
    """Give a tenant a slot: pristine, or all that `source` holds. Answered with `Ok`."""

    tenant: str
    spec: AdapterSpec
    source: Stored | None = None


class Detach(Record, frozen=True):
    """Drop a tenant's slot and the versions that only it holds. Unknown tenants are fine. Answered with `Ok`."""

    tenant: str


class ForwardBackward(Record, frozen=True):
    """Answered with `Logprobs`. `config` has every key of the loss's defaults."""

    tenant: str
    batch: Batch
    loss: str
    config: dict[str, float | str]
    forward_only: bool = False
    user_weight: float = 1.0  # of its user's share of the device; set when it is sent
    images: Images | None = None
    position: int = 0  # in the journal, by which a step names it; set when it is sent


class OptimStep(Record, frozen=True):
    """Answered with `Stepped`. If a batch that it `needs` has failed, it acts as `DropGradient` instead."""

    tenant: str
    params: AdamParams | DimuonParams = field(name="adam")  # its name in the stored format
    needs: tuple[int, ...] = ()  # the positions of its batches that are unanswered; set when it is sent

    @property
    def optimizer(self) -> Optimizer:
        return "dimuon" if isinstance(self.params, DimuonParams) else "adamw"


class DropGradient(Record, frozen=True):
    """Forget the gradient, and change nothing else. Answered with `Ok`. As a request, it fails with its `reason`."""

    tenant: str
    reason: str


class Publish(Record, frozen=True):
    """Copy the tenant's weights to a new version. With `write`, its folder exists by the `Ok` that answers."""

    tenant: str
    version: Version
    write: bool = False


class Save(Record, frozen=True):
    """Write the tenant as it is now to a new folder. Later commands run meanwhile; `Stored` comes once it is on disk.

    Each of `contents` includes the one before. `versions` says which of the tenant's unnamed versions are on disk
    by then too: those that may be used again, or all that are still held.
    """

    tenant: str
    folder: str
    contents: Literal["weights", "optimizer", "gradients"]
    versions: Literal["none", "recent", "all"] = "none"


class Load(Record, frozen=True):
    """Replace the tenant's weights, drop its gradients, and load or reset its optimizer. Answered with `Ok`."""

    tenant: str
    source: Stored
    optimizer: bool


class Logprobs(Record, frozen=True):
    lengths: Array  # as in the batch
    widths: Array
    logprobs: Array  # float32 [tokens, width]
    loss: float
    elementwise_loss: Array | None = None  # like `logprobs`; the server adds it for cross-entropy

    def with_cross_entropy(self, weights: Array) -> "Logprobs":
        # A token without weight adds nothing, even if its logprob is minus infinity.
        return replace(self, elementwise_loss=weights * np.where(weights == 0, 0, -self.logprobs))


class Stepped(Record, frozen=True):
    step: int
    grad_norm: float  # before clipping; if it is not finite, the gradient was dropped and no step taken
    overflows: bool = False  # it would have left a number that is not finite, so the gradient was dropped too
