"""Stands in for the worker's forward and backward passes. Each takes an H100's time, and makes its results up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.bench.simulation import times
from engine.bench.simulation.model import SimulatedModel
from engine.records.base import Array
from engine.worker.batch.packed import Mode, PackedBatch
from engine.worker.model.model import Model
from engine.worker.model.stepwise import Pausing, Recompute
from engine.worker.sampling.head_runner import Drawn
from engine.worker.training.forward_backward import PassHooks
from engine.worker.training.units import Unit

_LOGPROB = -1.0


class SimulatedHead:
    """Draws tokens at random, so that the samples of one prompt part as real ones do."""

    def __init__(self, model: Model, *_: object) -> None:
        self._vocab_size = model.config.vocab_size

    def move_to(self, positions: Array) -> None:
        pass

    def draw(self, hidden: Tensor) -> Drawn:
        shape = len(hidden), 1
        return Drawn(torch.randint(self._vocab_size, shape), torch.full(shape, _LOGPROB))


def forward_backward(
    model: SimulatedModel,
    batch: PackedBatch,
    units: Sequence[Unit],
    recompute: Recompute,
    hooks: PassHooks,
    stepwise: object,
) -> Pausing[Tensor]:
    """Takes the time of a training pass, and pauses after each layer where the real one would."""
    layer_s = times.training_s(sum(len(unit.tokens) for unit in units), batch.mode) / (2 * times.LAYERS)
    for layer in range(2 * times.LAYERS):
        if layer == times.LAYERS:
            model.device.then(hooks.near_end)
        model.device.launch(layer_s)
        if stepwise:
            yield
    return torch.full((1, sum(datum.targets.size for unit in units for datum in unit.data)), _LOGPROB)


def forward_backward_by_parts(
    model: SimulatedModel,
    batches: Sequence[PackedBatch],
    unit: Unit,
    recompute: Recompute,
    hooks: PassHooks,
) -> Pausing[Tensor]:
    """Takes the time of a unit's parts, whose shared prefix is computed once."""
    learning = next(batch for batch in batches if batch.mode is Mode.TRAIN)
    return forward_backward(model, learning, [unit], recompute, hooks, stepwise=True)
