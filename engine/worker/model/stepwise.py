"""Runs layers one at a time, forward and backward, as generators that pause after each layer.

This allows activation recomputation, and it lets other users take turns in the middle of a long micro-batch.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from math import isqrt
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# A generator of this type yields wherever its work can be interrupted, and returns its result at the end.
Pausing: TypeAlias = Generator[None, None, T]
Layer: TypeAlias = Callable[[Tensor], Tensor]
# A backward function takes the gradient of an output, and returns the gradient of the input.
Backward: TypeAlias = Callable[[Tensor], Pausing[Tensor]]
# A stage runs one layer or several, and returns their output together with their backward function.
Stage: TypeAlias = Callable[[Tensor], Pausing[tuple[Tensor, Backward]]]


class Recompute(NamedTuple):
    """Which activations a forward pass drops, for the backward pass to compute again.

    The first `layers` layers keep only their input. With `nested` they form groups, and each group keeps only its
    input, which saves more memory and costs one more forward pass. A recurrent layer's backward pass scans its tokens
    again even if the layer is not recomputed, except in the first `kept_scans` of those layers.

    If any layer is recomputed, the others drop what one cheap kernel can make again, so that fewer need to be.
    """

    layers: int = 0
    nested: bool = False
    kept_scans: int = 0


KEEP_ALL = Recompute()


def nest_size(layers: int) -> int:
    """Returns the number of layers in a group of nested recomputation. The square root takes the least memory."""
    return isqrt(layers - 1) + 1


def without_pausing(work: Pausing[T]) -> T:
    """Runs the work to its end, and returns its result."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def pausing_every(stride: int, work: Pausing[T]) -> Pausing[T]:
    """Runs the work, but takes only one in `stride` of its pauses."""
    try:
        while True:
            for _ in range(stride):
                next(work)
            yield
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        work.close()


def infer(layers: Sequence[Layer], x: Tensor) -> Pausing[Tensor]:
    """Runs the layers without keeping anything for a backward pass."""
    for layer in layers:
        with torch.no_grad():
            x = layer(x)
        yield
    return x


def differentiable(layers: Sequence[Layer], repeats: Sequence[Layer], recompute: Recompute) -> Stage:
    """Returns one stage for all the layers, which keeps or recomputes their activations as `recompute` says.

    `repeats` are the same layers for when they are recomputed, and nothing reads their outputs. If the stage's input
    requires no gradient, the first layer computes none, and the backward function's result is empty.
    """
    return lambda x: _chain(_stages(layers, repeats, recompute, x.requires_grad), x)


def _stages(
    layers: Sequence[Layer], repeats: Sequence[Layer], recompute: Recompute, input_has_gradient: bool
) -> list[Stage]:
    differentiated = [*repeats[: recompute.layers], *layers[recompute.layers :]]
    stages: list[Stage] = [partial(_kept, each, at > 0 or input_has_gradient) for at, each in enumerate(differentiated)]
    for at in range(recompute.layers):
        stages[at] = partial(_recomputed, [layers[at]], stages[at])
    if recompute.nested:
        size = nest_size(recompute.layers)
        nests = [slice(at, min(at + size, recompute.layers)) for at in range(0, recompute.layers, size)]
        stages[: recompute.layers] = [partial(_recomputed, layers[own], partial(_chain, stages[own])) for own in nests]
    return stages


def _kept(layer: Layer, input_has_gradient: bool, x: Tensor) -> Pausing[tuple[Tensor, Backward]]:
    """The stage of a layer that keeps its activations."""
    leaf = x.detach().requires_grad_(input_has_gradient)
    with torch.enable_grad():
        y = layer(leaf)
    yield

    def backward(dy: Tensor) -> Pausing[Tensor]:
        y.backward(dy)
        yield
        return dy.new_empty(0) if leaf.grad is None else leaf.grad

    return y.detach(), backward


def _recomputed(layers: Sequence[Layer], again: Stage, x: Tensor) -> Pausing[tuple[Tensor, Backward]]:
    """The stage of layers that keep only their input. Its backward function first runs the stage `again`."""

    def backward(dy: Tensor) -> Pausing[Tensor]:
        # The output is not given a name, so that it is freed before the backward pass starts.
        through_layers = (yield from again(x))[1]
        return (yield from through_layers(dy))

    return (yield from infer(layers, x)), backward


def _chain(stages: Sequence[Stage], x: Tensor) -> Pausing[tuple[Tensor, Backward]]:
    backwards: list[Backward] = []
    for stage in stages:
        x, own = yield from stage(x)
        backwards.append(own)

    def backward(dy: Tensor) -> Pausing[Tensor]:
        # Each function is dropped once it has run, because it holds its stage's activations.
        while backwards:
            dy = yield from backwards.pop()(dy)
        return dy

    return x, backward
