"""Cuts a large request into sub-batches, which any replica can compute.

The cut follows from the request and the settings alone. Each sub-batch's gradient is computed from zero, and they are
added up in order. So the sum has the same bits however many replicas there are, and whichever computed what.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from engine.records.base import Array
from engine.records.images import Images, ImageSpan
from engine.records.replicas import Rendezvous, SubBatchOrder, SubBatchScores
from engine.records.sampling import Candidates
from engine.records.training import Batch, ForwardBackward
from engine.records.weights import AdapterSpec
from engine.worker.layout import Section
from engine.worker.model.backends import experts_per_token
from engine.worker.model.model import Model
from engine.worker.training.job import Datum, TrainingJob
from engine.worker.training.units import Unit, shape_of

# An adapter as large as the weights that a token reads would need sub-batches of this many tokens for its gradient to
# move in about a fifth of the time that computing it takes. A model of 9B at rank 32 needs a hundredth of that.
_TOKENS_ON_A_GPU = 1_200_000
_TOKENS_ON_A_CPU = 500
# However small the adapter, a sub-batch is at least this share of a micro-batch.
_LEAST_SHARE = 1 / 4
# A pass that learns takes about this many times as long as one that only scores.
_LEARNING_COST = 3


@dataclass(eq=False)
class SubBatch:
    """Some of a job's units. They share no micro-batch with the job's other units."""

    # It is unique among the sub-batches that a run has in progress, and the same on all ranks.
    number: int
    units: list[Unit]

    @property
    def job(self) -> TrainingJob:
        return self.units[0].job

    @property
    def learns(self) -> bool:
        return any(unit.learns for unit in self.units)

    @cached_property
    def cost(self) -> int:
        """The number of tokens that could be scored in the time that it takes."""
        return sum(len(unit.tokens) * (_LEARNING_COST if unit.learns else 1) for unit in self.units)

    def command_for(self, guest: str, rendezvous: Rendezvous | None) -> ForwardBackward:
        """Returns the command that has another replica compute it, with the same units."""
        command, data = self.job.command, self._data
        whole, rows = command.batch, self._rows
        lengths = np.array([len(datum.tokens) for datum in data], np.int32)
        tops = [top for datum in data if (top := datum.sampler_top)]
        top = None
        if tops:
            top = Candidates(np.concatenate([t.tokens for t in tops]), np.concatenate([t.logprobs for t in tops]))
        inputs = {name: values[rows] for name, values in whole.inputs.items()}
        # The widths only shape the client's results, which the run's home makes.
        batch = Batch(lengths, np.zeros_like(lengths), whole.tokens[rows], whole.targets[rows], inputs, top)
        order = SubBatchOrder(tuple(map(shape_of, self.units)), rendezvous)
        return replace(command, tenant=guest, batch=batch, images=_images_of(data), helpers=(), sub_batch=order)

    def record(self, scores: SubBatchScores) -> None:
        """Stores another replica's results in the job."""
        self.job.logprobs[self._rows] = scores.logprobs
        if self.job.centering_losses is not None:
            self.job.centering_losses[self._rows] = scores.centering_losses

    @property
    def _data(self) -> list[Datum]:
        return [datum for unit in self.units for datum in unit.data]

    @cached_property
    def _rows(self) -> Array:
        return np.concatenate([np.arange(datum.rows.start, datum.rows.stop) for datum in self._data])


def least_tokens(model: Model, spec: AdapterSpec, micro_batch_tokens: int) -> float:
    """Returns how many tokens a sub-batch of this adapter needs, so that moving its gradient is cheap beside it.

    No request of a full fine-tune is large enough, because a second gradient would not fit.
    """
    if not spec.rank:
        return float("inf")
    chosen_experts = experts_per_token(model.config) or 1
    weights_read = sum(
        target.a.width * target.b.width * (chosen_experts if target.section is Section.PER_EXPERT else 1)
        for target in model.layout.whole.targets
        if target.section is not Section.SHARED_OUTER
    )
    # A split model computes on all its ranks at once, but its whole gradient moves through one of them.
    tokens = (_TOKENS_ON_A_GPU if model.device.is_gpu else _TOKENS_ON_A_CPU) * model.shard.ranks
    return max(tokens * model.layout.whole.size(spec) / weights_read, micro_batch_tokens * _LEAST_SHARE)


def cut(units: Sequence[Unit], least: float, micro_batch_tokens: int) -> list[list[Unit]]:
    """Returns the units of each sub-batch, in the order given.

    A sub-batch ends only where a micro-batch would, so a replica that is alone runs no more passes for the cut. The
    last one stays as small as it is, since small ones let the replicas end together.
    """
    sub_batches: list[list[Unit]] = [[]]
    tokens = in_micro_batch = 0
    for unit in units:
        size = len(unit.tokens)
        if in_micro_batch + size > micro_batch_tokens:
            in_micro_batch = 0
            if tokens >= least:
                sub_batches.append([])
                tokens = 0
        sub_batches[-1].append(unit)
        tokens += size
        in_micro_batch += size
    return sub_batches


def _images_of(data: Sequence[Datum]) -> Images | None:
    """Returns the images of the data, for a request in which those lie end to end."""
    spans: list[ImageSpan] = []
    files: dict[str, bytes] = {}
    start = 0
    for datum in data:
        if images := datum.images:
            spans += [ImageSpan(start + span.start, span.image) for span in images.spans]
            files |= {span.image.sha256: images.files[span.image.sha256] for span in images.spans}
        start += len(datum.tokens)
    return Images(tuple(spans), files) if spans else None
