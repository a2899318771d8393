"""A linear layer that belongs to no mixer or MLP, and that only runs in the `per_expert` layout adapt."""

from torch import Tensor, nn

from engine.worker.batch.packed import adapts
from engine.worker.kernels.interface import PassContext
from engine.worker.layers.builder import Builder
from engine.worker.layers.routers import FrozenLinear
from engine.worker.layers.sharded_layout import FactorShare
from engine.worker.layers.sharding import Repeated
from engine.worker.layout import Section


class AuxiliaryLinear:
    """Its result is in float32. Rows without such an adapter have the same bits whatever shares their batch."""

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
