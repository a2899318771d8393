"""Requests as the journal keeps them, and the outcomes that futures end in. Both are part of the stored format."""

from typing import Literal, TypeAlias

from engine.records.base import Record
from engine.records.errors import Failure
from engine.records.sampling import Sample, Samples
from engine.records.training import DropGradient, ForwardBackward, Logprobs, OptimStep, Stepped

CheckpointKind: TypeAlias = Literal["weights", "sampler_weights", "external_weights"]


class StartRun(Record, frozen=True):
    """A new run's first request, if it starts pristine. Ends in `RunReady`."""


class LoadCheckpoint(Record, frozen=True):
    """Ends in `RunReady`."""

    path: str
    optimizer: bool


class SaveCheckpoint(Record, frozen=True):
    """Ends in `CheckpointSaved`."""

    kind: CheckpointKind
    name: str
    ttl_s: float | None = None
    overwrite: bool = False
    user_metadata: dict[str, str] | None = None
    recipients: list[str] | None = None  # whom its downloads are encrypted to


class PublishSampler(Record, frozen=True):
    """Publish an unnamed version, and open a sampler on it. Ends in `SamplerReady`.

    All `inflight` samplers of a run answer from the newest of their versions.
    """

    sampler_seq: int
    inflight: bool = False


class RunReady(Record, frozen=True):
    run_id: str
    path: str | None = None  # of the checkpoint that it loaded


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
