"""Computes Dimuon's direction for each of a tenant's LoRA factors. docs/reference/losses.md has the formula.

Factors of one width are worked on together, since an expert model has thousands. Which those are follows from the spec
alone, and so do the result's bits. The formula is the same for a matrix and its transpose, so all factors are treated
as [rank, width].
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from engine.records.weights import AdapterSpec
from engine.worker.layers.sharded_layout import ColumnSplit
from engine.worker.layers.sharding import take
from engine.worker.model.model import Model

_DAMPING = 1e-4
# About eight tensors of this size exist at once.
_BATCH_ELEMENTS = 1 << 23
# A divisor is at least this, since a factor may have no gradient: A in the first step, or an expert that no token
# chose.
_TINY = 1e-30
# Polar Express (arXiv 2505.16932): each step is x -> a x + b x^3 + c x^5 on the singular values, over a safety factor.
_SAFETY = 1.01
_POLYNOMIALS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
)


def step_size(learning_rate: float, rank: int) -> float:
    return float(learning_rate * (rank / 32) ** 0.175)


def write_directions(
    model: Model, spec: AdapterSpec, momentum: Tensor, gradient: Tensor, shrink: Tensor, beta: float, into: Tensor
) -> None:
    """Writes the update's directions into `into`, for the flat `gradient` divided by the clipping factor `shrink`.

    It changes nothing else, so it can be run again if it runs out of memory.
    """
    # Offsets are multiples of the rank, so in this view a factor is `width` whole rows.
    momentum, gradient, into = (flat.view(-1, spec.rank) for flat in (momentum, gradient, into))
    for rows, width, split in _batches(model, spec):
        previous, own = (each.index_select(0, rows).view(-1, spec.rank, width) for each in (momentum, gradient))
        own.div_(shrink).lerp_(previous, beta)
        if model.sharded and split:
            # A direction depends on a whole factor, so the ranks put this batch together, and each keeps its columns.
            whole = _direction(*model.sharded.join_columns(torch.stack([previous, own]), split))
            direction = take(whole, split[model.shard.rank], 2)
        else:
            direction = _direction(previous, own)
        into.index_copy_(0, rows, direction.view(-1, spec.rank))


def _batches(model: Model, spec: AdapterSpec) -> Iterator[tuple[Tensor, int, ColumnSplit | None]]:
    """Yields the row indices of a batch of factors, with the width and the split among ranks that they all have."""
    offsets: defaultdict[tuple[int, ColumnSplit | None], list[int]] = defaultdict(list)
    splits = model.sharded.column_splits(spec) if model.sharded else repeat(None)
    for (offset, width, experts, stride), split in zip(model.layout.matrices(spec), splits, strict=False):
        offsets[width, split] += [offset + expert * stride for expert in range(experts)]
    for (width, split), own in offsets.items():
        within = torch.arange(width, device=model.device.where)
        factor_elements = spec.rank * width * (len(split) if split else 1)
        for firsts in model.device.upload(np.array(own)).split(max(1, _BATCH_ELEMENTS // factor_elements)):
            yield (firsts[:, None] + within).flatten(), width, split


def _direction(previous: Tensor, momentum: Tensor) -> Tensor:
    """Returns the directions from the previous and the new momentum. All are [factors, rank, width]."""
    squares = _over_maximum(previous).square_()
    left, right = ((_over_maximum(squares.mean(dim, keepdim=True)) + _DAMPING) ** -0.25 for dim in (2, 1))
    direction = _polar(_over_maximum(momentum).mul_(left).mul_(right)).mul_(left).mul_(right)
    return direction.mul_(momentum.shape[1] ** 0.5 / _norm(direction))


def _polar(x: Tensor) -> Tensor:
    """Returns an approximation of each matrix's polar factor, whose singular values are all 1."""
    x = x / (_SAFETY * _norm(x))
    for a, b, c in _POLYNOMIALS:
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b / _SAFETY**3, alpha=c / _SAFETY**5), x, beta=a / _SAFETY)
    return x


def _over_maximum(x: Tensor) -> Tensor:
    """Returns each matrix divided by its largest entry, so that no square underflows. The scale cancels out later."""
    return x / x.abs().amax((1, 2), keepdim=True).clamp(min=_TINY)


def _norm(x: Tensor) -> Tensor:
    return x.square().sum((1, 2), keepdim=True).sqrt().clamp(min=_TINY)
