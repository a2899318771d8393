"""The Mamba-2 mixer of Nemotron-H. Its state has a fixed size for each sequence."""

from typing import Any

from torch import Tensor

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.interface import PassContext
from engine.worker.kernels.specs import MambaSpec, Rotation
from engine.worker.layers.builder import Builder, LinearShard
from engine.worker.layers.sharding import Repeated, scaled, take


class Mamba:
    def __init__(self, module: Any, index: int, builder: Builder) -> None:
        # The gated norm spans a group's heads, so ranks that share a group each compute all of it.
        groups, copies = builder.shard.of_or_copy(module.n_groups, "Mamba groups")
        heads = scaled(groups, module.num_heads // module.n_groups)
        inner = module.intermediate_size
        size = module.ssm_state_size
        values = scaled(heads, module.head_dim)
        norm = builder.norm(module.norm)
        # These are this rank's channels of the convolution, which the Mamba-2 paper calls x, B and C.
        xbc = [values, scaled(groups, size, inner), scaled(groups, size, inner + module.n_groups * size)]
        least_dt, most_dt = map(float, module.time_step_limit)
        self.spec = MambaSpec(
            index=index,
            key_heads=len(groups),
            value_heads=len(heads),
            key_size=size,
            value_size=module.head_dim,
            conv_weight=take(module.conv1d.weight, xbc),
            conv_bias=None if module.conv1d.bias is None else take(module.conv1d.bias, xbc),
            a_log=take(module.A_log, [heads]),
            dt_bias=take(module.dt_bias, [heads]),
            norm=norm._replace(weight=take(norm.weight, [values])),
            skip=take(module.D, [heads]),
            dt_limits=(least_dt, most_dt),
        )
        # The input projection gives the gate, then the convolution's channels, then each head's time step.
        outputs = [values, *(scaled(each, 1, inner) for each in xbc), scaled(heads, 1, inner + module.conv_dim)]
        repeated = Repeated(range(sum(map(len, outputs))), copies)
        self._inputs = builder.fused(LinearShard(module.in_proj, outputs), repeated=repeated)
        own = builder.shard.of(inner, "Mamba features")
        self._output = builder.output(module.out_proj, own)
        # Those ranks divide the group's result among them for the output projection.
        self._own_columns = slice(own.start - values.start, own.stop - values.start) if copies > 1 else None
        self.kept_width = self._inputs.b.width + len(values)
        self.remade_width = 0
        # A backward pass holds the state at each chunk of tokens, and the gradient of that state.
        chunk_states = 2 * self.spec.matrix_floats // CHUNK_TOKENS
        self.working_width = self.kept_width + 2 * self.spec.conv_width + len(values) + chunk_states

    def __call__(self, x: Tensor, context: PassContext, residual: Tensor | None, rotation: Rotation) -> Tensor:
        assert context.recurrence
        mixed = context.recurrence(self._inputs(x, context), self.spec, self.spec.index < context.kept_scans)
        if self._own_columns:
            mixed = mixed[:, self._own_columns].contiguous()
        return self._output(mixed, context, residual)
