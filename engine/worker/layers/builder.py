"""Takes over the weights of one of transformers' decoder layers, without holding any of them twice.

transformers' parameters remain as views of ours. Where ours are sharded or quantized, they are emptied instead. They
can then be rebuilt for a moment, so that the start-up check can still run transformers' own layer.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.expert_weights import ExpertWeights, Mxfp4Experts, StackedExperts
from engine.worker.kernels.interface import Kernels
from engine.worker.kernels.lora import ColumnSlice, LoraFactor
from engine.worker.kernels.specs import Norm
from engine.worker.layers.linear import FusedLinear
from engine.worker.layers.sharding import Shard, take
from engine.worker.layout import Matrices, Target


class LinearShard(NamedTuple):
    """One of the linear layers in a fused matmul, with the outputs that this tensor-parallel rank computes."""

    linear: nn.Linear
    outputs: Sequence[range]


@dataclass
class Builder:
    """Makes the pieces of one native layer from transformers' modules, sharded and quantized as the settings ask."""

    kernels: Kernels
    shard: Shard
    dtype: torch.dtype
    quantize: str | None
    norm_offset: float
    # Targets and modules both go by their names within the layer.
    targets: Mapping[str, Target]
    names: Mapping[nn.Module, str]
    # The builder adds each parameter that it empties here, with a function that rebuilds its values.
    emptied: dict[Tensor, Callable[[], Tensor]] = field(default_factory=dict)
    # It adds the weight of each fused linear layer here.
    weights: list[BaseWeight] = field(default_factory=list)

    def norm(self, module: Any, offset: float | None = None) -> Norm:
        eps = getattr(module, "variance_epsilon", None) or module.eps
        return Norm(module.weight, eps, self.norm_offset if offset is None else offset)

    def fused(self, *parts: LinearShard) -> FusedLinear:
        """Returns one matmul for linear layers that read the same input."""
        inputs = range(parts[0].linear.in_features)
        return self._linear(parts, inputs, has_bias=parts[0].linear.bias is not None)

    def output(self, linear: nn.Linear, inputs: range) -> FusedLinear:
        """Returns a block's last matmul, over this rank's inputs. Its result is this rank's term of a sum."""
        parts = [LinearShard(linear, [range(linear.out_features)])]
        return self._linear(parts, inputs, has_bias=linear.bias is not None and self.shard.rank == 0)

    def experts(self, module: Any, name: str, own: range, bias: Tensor | None = None) -> ExpertWeights:
        """Returns this rank's experts, `own`, from the module's stacked parameter of that name."""
        parameter, is_transposed = getattr(module, name), module.is_transposed
        shape, dtype = parameter.shape, parameter.dtype
        stacked = StackedExperts(take(parameter, [own]), is_transposed, bias, self.quantize == "fp8")
        weights: ExpertWeights = stacked
        if self.quantize == "mxfp4":
            weights = Mxfp4Experts(stacked.values, bias)

        def local() -> Tensor:
            return (weights.dequantized().mT if is_transposed else weights.dequantized()).to(dtype)

        if self.quantize or self.shard.group:
            self._empty(parameter, partial(self._gather, local, shape, (slice(own.start, own.stop),)))
        return weights

    def _linear(self, parts: Sequence[LinearShard], inputs: range, has_bias: bool) -> FusedLinear:
        pieces = [take(take(linear.weight, outputs), [inputs], 1).data for linear, outputs in parts]
        values = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        dtype = values.dtype
        weight = self.kernels.base_weight(values, self.quantize == "fp8")
        self.weights.append(weight)
        start = 0
        for (linear, outputs), count in zip(parts, map(len, pieces), strict=True):
            own = slice(start, start + count)
            where = [row for each in outputs for row in each], slice(inputs.start, inputs.stop)
            local = partial(lambda own: weight.dequantized()[own].to(dtype), own)
            rebuild = partial(self._gather, local, linear.weight.shape, where)
            linear.weight.data = values[own]
            start += count
            if self.quantize == "fp8" or self.shard.group:
                self._empty(linear.weight, rebuild)
        bias = torch.cat([take(linear.bias, outputs) for linear, outputs in parts]) if has_bias else None
        targets = [self.targets[self.names[linear]] for linear, _ in parts]
        a, b = factors(targets, inputs, [outputs for _, outputs in parts])
        return FusedLinear([linear for linear, _ in parts], weight, bias, a, b)

    def _empty(self, parameter: Tensor, rebuild: Callable[[], Tensor]) -> None:
        parameter.data = parameter.new_empty(0)
        self.emptied[parameter] = rebuild

    def _gather(self, local: Callable[[], Tensor], shape: torch.Size, where: tuple[Any, ...]) -> Tensor:
        """Returns a whole weight, put together from each rank's `local()` share, which lies at `where` in it."""
        own = local()
        if own.shape == shape:
            return own
        whole = own.new_zeros(shape)
        whole[where] = own
        return self.shard.total(whole)


def factors(
    targets: Sequence[Target], inputs: range | None = None, outputs: Sequence[Sequence[range]] | None = None
) -> tuple[LoraFactor, LoraFactor]:
    """Returns the LoRA factors A and B of targets that are fused into one matmul.

    `inputs` and `outputs` narrow them to this rank's share.
    """

    def piece(part: int, column: int, own: range, matrices: Matrices) -> ColumnSlice:
        expert_stride = matrices.expert_stride if matrices.experts > 1 else 0
        return ColumnSlice(part, column, len(own), matrices.offset, own.start, matrices.width, expert_stride)

    inputs = inputs or range(targets[0].a.width)
    section = targets[0].section
    b_slices = []
    column = 0
    for part, target in enumerate(targets):
        for own in outputs[part] if outputs else [range(target.b.width)]:
            b_slices.append(piece(part, column, own, target.b))
            column += len(own)
    a_slices = tuple(piece(part, 0, inputs, target.a) for part, target in enumerate(targets))
    return LoraFactor(section, False, len(inputs), a_slices), LoraFactor(section, True, column, tuple(b_slices))
