"""Finds the weights that a request's `model` names."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.api.common.access import Access
from engine.lifecycle.models import ServedModel
from engine.records.errors import NotFoundError, UserError
from engine.records.sampling import Progress, Sample, Samples
from engine.scheduling.intake.compatibility import check_served
from engine.store import Checkpoint


@dataclass(frozen=True)
class Weights:
    """A base model or a checkpoint of it, which one user may sample."""

    owner: str
    served: ServedModel
    checkpoint: Checkpoint | None = None

    async def run(self, sample: Sample, on_progress: Callable[[Progress], None] | None) -> Samples:
        return await self.served.lanes.sampling.run(self.owner, self.checkpoint, sample, on_progress)


def weights_named(access: Access, name: str) -> Weights:
    base, separator, path = name.partition(";tinker://")
    if separator:
        # Hosted Tinker names a checkpoint as "BASE;tinker://...".
        served = weights_named(access, base).served
        checkpoint = access.readable_checkpoint(f"tinker://{path}")
        check_served(checkpoint.base_model, served.info, checkpoint.path)
        return Weights(access.owner, served, checkpoint)
    if name.startswith("tinker://"):
        checkpoint = access.readable_checkpoint(name)
        return Weights(access.owner, access.services.models.of(checkpoint.base_model), checkpoint)
    try:
        return Weights(access.owner, access.services.models.named(name))
    except UserError as error:
        raise NotFoundError(f"{error}, and a checkpoint is named by its tinker:// path") from None
