"""A linear layer that belongs to no mixer or MLP, and that only runs in the `per_expert` layout adapt."""

from torch import Tensor, nn

from engine.worker.batch.packed import adapts
from engine.worker.kernels.interface import PassContext
from engine.worker.layers.builder import Builder, factors
from engine.worker.layers.routers import FrozenLinear
from engine.worker.layout import Section


class AuxiliaryLinear:
    """Its result is in float32. Rows without such an adapter have the same bits whatever shares their batch."""

    def __init__(self, linear: nn.Linear, builder: Builder) -> None:
        self._base = FrozenLinear(linear.weight, builder)
        target = builder.targets.get(builder.names[linear])
        self._factors = factors([target]) if target else None

    def __call__(self, x: Tensor, context: PassContext) -> Tensor:
        y = self._base(x, context)
        lora = context.lora
        if not (self._factors and adapts(lora.segments, Section.AUXILIARY)):
            return y
        a, b = self._factors
        return y + lora.add_update(x.new_zeros(y.shape), lora.project(x, None, a)[1], b)
