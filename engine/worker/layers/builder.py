"""Takes over the weights of one of transformers' decoder layers, without holding any of them twice.

transformers' parameters remain as views of ours. Where ours are sharded or quantized, they are emptied instead. They
can then be rebuilt for a moment, so that the start-up check can still run transformers' own layer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.expert_weights import ExpertWeights, StackedExperts
from engine.worker.kernels.interface import Kernels
from engine.worker.kernels.lora import ColumnSlice, LoraFactor
from engine.worker.kernels.quantized import Quantized, fuse
from engine.worker.kernels.rounding import to_mxfp4, to_nvfp4
from engine.worker.kernels.specs import Norm
from engine.worker.layers.linear import FusedLinear
from engine.worker.layers.sharded_layout import FactorShare, ShardedLayout
from engine.worker.layers.sharding import Repeated, Shard, take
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
    # This is None unless the model is split. The builder adds this rank's share of each target to it.
    sharded: ShardedLayout | None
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
    # These are the weights that the checkpoint holds quantized, by their parameters' names within the layer. The values
    # of those parameters are never read.
    stored: Mapping[str, Quantized] = field(default_factory=dict)

    def norm(self, module: Any, offset: float | None = None) -> Norm:
        eps = getattr(module, "variance_epsilon", None) or module.eps
        return Norm(module.weight, eps, self.norm_offset if offset is None else offset)

    def fused(self, *parts: LinearShard, repeated: Repeated = Repeated()) -> FusedLinear:  # noqa: B008
        """Returns one matmul for linear layers that read the same input. `repeated` counts among all its outputs."""
        shares = []
        start = 0
        for _, outputs in parts:
            count = sum(map(len, outputs))
            shares.append(FactorShare(tuple(outputs), repeated=repeated.within(start, count)))
            start += count
        lora = self.input_factors([self.targets[self.names[linear]] for linear, _ in parts], shares)
        first = parts[0].linear
        return self._linear(parts, range(first.in_features), first.bias is not None, lora, repeated)

    def output(self, linear: nn.Linear, inputs: range) -> FusedLinear:
        """Returns a block's last matmul, over this rank's inputs. Its result is this rank's term of a sum."""
        parts = [LinearShard(linear, [range(linear.out_features)])]
        lora = self.output_factors(self.targets[self.names[linear]], FactorShare((inputs,)))
        return self._linear(parts, inputs, linear.bias is not None and self.shard.rank == 0, lora, Repeated())

    def experts(self, module: Any, name: str, own: range, bias: Tensor | None = None) -> ExpertWeights:
        """Returns this rank's experts, `own`, from the module's stacked parameter of that name."""
        parameter, is_transposed = getattr(module, name), module.is_transposed
        whole = self._source(module, name, self.quantize)
        shape = torch.Size(whole.shape[axis] for axis in ((0, 2, 1) if is_transposed else (0, 1, 2)))
        weights: ExpertWeights
        if isinstance(whole, Quantized):
            weights = self.kernels.quantized_experts(whole.take([own]), bias)
        elif self.quantize == "mxfp4":
            weights = self.kernels.quantized_experts(to_mxfp4(take(whole, [own])), bias)
        elif self.quantize == "fp8":
            weights = StackedExperts(take(whole, [own]), False, bias, fp8=True)
        else:
            weights = StackedExperts(take(parameter, [own]), is_transposed, bias, fp8=False)
        dtype = self.dtype

        def local() -> Tensor:
            return (weights.dequantized().mT if is_transposed else weights.dequantized()).to(dtype)

        if self.quantize or self.shard.group or isinstance(whole, Quantized):
            self._empty(parameter, partial(_gather, self.shard, local, shape, (slice(own.start, own.stop),)))
        return weights

    def head_weight(self, linear: nn.Linear, own: range, is_tied: bool) -> BaseWeight:
        """Returns this rank's rows of the output layer. If it is tied, they are a view of the whole embeddings."""
        parameter, rows = linear.weight, slice(own.start, own.stop)
        if len(own) == len(parameter):
            return self.kernels.base_weight(parameter)
        values, shape = parameter.data[rows], parameter.shape
        if not is_tied:
            parameter.data = values = values.clone()
            if self.shard.group:
                self._empty(parameter, partial(_gather, self.shard, lambda: values, shape, (rows,)))
        return self.kernels.base_weight(values)

    def input_factors(self, targets: Sequence[Target], outputs: Sequence[FactorShare]) -> tuple[LoraFactor, LoraFactor]:
        """Returns A and B of a block's first matmul. This rank's A meets only its own columns of the input."""
        width = targets[0].a.width
        own = self.shard.of(width, "hidden features")
        a, b = self.held_factors(targets, FactorShare((own,)), outputs)
        return _meeting(a, own, width), b

    def output_factors(self, target: Target, inputs: FactorShare) -> tuple[LoraFactor, LoraFactor]:
        """Returns A and B of a block's last matmul. This rank's B updates only its own columns of the output."""
        own = self.shard.of(target.b.width, "hidden features")
        a, b = self.held_factors([target], inputs, [FactorShare((own,))])
        return a, _meeting(b, own, target.b.width)

    def held_factors(
        self, targets: Sequence[Target], a: FactorShare, b: Sequence[FactorShare]
    ) -> tuple[LoraFactor, LoraFactor]:
        """Returns this rank's shares of the factors of targets that are fused. `b` has a share for each target."""
        if self.sharded:
            targets = [self.sharded.hold(target, a, own) for target, own in zip(targets, b, strict=True)]
        return factors(targets, first_expert=max(a.experts.start, b[0].experts.start))

    def _linear(
        self,
        parts: Sequence[LinearShard],
        inputs: range,
        has_bias: bool,
        lora: tuple[LoraFactor, LoraFactor],
        repeated: Repeated,
    ) -> FusedLinear:
        target = None if self.quantize == "mxfp4" else self.quantize
        pieces = [_share(self._source(linear, "weight", target), outputs, inputs) for linear, outputs in parts]
        runs = _fused_runs(pieces)
        plain = runs[0] if len(runs) == 1 and isinstance(runs[0], Tensor) else None
        is_fp8 = plain is not None and target == "fp8"
        weight = self.kernels.fp8_weight(plain) if plain is not None and is_fp8 else self.kernels.base_weight(*runs)
        self.weights.append(weight)
        dtype = self.dtype
        start = 0
        for (linear, outputs), piece in zip(parts, pieces, strict=True):
            own = slice(start, start + piece.shape[0])
            where = [row for each in outputs for row in each], slice(inputs.start, inputs.stop)
            local = partial(lambda own: weight.dequantized()[own].to(dtype), own)
            rebuild = partial(_gather, self.shard, local, torch.Size([linear.out_features, linear.in_features]), where)
            start = own.stop
            if plain is not None:
                linear.weight.data = plain[own]
            if plain is None or is_fp8 or self.shard.group:
                self._empty(linear.weight, rebuild)
        bias = torch.cat([take(linear.bias, outputs) for linear, outputs in parts]) if has_bias else None
        return FusedLinear([linear for linear, _ in parts], weight, bias, *lora, self.shard, repeated)

    def _source(self, module: nn.Module, name: str, target: str | None) -> Tensor | Quantized:
        """Returns a whole weight, as [..., outputs, inputs]. It is a tensor if it is yet to be rounded to `target`."""
        stored = self.stored.get(f"{self.names[module]}.{name}")
        values: Tensor
        if stored is None:
            values = getattr(module, name)
            values = values.mT if getattr(module, "is_transposed", False) else values
        # Weights in 4 bits are never rounded again, and those in FP8 only if the settings ask for it.
        elif stored.number != "e4m3" or target is None:
            return stored
        else:
            values = stored.dequantized(self.dtype)
        # This comes before any sharding, so that the global scale does not depend on the number of ranks.
        return to_nvfp4(values) if target == "nvfp4" else values

    def _empty(self, parameter: Tensor, rebuild: Callable[[], Tensor]) -> None:
        parameter.data = parameter.new_empty(0)
        self.emptied[parameter] = rebuild


def _gather(shard: Shard, local: Callable[[], Tensor], shape: torch.Size, where: tuple[Any, ...]) -> Tensor:
    """Returns a whole weight, put together from each rank's `local()` share, which lies at `where` in it.

    It is called long after loading. As a method it would keep its builder alive, and with that the stored weights.
    """
    own = local()
    if own.shape == shape:
        return own
    # A maximum, unlike a sum, is also right for the rows that several ranks hold.
    whole = own.new_full(shape, -math.inf)
    whole[where] = own
    dist.all_reduce(whole, dist.ReduceOp.MAX, group=shard.group)
    return whole


def _share(whole: Tensor | Quantized, outputs: Sequence[range], inputs: range) -> Tensor | Quantized:
    if isinstance(whole, Quantized):
        return whole.take(outputs).take_inputs(inputs)
    return take(take(whole, outputs), [inputs], 1).data


def _fused_runs(pieces: Sequence[Tensor | Quantized]) -> list[Tensor | Quantized]:
    """Returns the pieces, with each run of neighbours that have one format joined together."""

    def are_alike(left: Tensor | Quantized, right: Tensor | Quantized) -> bool:
        if isinstance(left, Quantized) and isinstance(right, Quantized):
            return left.is_like(right)
        return isinstance(left, Tensor) and isinstance(right, Tensor)

    runs: list[list[Any]] = []
    for piece in pieces:
        if not runs or not are_alike(runs[-1][0], piece):
            runs.append([])
        runs[-1].append(piece)
    return [run[0] if len(run) == 1 else torch.cat(run) if isinstance(run[0], Tensor) else fuse(run) for run in runs]


def factors(targets: Sequence[Target], first_expert: int = 0) -> tuple[LoraFactor, LoraFactor]:
    """Returns the LoRA factors A and B of targets that are fused into one matmul.

    The kernels number the experts as the whole model does, whereas the targets hold those from `first_expert` on.
    """

    def piece(part: int, column: int, matrices: Matrices) -> ColumnSlice:
        expert_stride = matrices.expert_stride if matrices.experts > 1 else 0
        offset = matrices.offset - first_expert * expert_stride
        return ColumnSlice(part, column, matrices.width, offset, 0, matrices.width, expert_stride)

    section = targets[0].section
    columns = list(accumulate((target.b.width for target in targets), initial=0))
    a_slices = tuple(piece(part, 0, target.a) for part, target in enumerate(targets))
    b_slices = tuple(piece(part, columns[part], target.b) for part, target in enumerate(targets))
    return LoraFactor(section, False, targets[0].a.width, a_slices), LoraFactor(section, True, columns[-1], b_slices)


def _meeting(factor: LoraFactor, columns: range, width: int) -> LoraFactor:
    """Returns the factor for an activation of that width, of which it meets only these columns."""
    return replace(factor, width=width, slices=tuple(piece._replace(column=columns.start) for piece in factor.slices))
