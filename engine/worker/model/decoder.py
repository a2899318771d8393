"""The native backend's decoder, which runs a packed batch through our own layers up to the final hidden states."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from engine.worker.batch.packed import Embeddings, Mode, PackedBatch
from engine.worker.device import Device
from engine.worker.kernels.cross_layer import CrossLayerTensors
from engine.worker.kernels.interface import Kernels, Mixers, PassContext, Tables
from engine.worker.kernels.look_back import ring_floats
from engine.worker.kernels.specs import AttentionSpec, Norm, RecurrentSpec, Rotation
from engine.worker.kernels.tables import FreshTables
from engine.worker.kernels.torch.kernels import TorchKernels
from engine.worker.layers.decoder_layer import DecoderLayer
from engine.worker.layers.per_layer_embeddings import PerLayerEmbeddings
from engine.worker.layers.rotary import Rotary, no_rotation
from engine.worker.layers.streams import GatedStreams, StreamLayer
from engine.worker.model.stepwise import (
    KEEP_ALL,
    Backward,
    Layer,
    Pausing,
    Recompute,
    differentiable,
    infer,
    without_pausing,
)


class Forward(NamedTuple):
    """The result of a forward pass, which is valid only until the next one.

    `backward` takes the gradient of `hidden`, and adds to the gradients of the batch's adapters.
    """

    hidden: Tensor  # [rows, hidden]
    backward: Callable[[Tensor], object]
    # If the MTP head reads more than `hidden`, this has `hidden` and then the residual streams, side by side.
    with_streams: Tensor | None = None

    @property
    def for_drafts(self) -> Tensor:
        """The states that a drafter reads."""
        return self.hidden if self.with_streams is None else self.with_streams


class Decoder(Protocol):
    """What both backends, and the CUDA graphs around the native one, offer to `Model`."""

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward: ...


class Inputs(NamedTuple):
    """Everything that the layers read of a batch, once it is on the device."""

    tokens: Tensor
    positions: Tensor
    context: PassContext
    embeddings: Embeddings | None = None
    only_fills_cache: bool = False

    @property
    def variant(self) -> Hashable:
        """Passes of the same size and variant launch the same kernels."""
        return self.context.variant, self.only_fills_cache


class NativeDecoder:
    """Runs the native layers eagerly. `attention` and `recurrent` describe the state that its layers keep."""

    def __init__(
        self, module: Any, layers: Sequence[DecoderLayer], norm: Norm | GatedStreams, kernels: Kernels, device: Device
    ) -> None:
        self.layers, self.kernels, self._norm, self._device = layers, kernels, norm, device
        self.embed = module.get_input_embeddings()
        self._torch_kernels = TorchKernels(device)
        self._kinds = getattr(module.config, "layer_types", None) or [None] * len(layers)
        rotary = getattr(module, "rotary_emb", None)
        self._rotaries = {
            kind: Rotary(rotary, kind) if rotary else partial(no_rotation, module.config.head_dim)
            for kind in self._kinds
        }
        specs = [layer.mixer.spec for layer in layers if layer.mixer]
        attention = [spec for spec in specs if isinstance(spec, AttentionSpec)]
        # Layers that share their keys and values have one index, and count once.
        self.attention = list({spec.index: spec for spec in attention}.values())
        # This many of the last layers attend to an earlier layer's keys and values, and write nothing to the cache.
        self.kv_shared_layers = len(attention) - len(self.attention)
        self.per_layer = PerLayerEmbeddings(module, kernels) if hasattr(module, "embed_tokens_per_layer") else None
        # So many elements of each token live through all the layers. A shared key or value keeps its layer's whole
        # projection, and has a gradient in float32.
        lenders = {spec.index: spec for at, spec in enumerate(attention) if spec.index < at}.values()
        self.cross_layer_width = sum((spec.heads + 6 * spec.kv_heads) * spec.head_size for spec in lenders)
        # The per-layer inputs are made from two more tensors of their size.
        self.cross_layer_width += 3 * self.per_layer.width if self.per_layer else 0
        self.recurrent = [spec for spec in specs if isinstance(spec, RecurrentSpec)]
        by_window = {spec.window: spec for spec in self.attention}
        self.rings = [ring for layer in layers if isinstance(layer, StreamLayer) for ring in layer.rings]
        # A sequence's state has a row for each recurrent layer, and then further rows that hold those ring buffers.
        row = self.recurrent[0].state_floats if self.recurrent else 0
        *starts, end = accumulate(map(ring_floats, self.rings), initial=len(self.recurrent) * row)
        self.state_shape = torch.Size([-(-end // max(row, 1)), row])
        rings = dict(zip(self.rings, starts, strict=True))
        self._mixers = Mixers(list(by_window.values()), next(iter(self.recurrent), None), rings)
        self.streams = norm.count if isinstance(norm, GatedStreams) else 1
        # With this, the sampler's passes return the residual streams behind their final hidden states.
        self.returns_streams = False

    def rotary_of(self, layer: int) -> Callable[[Tensor], Rotation]:
        """Returns the function from positions to the rotation that this layer uses."""
        return self._rotaries[self._kinds[layer]]

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward:
        return self.run_with_backward(self.eager_inputs(batch), batch.mode, recompute)

    def run_with_backward(self, inputs: Inputs, mode: Mode, recompute: Recompute) -> Forward:
        """Does what `forward` does for a prepared batch."""
        inputs = inputs._replace(context=replace(inputs.context, kept_scans=recompute.kept_scans))
        if recompute.layers:
            hidden, backward = without_pausing(self.run_stepwise(inputs, mode, recompute))
            return Forward(hidden, lambda d_hidden: without_pausing(backward(d_hidden)))
        hidden = self.run(inputs, mode)
        return Forward(hidden.detach(), hidden.backward)

    def stepwise(self, batch: PackedBatch, recompute: Recompute) -> Pausing[tuple[Tensor, Backward]]:
        """Does what `forward` does, as a generator that pauses after each layer."""
        return self.run_stepwise(self.eager_inputs(batch, recompute), batch.mode, recompute)

    def run_stepwise(self, inputs: Inputs, mode: Mode, recompute: Recompute) -> Pausing[tuple[Tensor, Backward]]:
        with torch.set_grad_enabled(mode is Mode.TRAIN):
            x, layers_with = self._embed_and_layers(inputs)
        layers = layers_with(replace(inputs.context, keeps_little=recompute.layers > 0))

        def backward(d_hidden: Tensor) -> Pausing[Tensor]:
            dx = yield from through_layers(d_hidden)
            # Only a fully fine-tuned model trains its embeddings.
            if x.requires_grad:
                x.backward(dx)
            return dx

        if mode is not Mode.TRAIN:
            return (yield from infer(layers, x)), backward
        repeats = layers_with(replace(inputs.context, needs_output=False))
        hidden, through_layers = yield from differentiable(layers, repeats, recompute)(x)
        return hidden, backward

    def eager_inputs(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Inputs:
        """Prepares a batch that runs without a graph."""
        inputs = self.prepare(batch, len(batch.tokens), FreshTables(self._device))
        return inputs._replace(context=replace(inputs.context, kept_scans=recompute.kept_scans))

    def prepare(self, batch: PackedBatch, rows: int, tables: Tables) -> Inputs:
        """Writes the kernels' tables for the batch. `rows` is its size together with any padding for a graph."""
        # Only torch's own operations give the gradients of norms, convolutions and the like.
        kernels = self._torch_kernels if batch.full_weights and batch.mode is Mode.TRAIN else self.kernels
        context = kernels.context(batch, rows, self._mixers, tables)
        if batch.rotary_positions is not None:
            positions = self._device.upload(batch.rotary_positions)
        else:
            offsets = 0 if batch.rotary_offsets is None else batch.rotary_offsets.repeat(batch.lengths)
            positions = tables.put("positions", batch.positions + offsets)[:rows]
        return Inputs(batch.tokens, positions, context, batch.embeddings, batch.only_fills_cache)

    def run(self, inputs: Inputs, mode: Mode) -> Tensor:
        """Launches the kernels of a prepared batch, and returns its final hidden states."""
        # A CPU's decoding step is thousands of small operations, and inference mode spares each some bookkeeping.
        decodes_on_cpu = mode is Mode.DECODE and not self._device.is_gpu
        with torch.inference_mode() if decodes_on_cpu else torch.set_grad_enabled(mode is Mode.TRAIN):
            x, layers_with = self._embed_and_layers(inputs)
            *layers, finish = layers_with(inputs.context)
            skipped = self.kv_shared_layers if inputs.only_fills_cache else 0
            for layer in layers[: len(layers) - skipped]:
                x = layer(x)
            is_sampling = mode in (Mode.PREFILL, Mode.DECODE)
            return torch.cat([finish(x), x], 1) if self.returns_streams and is_sampling else finish(x)

    def _embed_and_layers(self, inputs: Inputs) -> tuple[Tensor, Callable[[PassContext], list[Layer]]]:
        """Returns the embeddings, and a function from a context to the layers to apply. The last is the final norm."""
        x = self.embed(inputs.tokens)
        rotations = {kind: rotary(inputs.positions) for kind, rotary in self._rotaries.items()}
        if inputs.embeddings:
            x = x.index_copy(0, inputs.embeddings.rows, inputs.embeddings.values[0])
        cross_layer = CrossLayerTensors()
        if self.per_layer:
            x = self.per_layer(inputs.tokens, x, replace(inputs.context, cross_layer=cross_layer))
        if self.streams > 1:
            x = x.repeat(1, self.streams)

        def layers_with(context: PassContext) -> list[Layer]:
            context = replace(context, cross_layer=cross_layer, tokens=inputs.tokens)
            layers: list[Layer] = [
                partial(layer, context=context, rotation=rotations[kind])
                for layer, kind in zip(self.layers, self._kinds, strict=True)
            ]
            if inputs.embeddings:
                rows, values = inputs.embeddings
                # Qwen3-VL also adds features of its images to the outputs of its first layers (DeepStack).
                layers[: len(values) - 1] = map(partial(_then_add, rows), layers, values[1:])
            return [*layers, partial(self._finish, context)]

        return x, layers_with

    def _finish(self, context: PassContext, x: Tensor) -> Tensor:
        norm = self._norm
        return norm(x, context)[0] if isinstance(norm, GatedStreams) else context.kernels.rms_norm(x, norm)[0]


def _then_add(rows: Tensor, layer: Layer, values: Tensor) -> Layer:
    return lambda x: layer(x).index_add(0, rows, values)
