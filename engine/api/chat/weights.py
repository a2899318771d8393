"""Finds the weights that a request's `model` names."""

import base64
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from engine.api.common.access import Access
from engine.lifecycle.models import ServedModel
from engine.records.errors import NotFoundError, UserError
from engine.records.sampling import Progress, Sample, Samples
from engine.scheduling.intake.compatibility import check_served
from engine.store import Checkpoint, StoredSampler


class SamplerHandle(msgspec.Struct, frozen=True):
    """The fields that are used here of what the SDK's `get_sampler_handle` returns, which is JSON in base64."""

    sampling_session_id: str
    record_stability_info: bool = False


@dataclass(frozen=True)
class ServedWeights:
    """What one user may sample: a base model, a checkpoint of it, or whatever one of their samplers answers from."""

    owner: str
    served: ServedModel
    source: Checkpoint | StoredSampler | None = None

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.source if isinstance(self.source, Checkpoint) else None

    def as_sampler(self) -> StoredSampler:
        """Returns a sampler of these weights, whose id and session are for the caller to set."""
        if isinstance(self.source, StoredSampler):
            return self.source
        base = StoredSampler(id="", session_id="", owner=self.owner, base_model=self.served.info.name)
        if (saved := self.source) is None:
            return base
        return msgspec.structs.replace(base, run_id=saved.run_id, model_path=saved.path, folder=saved.folder)

    async def run(self, sample: Sample, on_progress: Callable[[Progress], None] | None) -> Samples:
        return await self.served.lanes.sampling.run(self.owner, self.source, sample, on_progress)


def parsed_handle(name: str) -> SamplerHandle | None:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(name), type=SamplerHandle)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None


def weights_named(access: Access, name: str) -> ServedWeights:
    base, separator, path = name.partition(";tinker://")
    if separator:
        # Hosted Tinker names a checkpoint as "BASE;tinker://...".
        served = weights_named(access, base).served
        checkpoint = access.readable_checkpoint(f"tinker://{path}")
        check_served(checkpoint.base_model, served.info, checkpoint.path)
        return ServedWeights(access.owner, served, checkpoint)
    if name.startswith("tinker://"):
        checkpoint = access.readable_checkpoint(name)
        return ServedWeights(access.owner, access.services.models.of(checkpoint.base_model), checkpoint)
    if handle := parsed_handle(name):
        sampler = access.sampler(handle.sampling_session_id)
        return ServedWeights(access.owner, access.services.models.of(sampler.base_model), sampler)
    try:
        return ServedWeights(access.owner, access.services.models.named(name))
    except UserError as error:
        raise NotFoundError(
            f"{error}, and a checkpoint is named by its tinker:// path or a sampler by its handle"
        ) from None
