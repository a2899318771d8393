"""Runs layers one at a time, forward and backward, as generators that pause after each.

That lets a pass keep only some layers' activations, and lets others take turns in the middle of a long one.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from math import isqrt
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

Pausing: TypeAlias = Generator[None, None, T]
Layer: TypeAlias = Callable[[Tensor], Tensor]
Backward: TypeAlias = Callable[[Tensor], Pausing[Tensor]]  # from the gradient of an output to that of its input
Stage: TypeAlias = Callable[[Tensor], Pausing[tuple[Tensor, Backward]]]


class Recompute(NamedTuple):
    """How many layers keep only their input for the backward pass. With `nested`, only one of every few does."""

    layers: int = 0
    nested: bool = False


KEEP_ALL = Recompute()


def nest_size(layers: int) -> int:
    return isqrt(layers - 1) + 1


def without_pausing(work: Pausing[T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def infer(layers: Sequence[Layer], x: Tensor) -> Pausing[Tensor]:
    for layer in layers:
        with torch.no_grad():
            x = layer(x)
        yield
    return x


def differentiable(layers: Sequence[Layer], recompute: Recompute) -> Stage:
    stages: list[Stage] = [partial(_kept, layer) for layer in layers]
    for at in range(recompute.layers):
        stages[at] = partial(_recomputed, [layers[at]], stages[at])
    if recompute.nested:
        size = nest_size(recompute.layers)
        nests = [slice(at, min(at + size, recompute.layers)) for at in range(0, recompute.layers, size)]
        stages[: recompute.layers] = [partial(_recomputed, layers[own], partial(_chain, stages[own])) for own in nests]
    return partial(_chain, stages)


def _kept(layer: Layer, x: Tensor) -> Pausing[tuple[Tensor, Backward]]:
    with torch.enable_grad():
        y = layer(leaf := x.detach().requires_grad_())
    yield

    def backward(dy: Tensor) -> Pausing[Tensor]:
        y.backward(dy)
        yield
        assert leaf.grad is not None
        return leaf.grad

    return y.detach(), backward


def _recomputed(layers: Sequence[Layer], again: Stage, x: Tensor) -> Pausing[tuple[Tensor, Backward]]:
    def backward(dy: Tensor) -> Pausing[Tensor]:
        return (yield from (yield from again(x))[1](dy))

    return (yield from infer(layers, x)), backward


def _chain(stages: Sequence[Stage], x: Tensor) -> Pausing[tuple[Tensor, Backward]]:
    backwards: list[Backward] = []
    for stage in stages:
        x, own = yield from stage(x)
        backwards.append(own)

    def backward(dy: Tensor) -> Pausing[Tensor]:
        while backwards:  # each holds its activations
            dy = yield from backwards.pop()(dy)
        return dy

    return x, backward
