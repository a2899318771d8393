"""These are the trainer's commands and their results. One tenant's commands take effect in the order they were sent."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from msgspec import field

from engine.records.base import Array, Record
from engine.records.images import Images
from engine.records.replicas import SubBatchOrder
from engine.records.sampling import Candidates
from engine.records.weights import AdapterSpec, Peer, Stored, Version

Optimizer: TypeAlias = Literal["adamw", "dimuon"]


class LossSignature(NamedTuple):
    """The names of a loss's per-token inputs, and its settings with their defaults."""

    inputs: tuple[str, ...]
    defaults: dict[str, float | str]
    # A setting that is a word must be one of these.
    choices: Mapping[str, tuple[str, ...]] = {}


STABLE_REINFORCE = "stable_reinforce"
# That loss has this further input, which the server makes from the provenance spans.
IS_SAMPLED = "is_sampled"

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

    # Each length is at least 1.
    lengths: Array  # int32 [sequences]
    # A width is the number of targets per position as the client shaped them, or 0 for a flat tensor.
    widths: Array  # int32 [sequences]
    tokens: Array  # int32 [tokens]
    targets: Array  # int32 [tokens, width]
    # There is one array for each input in the loss's signature.
    inputs: dict[str, Array]  # float32 [tokens, width]
    # For `stable_reinforce`, this has a row for each token whose advantage is not zero.
    sampler_top: Candidates | None = None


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
    """Gives a tenant a slot, with fresh weights or with all that `source` holds. The answer is `Ok`."""

    tenant: str
    spec: AdapterSpec
    source: Stored | None = None


class Detach(Record, frozen=True):
    """Drops a tenant's slot and the versions that only it holds. The answer is `Ok`, even for an unknown tenant."""

    tenant: str


class ForwardBackward(Record, frozen=True):
    """Computes a batch's loss and, unless it is `forward_only`, adds its gradient. The answer is `Logprobs`.

    `config` has every key of the loss's defaults. The scheduler sets `user_weight` and `position` when it sends the
    command.
    """

    tenant: str
    batch: Batch
    loss: str
    config: dict[str, float | str]
    forward_only: bool = False
    # This weights the user's share of the device.
    user_weight: float = 1.0
    images: Images | None = None
    # A step names this batch by its position in the journal.
    position: int = 0
    # These replicas may compute parts of the batch. The run's home chooses among them, and the result is the same.
    helpers: tuple[Peer, ...] = ()
    # The batch may have crashed a replica, so it gets no helpers.
    is_suspect: bool = False
    # This is set only by a run's home, in what it sends to a helper.
    sub_batch: SubBatchOrder | None = None


class OptimStep(Record, frozen=True):
    """Applies the tenant's gradient, and is answered with `Stepped`.

    If a batch that it `needs` has failed, it acts as `DropGradient` instead.
    """

    tenant: str
    # The stored format calls this field "adam", whichever optimizer it is for.
    params: AdamParams | DimuonParams = field(name="adam")
    # The scheduler sets this, when it sends the step, to the positions of its batches that are still unanswered.
    needs: tuple[int, ...] = ()

    @property
    def optimizer(self) -> Optimizer:
        return "dimuon" if isinstance(self.params, DimuonParams) else "adamw"


class DropGradient(Record, frozen=True):
    """Drops the gradient, and changes nothing else. The answer is `Ok`, but a client's request fails with `reason`."""

    tenant: str
    reason: str


class Publish(Record, frozen=True):
    """Copies the tenant's weights to a new version. The answer is `Ok`, and with `write` its folder exists by then."""

    tenant: str
    version: Version
    write: bool = False
    # Open rollouts sample from these of the tenant's unnamed versions, which must not be given up.
    pinned: tuple[str, ...] = ()


class Save(Record, frozen=True):
    """Writes the tenant as it is now to a new folder. Later commands run meanwhile, and `Stored` comes once it is on
    disk.

    Each of `contents` includes the one before. `versions` says which of the tenant's unnamed versions are on disk by
    then too: those that may be used again, or all that are still held.
    """

    tenant: str
    folder: str
    contents: Literal["weights", "optimizer", "gradients"]
    versions: Literal["none", "recent", "all"] = "none"
    # This is as in `Publish`, and is read only with `versions`.
    pinned: tuple[str, ...] = ()


class Load(Record, frozen=True):
    """Replaces the tenant's weights, drops its gradient, and loads or resets its optimizer. The answer is `Ok`."""

    tenant: str
    source: Stored
    optimizer: bool


class Logprobs(Record, frozen=True):
    """The logprobs of a batch's targets, and its loss. `lengths` and `widths` are those of the batch."""

    lengths: Array
    widths: Array
    logprobs: Array  # float32 [tokens, width]
    loss: float
    # The server adds this for cross-entropy. It has the shape of `logprobs`.
    elementwise_loss: Array | None = None


class Stepped(Record, frozen=True):
    step: int
    # This is the norm before clipping. If it is not finite, the gradient was dropped and no step was taken.
    grad_norm: float
    # The step would have left a number that is not finite, so the gradient was dropped and no step was taken.
    overflows: bool = False
