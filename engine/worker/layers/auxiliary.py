"""The small linear layers outside the mixers and MLPs, such as routers and gates. Their results are in float32."""

from torch import Tensor, nn

from engine.worker.batch.packed import adapts
from engine.worker.kernels.autograd import LinearMap
from engine.worker.kernels.interface import PassContext
from engine.worker.layers.builder import Builder
from engine.worker.layers.sharded_layout import FactorShare
from engine.worker.layers.sharding import Repeated
from engine.worker.layout import Section


class FrozenLinear:
    """A matmul with a small weight that no adapter changes."""

    def __init__(self, parameter: Tensor, builder: Builder, is_transposed: bool = False) -> None:
        self._parameter, self._is_transposed = parameter, is_transposed
        # transformers keeps some routers in float32, but the kernels take weights of the inputs' type.
        self._weight = builder.kernels.narrow_weight((parameter.T if is_transposed else parameter).to(builder.dtype))

    def __call__(self, x: Tensor, context: PassContext) -> Tensor:
        if context.uses_full_weights:
            return x.float() @ (self._parameter if self._is_transposed else self._parameter.T).float()
        return LinearMap.of(x, self._weight.matmul, self._weight.transposed_matmul)


class AuxiliaryLinear:
    """A small linear layer that is frozen unless an adapter has the `per_expert` layout.

    Rows without such an adapter have the same bits whatever shares their batch.
    """

    def __init__(self, linear: nn.Linear, builder: Builder) -> None:
        self._base = FrozenLinear(linear.weight, builder)
        target = builder.targets.get(builder.names[linear])
        # Every rank of a split model computes all the outputs.
        outputs = range(linear.out_features)
        self._shard, self._repeated = builder.shard, Repeated(outputs, builder.shard.ranks)
        share = FactorShare((outputs,), repeated=self._repeated)
        self._factors = builder.input_factors([target], [share]) if target else None

    def __call__(self, x: Tensor, context: PassContext) -> Tensor:
        y = self._base(x, context)
        lora = context.lora
        if not (self._factors and adapts(lora.segments, Section.AUXILIARY)):
            return y
        a, b = self._factors
        update = lora.add_update(x.new_zeros(y.shape), self._shard.exchange(lora.project(x, None, a)[1]), b)
        self._shard.collect_gradient(update, self._repeated)
        return y + update
