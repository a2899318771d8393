"""Computes a prefix once for several packed batches that all begin with it, and that are too large to run as one.

The prefix's forward pass comes first and its backward pass last. Tokens affect each other only in the mixers, so the
batches in between leave the prefix's rows out of everything else. Each mixer gets its input for those rows from the
prefix's forward pass, and that input collects a gradient for the prefix's backward pass.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.worker.batch.packed import PackedBatch, clip
from engine.worker.kernels.interface import PassContext
from engine.worker.model.decoder import NativeDecoder
from engine.worker.model.stepwise import KEEP_ALL, Backward, Pausing, Recompute, pausing_every

Mixer = Callable[..., Tensor]


class SharedPrefix:
    """The first `length` rows of some batches of text, which have the same tokens and the same adapter in each."""

    def __init__(self, decoder: NativeDecoder, length: int) -> None:
        self._decoder = decoder
        self._length = length
        # The key is a mixer's spec.
        self._mixer_inputs: dict[Hashable, Tensor] = {}

    def forward(self, batch: PackedBatch) -> Pausing[None]:
        """Runs the prefix of one of the batches, which must be one that trains."""
        inputs = self._decoder.eager_inputs(_as_one_span(batch, 0, self._length))
        inputs = inputs._replace(context=_around_mixers(inputs.context, partial(_record, self._mixer_inputs)))
        # So many of the prefix's layers are as much work as one of the batch's.
        self._stride = len(batch.tokens) // self._length
        layers = self._decoder.run_stepwise(inputs, batch.mode, KEEP_ALL)
        self._hidden, self._backward = yield from pausing_every(self._stride, layers)
        self._d_hidden = torch.zeros_like(self._hidden)

    def stepwise(self, batch: PackedBatch, recompute: Recompute) -> Pausing[tuple[Tensor, Backward]]:
        """Does what `NativeDecoder.stepwise` does, but leaves the prefix's share of the gradient to `backward`."""
        whole = self._decoder.eager_inputs(batch, recompute)
        rest = self._decoder.eager_inputs(_as_one_span(batch, self._length, len(batch.tokens)))
        context = replace(_around_mixers(whole.context, self._after_prefix), lora=rest.context.lora)
        # The positions still cover the whole batch, because only attention reads them.
        inputs = whole._replace(tokens=rest.tokens, context=context)
        hidden, through_layers = yield from self._decoder.run_stepwise(inputs, batch.mode, recompute)

        def backward(d_hidden: Tensor) -> Pausing[Tensor]:
            self._d_hidden += d_hidden[: self._length]
            return through_layers(d_hidden[self._length :])

        return torch.cat([self._hidden, hidden]), backward

    def backward(self) -> Pausing[None]:
        """Adds the gradient that all the batches have left for the prefix."""
        yield from pausing_every(self._stride, self._backward(self._d_hidden))

    def _after_prefix(self, mixer: Mixer, projected: Tensor, spec: Hashable, *arguments: Any) -> Tensor:
        return mixer(torch.cat([self._mixer_inputs[spec], projected]), spec, *arguments)[self._length :]


def _record(inputs: dict[Hashable, Tensor], mixer: Mixer, projected: Tensor, spec: Hashable, *arguments: Any) -> Tensor:
    """Runs a mixer on the prefix, and puts its input in `inputs` as a leaf whose gradient is added to its own."""
    inputs[spec] = leaf = projected.detach().requires_grad_()
    # Without a gradient to add to, autograd would keep a view of the first batch's, and with it that whole tensor.
    leaf.grad = collected = torch.zeros_like(leaf)
    projected.register_hook(collected.add_)
    return mixer(projected, spec, *arguments)


def _around_mixers(context: PassContext, wrapper: Callable[..., Tensor]) -> PassContext:
    """Returns a context that calls `wrapper` in place of each mixer, with that mixer as the first argument."""
    return replace(
        context, attention=partial(wrapper, context.attention), recurrence=partial(wrapper, context.recurrence)
    )


def _as_one_span(batch: PackedBatch, start: int, end: int) -> PackedBatch:
    segments = clip(batch.segments, start, end)
    return PackedBatch(batch.mode, batch.tokens[start:end], np.array([end - start]), np.array([0]), segments)
