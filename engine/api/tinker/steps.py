"""The JSON bodies of a training client's numbered requests. Each turns itself into a checked request for its lane."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from engine.api.common.access import Access
from engine.api.common.bodies import Body, Count
from engine.api.tinker.fields import CheckpointName, Metadata, Recipients, Ttl
from engine.records.errors import UserError
from engine.records.requests import LoadCheckpoint, PublishSampler, SaveCheckpoint, TrainingRequest
from engine.records.training import AdamParams, DimuonParams, Optimizer, OptimStep

# The upper bound keeps values finite in the optimizer's float32.
_Size = Annotated[float, Field(ge=0, le=1e30)]
_Decay = Annotated[float, Field(ge=0, lt=1)]
_DEFAULTS = AdamParams()


class Address(BaseModel, strict=True, protected_namespaces=()):
    """The run and the number of a request. They are read first, so that a fault in the rest can fail its future."""

    model_id: str
    seq_id: Count


class NumberedRequest(Body):
    """A request that a training client numbers with `seq_id`, and that runs in that order."""

    model_id: str
    seq_id: Count

    def checked(self, access: Access) -> TrainingRequest:
        raise NotImplementedError


class OptimizerConfig(Body):
    type: Optimizer = "adamw"
    version: Literal[1] = 1


class Adam(Body):
    learning_rate: _Size = _DEFAULTS.learning_rate
    beta1: _Decay = _DEFAULTS.beta1
    beta2: _Decay = _DEFAULTS.beta2
    eps: _Size = _DEFAULTS.eps
    weight_decay: _Size = _DEFAULTS.weight_decay
    grad_clip_norm: _Size = _DEFAULTS.grad_clip_norm


class _Dimuon(Body):
    type: Literal["dimuon"]
    learning_rate: _Size
    beta1: _Decay = 0.9
    # A value of 0 or less turns clipping off.
    grad_clip_norm: Annotated[float, Field(le=1e30)] = 0.0


class Optimize(NumberedRequest):
    type: Literal["optim_step"] = "optim_step"
    adam_params: Adam | None = None
    optimizer_params: _Dimuon | None = None

    def checked(self, access: Access) -> TrainingRequest:
        if self.adam_params and not self.optimizer_params:
            return OptimStep(self.model_id, AdamParams(**self.adam_params.__dict__))
        if self.optimizer_params and not self.adam_params:
            given = self.optimizer_params
            return OptimStep(
                self.model_id, DimuonParams(given.learning_rate, given.beta1, max(given.grad_clip_norm, 0.0))
            )
        raise UserError("give either adam_params or optimizer_params")


class SaveState(NumberedRequest):
    type: Literal["save_weights"] = "save_weights"
    path: CheckpointName
    ttl_seconds: Ttl | None = None
    overwrite: bool = False
    user_metadata: Metadata | None = None

    def checked(self, access: Access) -> TrainingRequest:
        return SaveCheckpoint("weights", self.path, self.ttl_seconds, self.overwrite, self.user_metadata)


class SaveForSampler(NumberedRequest):
    type: Literal["save_weights_for_sampler"] = "save_weights_for_sampler"
    path: CheckpointName | None = None
    ttl_seconds: Ttl | None = None
    user_metadata: Metadata | None = None
    sampling_session_seq_id: Count | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"

    def checked(self, access: Access) -> TrainingRequest:
        if self.path is not None and self.sampling_session_seq_id is None and self.kind == "snapshot":
            return SaveCheckpoint("sampler_weights", self.path, self.ttl_seconds, user_metadata=self.user_metadata)
        if self.sampling_session_seq_id is not None and not (self.path or self.ttl_seconds or self.user_metadata):
            return PublishSampler(self.sampling_session_seq_id, inflight=self.kind == "inflight")
        raise UserError("give either path, with ttl_seconds and user_metadata, or sampling_session_seq_id, with kind")


class SaveExternal(NumberedRequest):
    type: Literal["save_weights_external"] = "save_weights_external"
    path: CheckpointName
    ttl_seconds: Ttl | None = None
    age_encryption_recipients: Recipients | None = None

    def checked(self, access: Access) -> TrainingRequest:
        return SaveCheckpoint(
            "external_weights", self.path, self.ttl_seconds, recipients=self.age_encryption_recipients
        )


class LoadState(NumberedRequest):
    """A load into an existing run. ART and SkyRL resume this way, through SDKs that have `load_state`."""

    type: Literal["load_weights"] = "load_weights"
    path: str
    optimizer: bool

    def checked(self, access: Access) -> TrainingRequest:
        return LoadCheckpoint(access.readable_checkpoint(self.path).path, self.optimizer)
