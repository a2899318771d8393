"""These are the requests as the journal keeps them, and the outcomes that futures end in.

Both are part of the stored format.
"""

from typing import Literal, TypeAlias

from engine.records.base import Record
from engine.records.errors import Failure
from engine.records.sampling import Sample, Samples
from engine.records.training import DropGradient, ForwardBackward, Logprobs, OptimStep, Stepped

CheckpointKind: TypeAlias = Literal["weights", "sampler_weights", "external_weights"]


class StartRun(Record, frozen=True):
    """The first request of a run that starts from fresh weights. It ends in `RunReady`."""


class LoadCheckpoint(Record, frozen=True):
    """A request to load a checkpoint's weights, and perhaps its optimizer state. It ends in `RunReady`."""

    path: str
    optimizer: bool


class SaveCheckpoint(Record, frozen=True):
    """A request to save the run under a name. It ends in `CheckpointSaved`."""

    kind: CheckpointKind
    name: str
    ttl_s: float | None = None
    overwrite: bool = False
    user_metadata: dict[str, str] | None = None
    # The checkpoint's downloads are encrypted to these keys.
    recipients: list[str] | None = None


class PublishSampler(Record, frozen=True):
    """A request to publish an unnamed version and open a sampler on it. It ends in `SamplerReady`.

    All `inflight` samplers of a run answer from the newest of their versions.
    """

    sampler_seq: int
    inflight: bool = False


class RunReady(Record, frozen=True):
    run_id: str
    # This is the checkpoint that the run has loaded, if any.
    path: str | None = None


class CheckpointSaved(Record, frozen=True):
    kind: CheckpointKind
    path: str


class SamplerReady(Record, frozen=True):
    sampler_id: str


TrainingRequest: TypeAlias = (
    StartRun | ForwardBackward | OptimStep | DropGradient | LoadCheckpoint | SaveCheckpoint | PublishSampler
)
Request: TypeAlias = TrainingRequest | Sample
Outcome: TypeAlias = RunReady | Logprobs | Stepped | CheckpointSaved | SamplerReady | Samples | Failure
