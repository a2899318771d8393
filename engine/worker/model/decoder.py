"""Runs a packed batch through the layers, up to the final hidden states."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isqrt
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from engine.worker.batch.packed import Embeddings, Mode, PackedBatch
from engine.worker.device import Device
from engine.worker.kernels.interface import Kernels, Mixers, PassContext, Tables
from engine.worker.kernels.specs import AttentionSpec, DeltaRuleSpec, Norm
from engine.worker.kernels.tables import FreshTables
from engine.worker.kernels.torch.kernels import TorchKernels
from engine.worker.layers.decoder_layer import DecoderLayer
from engine.worker.layers.rotary import Rotary


class Recompute(NamedTuple):
    """How many layers keep only their input for the backward pass. With `nested`, only one of every few does."""

    layers: int = 0
    nested: bool = False


KEEP_ALL = Recompute()


class Forward(NamedTuple):
    hidden: Tensor  # [rows, hidden]; good until the next pass
    backward: Callable[[Tensor], object]  # takes the gradient of `hidden`


class Decoder(Protocol):
    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward: ...


class Inputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    context: PassContext
    embeddings: Embeddings | None = None


class PackedDecoder:
    def __init__(
        self, module: Any, layers: Sequence[DecoderLayer], norm: Norm, kernels: Kernels, device: Device
    ) -> None:
        self.layers, self.kernels, self._norm, self._device = layers, kernels, norm, device
        self._embed, self._differentiable = module.get_input_embeddings(), TorchKernels(device)
        self._kinds = getattr(module.config, "layer_types", None) or [None] * len(layers)
        self._rotaries = {kind: Rotary(module.rotary_emb, kind) for kind in self._kinds}
        specs = [layer.mixer.spec for layer in layers]
        self.attention = [spec for spec in specs if isinstance(spec, AttentionSpec)]
        self.recurrent = [spec for spec in specs if isinstance(spec, DeltaRuleSpec)]
        self._mixers = Mixers(next(iter(self.attention), None), next(iter(self.recurrent), None))

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward:
        hidden = self.run(self.prepare(batch, len(batch.tokens), FreshTables(self._device)), batch.mode, recompute)
        return Forward(hidden.detach(), hidden.backward)

    def prepare(self, batch: PackedBatch, rows: int, tables: Tables) -> Inputs:
        # Only torch's own operations give the gradients of norms, convolutions and the like.
        kernels = self._differentiable if batch.full_weights and batch.mode is Mode.TRAIN else self.kernels
        context = kernels.context(batch, rows, self._mixers, tables)
        if batch.rotary_positions is not None:
            return Inputs(batch.tokens, self._device.upload(batch.rotary_positions), context, batch.embeddings)
        positions = batch.positions
        if batch.rotary_offsets is not None:
            positions = positions + batch.rotary_offsets.repeat(batch.lengths)
        return Inputs(batch.tokens, tables.put("positions", positions)[:rows], context, batch.embeddings)

    def run(self, inputs: Inputs, mode: Mode, recompute: Recompute = KEEP_ALL) -> Tensor:
        with torch.set_grad_enabled(mode is Mode.TRAIN):
            x = self._embed(inputs.tokens)
            if inputs.embeddings:
                x = x.index_copy(0, inputs.embeddings.rows, inputs.embeddings.values[0])
            if mode is Mode.TRAIN and not x.requires_grad:
                x.requires_grad_()  # the adapters' gradients are side effects, so the backward pass must reach here
            rotations = {kind: rotary(inputs.positions) for kind, rotary in self._rotaries.items()}
            steps: list[Callable[[Tensor], Tensor]] = [
                partial(layer, context=inputs.context, rotation=rotations[kind])
                for layer, kind in zip(self.layers, self._kinds, strict=True)
            ]
            if inputs.embeddings:
                rows, values = inputs.embeddings
                steps[: len(values) - 1] = map(partial(_then_add, rows), steps, values[1:])
            steps[: recompute.layers] = map(recomputed, steps[: recompute.layers])
            if recompute.nested:
                size = nest_size(len(steps))
                steps = [recomputed(partial(_in_turn, steps[at : at + size])) for at in range(0, len(steps), size)]
            return inputs.context.kernels.rms_norm(_in_turn(steps, x), self._norm)[0]


def nest_size(layers: int) -> int:
    return isqrt(layers - 1) + 1


def recomputed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


def _then_add(rows: Tensor, step: Callable[[Tensor], Tensor], values: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: step(x).index_add(0, rows, values)


def _in_turn(steps: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    for step in steps:
        x = step(x)
    return x
