"""Computes the forward and backward pass over one micro-batch, whose units may have any tenants and any losses.

Logits exist for one chunk of rows at a time, and each chunk is differentiated before the next is made.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import NO_PARENT, Mode, PackedBatch, clip, segments_of
from engine.worker.memory.budget import Cost
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.model.model import Model
from engine.worker.model.shared_prefix import SharedPrefix
from engine.worker.model.stepwise import Backward, Pausing, Recompute
from engine.worker.training.centering import Centering
from engine.worker.training.losses import BY_SEQUENCE, FUNCTIONS
from engine.worker.training.targets import SortedTargets
from engine.worker.training.units import Unit
from engine.worker.weights.slot import Slot


class PassHooks(NamedTuple):
    """Functions that a pass calls on its way."""

    # This is called before any work is launched that adds to a gradient.
    before_gradients: Callable[[], object]
    # This is called once the device has only the backward pass left, or the output layer if there is no backward pass.
    near_end: Callable[[], object]


@dataclass(frozen=True)
class _Objective:
    """A loss function with its settings, and its inputs for the sorted targets that `places` names."""

    places: slice | Tensor
    loss: str
    config: dict[str, float | str]
    inputs: dict[str, Tensor]

    def within(self, targets: slice) -> "_Objective | None":
        """Returns the part that covers these targets, if there is one. A loss by sequence has no parts."""
        if not isinstance(self.places, slice):
            return None
        first, last = max(targets.start, self.places.start), min(targets.stop, self.places.stop)
        if first >= last:
            return None
        own = slice(first - self.places.start, last - self.places.start)
        return replace(self, places=slice(first, last), inputs={name: each[own] for name, each in self.inputs.items()})

    def differentiate(self, logprobs: Tensor, d_logprobs: Tensor) -> None:
        """Writes the gradient of the loss with respect to its targets' logprobs."""
        lp = logprobs[self.places].clone().requires_grad_()
        with torch.enable_grad():
            loss = FUNCTIONS[self.loss](lp, **self.inputs, **self.config).sum()
        d_logprobs[self.places] = torch.autograd.grad(loss, lp)[0]


def pack(model: Model, units: Sequence[Unit], slots: Mapping[str, Slot], images: ImageFeatures) -> PackedBatch:
    """Returns the units as one packed batch, in which each unit's rows use its tenant's weights."""
    spans = [
        (slots[unit.tenant].learning if unit.learns else slots[unit.tenant].frozen, len(unit.tokens)) for unit in units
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
        Mode.TRAIN if any(unit.learns for unit in units) else Mode.SCORE,
        model.device.upload(np.concatenate([unit.tokens for unit in units], dtype=np.int64)),
        lengths,
        firsts,
        segments_of(spans, merges=not model.is_exact),
        parents=parents if (parents != NO_PARENT).any() else None,
        **seen._asdict(),
    )


def forward_backward_by_parts(
    model: Model, batches: Sequence[PackedBatch], unit: Unit, recompute: Recompute, hooks: PassHooks
) -> Pausing[Tensor]:
    """Does what `forward_backward` does for a unit with parts, given a batch for each part."""
    assert model.native
    prefix = SharedPrefix(model.native, unit.prefix_tokens)
    yield from prefix.forward(next(batch for batch in batches if batch.mode is Mode.TRAIN))
    results: list[Tensor] = []
    for batch, part in zip(batches, unit.parts, strict=True):
        own_hooks = hooks if part is unit.parts[-1] else hooks._replace(near_end=lambda: None)
        known = results[0][0] if results else None
        work = forward_backward(model, batch, [part], recompute, own_hooks, prefix.stepwise, known)
        results.append((yield from work))
    yield from prefix.backward()
    return torch.cat(results, 1)


def forward_backward(
    model: Model,
    batch: PackedBatch,
    units: Sequence[Unit],
    recompute: Recompute,
    hooks: PassHooks,
    stepwise: Callable[[PackedBatch, Recompute], Pausing[tuple[Tensor, Backward]]] | None,
    known: Tensor | None = None,
) -> Pausing[Tensor]:
    """Returns the targets' logprobs, and adds to the slots' gradients.

    The result has a column for each target of each datum. Its first row is the logprobs. If any datum is centred, a
    second row has the loss that centering adds. If `stepwise` is given, it runs the layers, and the generator yields
    after each layer and each chunk of logits. A unit's later parts are given its first's logprobs as `known`.
    """
    head = model.head
    pauses = stepwise is not None
    with model.use_full_weights(batch.full_weights):
        backward: Callable[[Tensor], Any]
        if stepwise:
            hidden, backward = yield from stepwise(batch, recompute)
        else:
            hidden, backward, _ = model.forward(batch, recompute)
        if batch.mode is Mode.SCORE:
            model.device.then(hooks.near_end)
        hooks.before_gradients()
        upload = model.device.upload
        targets = SortedTargets(units, batch.segments, upload)
        objectives = _objectives(units, targets, upload)
        d_hidden = torch.zeros_like(hidden)
        logprobs, d_logprobs = torch.zeros(2, len(targets.order), device=model.device.where)
        if known is not None:
            targets.write_known(logprobs, known)
        is_centred = any(datum.job.command.batch.sampler_top for unit in units for datum in unit.data)
        centering = Centering(units, targets.row_places, upload) if is_centred else None

        def score(start: int, end: int, differentiated_end: int) -> None:
            """Scores a chunk of rows, and differentiates those of them that come before `differentiated_end`."""
            inputs = targets.read_rows(hidden, start, end)
            lora = head.adapters(clip(targets.segments, start, end))
            logits = head.logits(inputs, lora)
            own, chunk = targets.of_rows(start, end)
            logprobs[own] = logits.target_logprobs(chunk)
            if centering:
                centering.score(logits, start)
            if start >= differentiated_end:
                return
            if differentiated_end < end:
                end = differentiated_end
                own, chunk = targets.of_rows(start, end)
                lora = head.adapters(clip(targets.segments, start, end))
            for part in filter(None, (each.within(own) for each in objectives)):
                part.differentiate(logprobs, d_logprobs)
            d_chunk = d_logprobs[own].clone()
            if centering:
                chunk, d_chunk = centering.extend(start, end, chunk, d_chunk)
            d_inputs = head.backward(inputs[: end - start], lora, logits.first_rows(end - start), chunk, d_chunk)
            targets.write_rows(d_hidden, start, d_inputs)

        chunks = list(head.chunks(targets.segments))
        if by_sequence := [each for each in objectives if each.loss in BY_SEQUENCE]:
            # These losses need all of a datum's logprobs at once, so the logits that have a gradient are made twice.
            for start, end in chunks:
                score(start, end, differentiated_end=0)
                if pauses:
                    yield
            for each in by_sequence:
                each.differentiate(logprobs, d_logprobs)
            chunks = [(start, end) for start, end in chunks if start < targets.differentiated_rows]
        for start, end in chunks:
            score(start, end, targets.differentiated_rows)
            if pauses:
                yield
        if batch.mode is Mode.TRAIN:
            model.device.then(hooks.near_end)
            layers: Any = backward(d_hidden)
            yield from layers if pauses else ()
    return torch.stack([logprobs[targets.places], centering.losses]) if centering else logprobs[None, targets.places]


def _objectives(units: Sequence[Unit], targets: SortedTargets, upload: Callable[[Array], Tensor]) -> list[_Objective]:
    """Returns an objective for each run of units with the same loss, or for each datum of a loss by sequence.

    Units that are only scored have none.
    """
    objectives = []
    first_unit = first_target = 0
    for (learns, _), neighbours in groupby(units, lambda unit: (unit.learns, unit.job.objective)):
        run = list(neighbours)
        data = [datum for unit in run for datum in unit.data]
        command = data[0].job.command
        edges = np.cumsum([0, *(datum.targets.size for datum in data)]).tolist()
        inputs = {
            name: np.concatenate([job.command.batch.inputs[name][rows].ravel() for job, rows in data])
            for name in command.batch.inputs
        }
        if learns and command.loss in BY_SEQUENCE:
            on_device = {name: upload(values) for name, values in inputs.items()}
            for datum, own in zip(data, map(slice, edges, edges[1:]), strict=True):
                if datum.has_gradient.any():
                    own_inputs = {name: values[own] for name, values in on_device.items()}
                    places = targets.places[first_target:][own]
                    objectives.append(_Objective(places, command.loss, command.config, own_inputs))
        elif learns:
            own = slice(targets.unit_edges[first_unit], targets.unit_edges[first_unit + len(run)])
            own_inputs = {name: upload(values[targets.order[own] - first_target]) for name, values in inputs.items()}
            objectives.append(_Objective(own, command.loss, command.config, own_inputs))
        first_unit += len(run)
        first_target += edges[-1]
    return objectives
