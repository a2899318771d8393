"""Fused kernels for several residual streams, which lie side by side in each row.

The streams are several times as wide as the model, so their traffic is what counts. Their norm is never written out:
its weights are folded into the first matmul, whose sum is split by stream and scaled afterwards, and the second matmul
gates and averages the streams in its epilogue. That split is the same for any number of rows, so no bit depends on it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from engine.worker.kernels import look_back
from engine.worker.kernels.autograd import Function
from engine.worker.kernels.base_weight import BaseWeight
from engine.worker.kernels.specs import NgramNorms, StreamMixerSpec
from engine.worker.kernels.triton.launch import await_inputs, launched_early
from engine.worker.kernels.triton.matmul import Blocks
from engine.worker.kernels.triton.sizes import SHARED_MEMORY_BYTES, cdiv, next_power_of_2

_LEAST_PRODUCT = tl.constexpr(look_back.LEAST_GATE_PRODUCT)
# Up to so many rows, narrow blocks spread the weights over the whole GPU.
_FEW_ROWS = 128
_PROJECTION_BLOCKS = Blocks(64, 16, 128, 4, 4), Blocks(64, 64, 128, 4, 4), Blocks(128, 128, 64, 8, 4)
# These are small enough for several to share a multiprocessor, so that one's gating overlaps another's matmul.
_MIXING_BLOCKS = Blocks(64, 16, 64, 4, 4), Blocks(64, 32, 64, 4, 3), Blocks(64, 32, 64, 4, 2)
_SOME_ROWS = 1024


class StreamShape(NamedTuple):
    """The sizes that the kernels are compiled for."""

    streams: int
    size: int
    rank: int
    # The first matmul has this many outputs: `rank` for the gates, any gains, and padding.
    outputs: int
    norm_eps: float
    norm_offset: float


@launched_early
@triton.jit(do_not_specialize=["count"])
def _project(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes each stream's term of a matmul to `out`, which is float32 [rows, streams, OUTPUTS]."""
    await_inputs()
    BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    WIDTH: tl.constexpr = SHAPE.streams * SHAPE.size
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    stream, steps = tl.program_id(1), tl.arange(0, STEP)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, SHAPE.size, STEP):
        inputs, exists = stream * SHAPE.size + at + steps, at + steps < SHAPE.size
        left = tl.load(x + rows * WIDTH + inputs[None, :], (rows < count) & exists[None, :], 0.0)
        offsets = columns * WIDTH + inputs[:, None] if INPUTS_LAST else inputs[:, None] * OUTPUTS + columns
        total = tl.dot(left, tl.load(weights + offsets, (columns < OUTPUTS) & exists[:, None], 0.0), total)
    tl.store(out + (rows * SHAPE.streams + stream) * OUTPUTS + columns, total, (rows < count) & (columns < OUTPUTS))


@launched_early
@triton.jit
def _activate(
    x: tl.tensor,
    terms: tl.tensor,
    inverses: tl.tensor,
    logits: tl.tensor,
    low: tl.tensor,
    gains: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Finishes a row's norm and first matmul, and writes the second matmul's input and the gains."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    within = tl.arange(0, triton.next_power_of_2(SHAPE.size))
    columns = tl.arange(0, triton.next_power_of_2(SHAPE.outputs))
    streams = tl.arange(0, triton.next_power_of_2(SHAPE.streams))
    own, real = (row * SHAPE.streams + streams)[:, None], (streams < SHAPE.streams)[:, None]
    values = tl.load(x + own * SHAPE.size + within[None, :], real & (within < SHAPE.size)[None, :], 0.0).to(tl.float32)
    own_terms = tl.load(terms + own * SHAPE.outputs + columns[None, :], real & (columns < SHAPE.outputs)[None, :], 0.0)
    inverse = tl.rsqrt(tl.sum(values * values, 1) / SHAPE.size + SHAPE.norm_eps)[:, None]
    tl.store(inverses + own, inverse, real)
    total = tl.sum(own_terms * inverse, 0) / SHAPE.streams
    gate = tl.sigmoid(total)
    tl.store(logits + row * SHAPE.outputs + columns, total, columns < SHAPE.outputs)
    tl.store(low + row * SHAPE.rank + columns, total * gate, columns < SHAPE.rank)
    is_gain = (columns >= SHAPE.rank) & (columns < SHAPE.rank + SHAPE.streams)
    tl.store(gains + row * SHAPE.streams + columns - SHAPE.rank, 2 * gate, is_gain)


@launched_early
@triton.jit
def _activate_backward(
    terms: tl.tensor, d_gains: tl.tensor, logits: tl.tensor, d_logits: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Writes the gradient of a row's first matmul, given each stream's term of the gradient of `low`."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(SHAPE.outputs))
    total = tl.load(logits + row * SHAPE.outputs + columns, columns < SHAPE.outputs, 0.0)
    gate = tl.sigmoid(total)
    result = tl.zeros_like(total)
    for stream in tl.static_range(tl.constexpr(SHAPE.streams)):
        result += tl.load(terms + (row * SHAPE.streams + stream) * SHAPE.rank + columns, columns < SHAPE.rank, 0.0)
    result *= gate * (1 + total * (1 - gate))
    if d_gains is not None:
        is_gain = (columns >= SHAPE.rank) & (columns < SHAPE.rank + SHAPE.streams)
        result += tl.load(d_gains + row * SHAPE.streams + columns - SHAPE.rank, is_gain, 0.0) * 2 * gate * (1 - gate)
    tl.store(d_logits + row * SHAPE.outputs + columns, result / SHAPE.streams, columns < SHAPE.outputs)


@launched_early
@triton.jit(do_not_specialize=["count"])
def _mix(
    x: tl.tensor,
    inverses: tl.tensor,
    norm_weight: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    mixed: tl.tensor,
    d_gate_logits: tl.tensor,
    d_units: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes a block of `mixed`, the mean of the gated streams.

    Given the last two tensors, it takes `mixed` for that mean's gradient, and writes the gradients of the second matmul
    and of the streams at unit size.
    """
    await_inputs()
    STREAMS: tl.constexpr = SHAPE.streams
    BLOCKS: tl.constexpr = (SHAPE.size + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, inside = rows < count, columns < SHAPE.size
    totals: tl.tuple = ()
    for _ in tl.static_range(STREAMS):
        totals += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    for at in range(0, SHAPE.rank, STEP):
        steps = at + tl.arange(0, STEP)
        left = tl.load(low + rows * SHAPE.rank + steps[None, :], real & (steps < SHAPE.rank)[None, :], 0.0)
        updated: tl.tuple = ()
        for stream in tl.static_range(STREAMS):
            right = up + (stream * SHAPE.size + columns) * SHAPE.rank + steps[:, None]
            updated += (tl.dot(left, tl.load(right, inside & (steps < SHAPE.rank)[:, None], 0.0), totals[stream]),)
        totals = updated
    if d_units is None:
        result = tl.zeros((ROWS, COLUMNS), tl.float32)
    else:
        d_mean = tl.load(mixed + rows * SHAPE.size + columns, real & inside, 0.0).to(tl.float32) / STREAMS
    for stream in tl.static_range(STREAMS):
        offsets = (rows * STREAMS + stream) * SHAPE.size + columns
        units = tl.load(x + offsets, real & inside, 0.0).to(tl.float32)
        units *= tl.load(inverses + rows * STREAMS + stream, real, 0.0)
        gates = tl.sigmoid(totals[stream])
        scales = tl.load(norm_weight + stream * SHAPE.size + columns, inside, 0.0).to(tl.float32) + SHAPE.norm_offset
        if d_units is None:
            result = tl.fma(gates * scales, units, result)
        else:
            d_unit = d_mean * gates * scales
            tl.store(d_units + offsets, d_unit, real & inside)
            tl.store(d_gate_logits + offsets, d_unit * units * (1 - gates), real & inside)
    if d_units is None:
        tl.store(mixed + rows * SHAPE.size + columns, result / STREAMS, real & inside)


@triton.jit
def _load(x: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Returns one of the consecutive vectors of a tensor, in float32."""
    within = tl.arange(0, triton.next_power_of_2(SIZE))
    return tl.load(x + index * SIZE + within, within < SIZE, 0.0).to(tl.float32)


@triton.jit
def _store(x: tl.tensor, index: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    within = tl.arange(0, triton.next_power_of_2(SIZE))
    tl.store(x + index * SIZE + within, values, within < SIZE)


@triton.jit
def _to_unit(values: tl.tensor, SIZE: tl.constexpr, EPS: tl.constexpr) -> tuple:
    inverse = tl.rsqrt(tl.sum(values * values) / SIZE + EPS)
    return values * inverse, inverse


@triton.jit
def _through_norm(d_unit: tl.tensor, unit: tl.tensor, inverse: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (d_unit - unit * (tl.sum(d_unit * unit) / SIZE)) * inverse


@launched_early
@triton.jit
def _norm_backward(
    x: tl.tensor,
    inverses: tl.tensor,
    through_gates: tl.tensor,
    d_units: tl.tensor,
    d_residual: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Overwrites one stream of one row of `d_units` with the gradient of `x`."""
    await_inputs()
    own = tl.program_id(0).to(tl.int64)
    inverse = tl.load(inverses + own)
    d_unit = _load(d_units, own, SIZE) + _load(through_gates, own, SIZE)
    added = 0.0 if d_residual is None else _load(d_residual, own, SIZE)
    _store(d_units, own, _through_norm(d_unit, _load(x, own, SIZE) * inverse, inverse, SIZE) + added, SIZE)


@launched_early
@triton.jit
def _add_to_streams(
    x: tl.tensor, y: tl.tensor, gains: tl.tensor, out: tl.tensor, STREAMS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    await_inputs()
    own = tl.program_id(0).to(tl.int64)
    _store(out, own, tl.fma(_load(y, own // STREAMS, SIZE), tl.load(gains + own), _load(x, own, SIZE)), SIZE)


@launched_early
@triton.jit
def _add_to_streams_backward(
    d_out: tl.tensor,
    y: tl.tensor,
    gains: tl.tensor,
    dy: tl.tensor,
    d_gains: tl.tensor,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    added = _load(y, row, SIZE)
    total = tl.zeros_like(added)
    for stream in tl.static_range(STREAMS):
        gradient = _load(d_out, row * STREAMS + stream, SIZE)
        total += gradient * tl.load(gains + row * STREAMS + stream)
        tl.store(d_gains + row * STREAMS + stream, tl.sum(gradient * added))
    _store(dy, row, total, SIZE)


@triton.jit
def _gate_ngrams(
    x: tl.tensor,
    keys: tl.tensor,
    value: tl.tensor,
    norm_weights: tl.tuple,
    out: tl.tensor,
    normed: tl.tensor,
    dx: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """Gates the value for one stream of one row. Given `dx`, it takes `out` and `normed` for their gradients."""
    own = tl.program_id(0).to(tl.int64)
    stream = own % STREAMS
    residual, values = _load(x, own, SIZE), _load(value, own // STREAMS, SIZE)
    query, query_inverse = _to_unit(residual, SIZE, EPS)
    key, key_inverse = _to_unit(_load(keys, own, SIZE), SIZE, EPS)
    scales = (_load(norm_weights[0], stream, SIZE) + OFFSET) * (_load(norm_weights[1], stream, SIZE) + OFFSET)
    product = tl.sum(query * key * scales) * SIZE**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(product), _LEAST_PRODUCT))
    gate = tl.sigmoid(tl.where(product > 0, root, tl.where(product < 0, -root, product)))
    unit, inverse = _to_unit(gate * values, SIZE, EPS)
    output_scales = _load(norm_weights[2], stream, SIZE) + OFFSET
    if dx is None:
        _store(out, own, residual + gate * values, SIZE)
        _store(normed, own, unit * output_scales, SIZE)
    else:
        d_out = _load(out, own, SIZE)
        d_gated = d_out + _through_norm(_load(normed, own, SIZE) * output_scales, unit, inverse, SIZE)
        d_product = tl.sum(d_gated * values) * gate * (1 - gate) / (2 * root) * SIZE**-0.5
        scales *= tl.where(tl.abs(product) < _LEAST_PRODUCT, 0.0, d_product)
        _store(dx, own, d_out + _through_norm(key * scales, query, query_inverse, SIZE), SIZE)
        if d_keys is not None:
            _store(d_keys, own, _through_norm(query * scales, key, key_inverse, SIZE), SIZE)
            _store(d_values, own, d_gated * gate, SIZE)


class FusedStreamMixer:
    """Implements `StreamMixer`. It keeps a copy of the first matmul's weights, with the norm's folded in."""

    def __init__(self, spec: StreamMixerSpec, base_weight: Callable[[Tensor], BaseWeight]) -> None:
        self._spec = spec
        rank, width = spec.down.shape
        joined = spec.down if spec.gains is None else torch.cat([spec.down, spec.gains])
        outputs = cdiv(rank + spec.streams, 16) * 16
        folded = (joined * (spec.norm.weight.float() + spec.norm.offset)).to(joined.dtype)
        self._down = functional.pad(folded, (0, 0, 0, outputs - len(joined)))
        self._down_weight = base_weight(self._down)
        self._shape = StreamShape(spec.streams, width // spec.streams, rank, outputs, spec.norm.eps, spec.norm.offset)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if torch.is_grad_enabled():
            return _Mix.apply(x, self)  # type: ignore[no-any-return]
        mean, gains, *_ = self.forward(x)
        return mean, gains, x

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns the mean and the gains, followed by what `backward` needs."""
        shape, rows = self._shape, len(x)
        inverses, gains, logits = (
            x.new_empty(rows, width, dtype=torch.float32) for width in (shape.streams, shape.streams, shape.outputs)
        )
        low, mixed = x.new_empty(rows, shape.rank), x.new_empty(rows, shape.size)
        _activate[(rows,)](
            x=x,
            terms=self._project(x, self._down),
            inverses=inverses,
            logits=logits,
            low=low,
            gains=gains,
            SHAPE=shape,
            enable_fp_fusion=False,
        )
        self._mix(x, inverses, low, mixed, None, None)
        return mixed, gains, inverses, logits, low

    def backward(
        self, saved: tuple[Tensor, ...], d_mixed: Tensor, d_gains: Tensor | None, d_residual: Tensor | None
    ) -> Tensor:
        x, inverses, logits, low = saved
        d_gate_logits, d_units = torch.empty_like(x), torch.empty_like(x)
        self._mix(x, inverses, low, d_mixed, d_gate_logits, d_units)
        terms = self._project(d_gate_logits, self._spec.up.T)
        del d_gate_logits
        d_logits = torch.empty_like(logits, dtype=x.dtype)
        _activate_backward[(len(x),)](terms=terms, d_gains=d_gains, logits=logits, d_logits=d_logits, SHAPE=self._shape)
        _norm_backward[(inverses.numel(),)](
            x=x,
            inverses=inverses,
            through_gates=self._down_weight.transposed_matmul(d_logits),
            d_units=d_units,
            d_residual=d_residual,
            SIZE=self._shape.size,
        )
        return d_units

    def _project(self, x: Tensor, weights: Tensor) -> Tensor:
        """Returns each stream's term of `x @ weights.T`."""
        outputs, streams = len(weights), self._shape.streams
        blocks = _blocks_for(len(x), _PROJECTION_BLOCKS)
        stage_bytes = (blocks.rows + blocks.columns) * blocks.step * x.itemsize
        out = x.new_empty(len(x), streams, outputs, dtype=torch.float32)
        _project[cdiv(len(x), blocks.rows) * cdiv(outputs, blocks.columns), streams](
            x=x,
            weights=weights,
            out=out,
            count=len(x),
            SHAPE=self._shape,
            OUTPUTS=outputs,
            INPUTS_LAST=weights.stride(1) == 1,
            ROWS=blocks.rows,
            COLUMNS=blocks.columns,
            STEP=blocks.step,
            num_warps=blocks.warps,
            num_stages=min(blocks.stages, SHARED_MEMORY_BYTES // stage_bytes),
        )
        return out

    def _mix(
        self,
        x: Tensor,
        inverses: Tensor,
        low: Tensor,
        mixed: Tensor,
        d_gate_logits: Tensor | None,
        d_units: Tensor | None,
    ) -> None:
        blocks = _blocks_for(len(x), _MIXING_BLOCKS)
        _mix[(cdiv(len(x), blocks.rows) * cdiv(self._shape.size, blocks.columns),)](
            x=x,
            inverses=inverses,
            norm_weight=self._spec.norm.weight,
            low=low,
            up=self._spec.up,
            mixed=mixed,
            d_gate_logits=d_gate_logits,
            d_units=d_units,
            count=len(x),
            SHAPE=self._shape,
            ROWS=blocks.rows,
            COLUMNS=blocks.columns,
            STEP=blocks.step,
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            enable_fp_fusion=False,
        )


def _blocks_for(rows: int, choices: tuple[Blocks, Blocks, Blocks]) -> Blocks:
    return choices[(rows > _FEW_ROWS) + (rows > _SOME_ROWS)]


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


class _Mix(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mixer: FusedStreamMixer) -> tuple[Tensor, Tensor, Tensor]:
        mixed, gains, *saved = mixer.forward(x)
        ctx.mixer = mixer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, *saved)
        return mixed, gains, x

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None]:
        return ctx.mixer.backward(ctx.saved_tensors, *map(_contiguous, gradients)), None


class AddToStreams(Function):
    """Implements `Kernels.add_to_streams`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, gains: Tensor) -> Tensor:
        ctx.save_for_backward(y, gains)
        out = torch.empty_like(x)
        _add_to_streams[(gains.numel(),)](x=x, y=y, gains=gains, out=out, STREAMS=gains.shape[1], SIZE=y.shape[1])
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y, gains = ctx.saved_tensors
        d_out, dy, d_gains = d_out.contiguous(), torch.empty_like(y), torch.empty_like(gains)
        _add_to_streams_backward[(len(y),)](
            d_out=d_out, y=y, gains=gains, dy=dy, d_gains=d_gains, STREAMS=gains.shape[1], SIZE=y.shape[1]
        )
        return d_out, dy, d_gains


class GateNgrams(Function):
    """Implements `Kernels.gate_ngrams`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Tensor, value: Tensor, norms: NgramNorms) -> tuple[Tensor, Tensor]:
        ctx.norms = norms
        ctx.save_for_backward(x, keys, value)
        out, normed = torch.empty_like(x), torch.empty_like(x)
        _launch_gate(x, keys, value, norms, out=out, normed=normed, dx=None, d_keys=None, d_values=None)
        return out, normed

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        x, keys, value = ctx.saved_tensors
        # The keys and the value need gradients only if an adapter changes them.
        d_keys, d_values = (torch.empty_like(keys) if ctx.needs_input_grad[1] else None for _ in range(2))
        dx = torch.empty_like(x)
        given = {"out": d_out.contiguous(), "normed": d_normed.contiguous()}
        _launch_gate(x, keys, value, ctx.norms, dx=dx, d_keys=d_keys, d_values=d_values, **given)
        d_value = None if d_values is None else sum(d_values.split(value.shape[1], 1))
        return dx, d_keys, d_value, None  # type: ignore[return-value]


def _launch_gate(x: Tensor, keys: Tensor, value: Tensor, norms: NgramNorms, **tensors: Tensor | None) -> None:
    size = value.shape[1]
    _gate_ngrams[(x.numel() // size,)](
        x=x,
        keys=keys,
        value=value,
        norm_weights=(norms.query.weight, norms.key.weight, norms.output.weight),
        STREAMS=x.shape[1] // size,
        SIZE=size,
        EPS=norms.query.eps,
        OFFSET=norms.query.offset,
        num_warps=max(1, min(next_power_of_2(size) // 256, 16)),
        enable_fp_fusion=False,
        **tensors,
    )
