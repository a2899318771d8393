"""Computes the forward and backward pass over one micro-batch, whose units may have any tenants and any losses.

Logits exist for one chunk of rows at a time, and each chunk is differentiated before the next is made. A row that
several data share has the targets of them all, so targets are sorted by row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import NO_PARENT, Mode, PackedBatch, Segment, clip, segments_of
from engine.worker.kernels.interface import Targets
from engine.worker.memory.budget import Cost
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.model.model import Model
from engine.worker.model.stepwise import Pausing, Recompute
from engine.worker.training.centering import Centering
from engine.worker.training.losses import BY_SEQUENCE, FUNCTIONS
from engine.worker.training.units import Unit
from engine.worker.weights.slot import Slot


@dataclass(frozen=True)
class _Objective:
    """The loss of neighbouring units that have the same loss function and settings, whoever they belong to.

    It covers the targets from `start` to `end`.
    """

    start: int
    end: int
    loss: str
    config: dict[str, float | str]
    inputs: dict[str, Tensor]
    # Each slice is one datum's targets, in their order before they were sorted by row.
    data: list[slice]

    def gradient(self, logprobs: Tensor, own: Tensor | slice) -> Tensor:
        """Returns the gradient of the loss with respect to the logprobs of the targets `own`, counted from `start`."""
        lp = logprobs[self.start : self.end][own].clone().requires_grad_()
        with torch.enable_grad():
            loss = FUNCTIONS[self.loss](lp, **{name: each[own] for name, each in self.inputs.items()}, **self.config)
            return torch.autograd.grad(loss.sum(), lp)[0]


class _SortedTargets:
    """A micro-batch's targets, sorted by row. `order` sorts the data's targets, and `places` undoes that."""

    def __init__(self, units: Sequence[Unit], upload: Callable[[Array], Tensor]) -> None:
        starts = np.cumsum([0, *(len(unit.tokens) for unit in units)])
        rows = np.concatenate(
            [
                np.repeat(source + start, datum.targets.shape[1])
                for unit, start in zip(units, starts, strict=False)
                for datum, source in zip(unit.data, unit.sources, strict=True)
            ]
        )
        tokens = np.concatenate([datum.targets.ravel() for unit in units for datum in unit.data], dtype=np.int64)
        self.order = np.argsort(rows, kind="stable")
        self._row_starts = np.searchsorted(rows[self.order], np.arange(starts[-1] + 1))
        self._sorted = Targets(upload(rows[self.order]), upload(tokens[self.order]), upload(self._row_starts))
        self.places = upload(np.argsort(self.order))

    def of_rows(self, start: int, end: int) -> tuple[slice, Targets]:
        """Returns where the targets of these rows lie among all, and those targets with rows counted from `start`."""
        first, last = self._row_starts[[start, end]].tolist()
        own = slice(first, last)
        rows, tokens, row_starts = self._sorted
        return own, Targets(rows[own] - start, tokens[own].clone(), row_starts[start : end + 1] - own.start)


def pack(model: Model, units: Sequence[Unit], slots: Mapping[str, Slot], images: ImageFeatures) -> PackedBatch:
    """Returns the units as one packed batch, in which each unit's rows use its tenant's weights."""
    trains = [not unit.job.command.forward_only for unit in units]
    spans = [
        (slots[unit.tenant].learning if learns else slots[unit.tenant].frozen, len(unit.tokens))
        for unit, learns in zip(units, trains, strict=True)
    ]
    before = np.cumsum([0, *(len(unit.lengths) for unit in units)])
    parents = np.concatenate(
        [
            np.where(unit.parents == NO_PARENT, NO_PARENT, unit.parents + count)
            for unit, count in zip(units, before, strict=False)
        ]
    )
    lengths = np.concatenate([unit.lengths for unit in units])
    firsts = np.concatenate([unit.firsts for unit in units])
    seen = images.inputs([own for unit in units for own in unit.images], firsts, lengths, Cost.RUNNING_SEQUENCES)
    return PackedBatch(
        Mode.TRAIN if any(trains) else Mode.SCORE,
        model.device.upload(np.concatenate([unit.tokens for unit in units], dtype=np.int64)),
        lengths,
        firsts,
        segments_of(spans, merges=not model.is_exact),
        parents=parents if (parents != NO_PARENT).any() else None,
        **seen._asdict(),
    )


def forward_backward(
    model: Model,
    batch: PackedBatch,
    units: Sequence[Unit],
    recompute: Recompute,
    scored: Callable[[], object],
    pauses: bool,
) -> Pausing[Tensor]:
    """Returns the targets' logprobs, and adds to the slots' gradients.

    The result has a column for each target of each datum. Its first row is the logprobs. If any datum is centred, a
    second row has the loss that centering adds. The result is on the host by the time `scored` is called. With
    `pauses`, the generator yields after each layer and each chunk of logits.
    """
    head = model.head
    # Every rank computes the whole head, but its gradient must be counted only once.
    segments = batch.segments if model.shard.rank == 0 else [_without_gradient(each) for each in batch.segments]
    with model.use_full_weights(batch.full_weights):
        backward: Callable[[Tensor], Any]
        if pauses and model.native:
            hidden, backward = yield from model.native.stepwise(batch, recompute)
        else:
            hidden, backward = model.forward(batch, recompute)
        targets = _SortedTargets(units, model.device.upload)
        objectives = _objectives(units, targets.order, model.device.upload)
        d_hidden = torch.empty_like(hidden)
        logprobs, d_logprobs = torch.zeros(2, len(targets.order), device=model.device.where)
        is_centred = any(datum.job.command.batch.sampler_top for unit in units for datum in unit.data)
        centering = Centering(units, model.device.upload) if is_centred else None

        def score(start: int, end: int, differentiates: bool) -> None:
            own, chunk = targets.of_rows(start, end)
            lora = head.adapters(clip(segments, start, end))
            logits = head.logits(hidden[start:end], lora)
            logprobs[own] = logits.target_logprobs(chunk)
            for each in objectives if differentiates else ():
                first, last = max(own.start, each.start), min(own.stop, each.end)
                if first < last and each.loss not in BY_SEQUENCE:
                    d_logprobs[first:last] = each.gradient(logprobs, slice(first - each.start, last - each.start))
            d_chunk = d_logprobs[own].clone()
            if centering:
                chunk, d_chunk = centering.score(logits, start, chunk, d_chunk)
            if differentiates:
                d_hidden[start:end] = head.backward(hidden[start:end], lora, logits, chunk, d_chunk)

        if by_sequence := [each for each in objectives if each.loss in BY_SEQUENCE]:
            # These losses need all of a datum's logprobs at once, so the logits are made twice.
            for start, end in head.chunks(segments):
                score(start, end, differentiates=False)
                if pauses:
                    yield
            for each in by_sequence:
                for places in (targets.places[datum] for datum in each.data):
                    d_logprobs[places] = each.gradient(logprobs, places - each.start)
        for start, end in head.chunks(segments):
            score(start, end, differentiates=bool(objectives))
            if pauses:
                yield
        on_host = model.device.download(
            torch.stack([logprobs[targets.places], centering.losses]) if centering else logprobs[None, targets.places]
        )
        model.device.then(scored)
        if objectives:
            layers: Any = backward(d_hidden)
            yield from layers if pauses else ()
    return on_host


def _objectives(units: Sequence[Unit], order: Array, upload: Callable[[Array], Tensor]) -> list[_Objective]:
    """Returns an objective for each run of units with the same loss. Units that are only scored have none."""
    objectives, start = [], 0
    for _, run in groupby(units, lambda unit: unit.job.objective):
        data = [datum for unit in run for datum in unit.data]
        command = data[0].job.command
        edges = np.cumsum([start, *(datum.targets.size for datum in data)]).tolist()
        if not command.forward_only:
            own = order[start : edges[-1]] - start
            inputs = {
                name: upload(np.concatenate([job.command.batch.inputs[name][rows].ravel() for job, rows in data])[own])
                for name in command.batch.inputs
            }
            ranges = list(map(slice, edges, edges[1:]))
            objectives.append(_Objective(start, edges[-1], command.loss, command.config, inputs, ranges))
        start = edges[-1]
    return objectives


def _without_gradient(segment: Segment) -> Segment:
    return segment._replace(weights=segment.weights and replace(segment.weights, gradient=None))
