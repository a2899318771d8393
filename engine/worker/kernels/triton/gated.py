"""The inside of a gated MLP, with the LoRA products on either side of it folded in.

Tiles and slices are as in `lora_products`. The slices are three: gate's B, up's B and the down projection's A.
"""

import triton
import triton.language as tl

from engine.worker.kernels.triton.lora_products import ROWS, find_matrix, read_tile, scale_of, update


@triton.jit
def _activation(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tuple:
    """The result, and its derivatives by `gate` and by `up`."""
    if KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        d_share = tl.exp(-0.5 * gate * gate) * 0.3989422804014327
    elif KIND == "gelu_tanh":
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
        d_share = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    else:
        if KIND == "clamped_swiglu":
            gate_is_free, up_is_free = gate <= LIMIT, tl.abs(up) <= LIMIT
            # Not `minimum`, which would hide a NaN.
            gate, up = (
                tl.where(gate > LIMIT, LIMIT, gate),
                tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1,
            )
        share = tl.sigmoid(gate * ALPHA)
        d_share = share * (1 - share) * ALPHA
    by_gate, by_up = (share + gate * d_share) * up, gate * share
    if KIND == "clamped_swiglu":
        by_gate, by_up = tl.where(gate_is_free, by_gate, 0.0), tl.where(up_is_free, by_up, 0.0)
    return gate * share * up, by_gate, by_up


@triton.jit(do_not_specialize=["field"])
def activate(
    gate_up: tl.tensor,
    hidden: tl.tensor,
    row_scales: tl.tensor,
    inner: tl.tensor,
    d_down_hidden: tl.tensor,
    d_gate_up: tl.tensor,
    d_row_scales: tl.tensor,
    width: tl.tensor,
    ranks_stride: tl.tensor,
    tiles: tl.tensor,
    adapters: tl.tensor,
    field: tl.tensor,
    slices: tl.tensor,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALIGN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Grid: (width / COLUMNS, any number). Writes `inner`; or, given `d_gate_up`, reads its gradient from there.

    `d_gate_up` has gate and up side by side, and `d_row_scales` has a term for each block of columns.
    """
    dtype: tl.constexpr = gate_up.dtype.element_ty
    columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = columns < width
    for index in range(tl.program_id(1), tl.load(tiles).to(tl.int32), tl.num_programs(1)):
        rows, real, rank, address, expert = read_tile(tiles, index, adapters, field)
        if INTERLEAVED:
            both = (tl.program_id(0) * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS))[None, :]
            pairs = tl.load(gate_up + rows * 2 * width + both, real & (both < 2 * width), 0.0)
            base_gate, base_up = tl.split(tl.reshape(pairs, (ROWS, COLUMNS, 2)))
        else:
            base_gate = tl.load(gate_up + rows * 2 * width + columns, real & inside, 0.0)
            base_up = tl.load(gate_up + rows * 2 * width + width + columns, real & inside, 0.0)
        if d_gate_up is not None:
            base_d_inner = tl.load(inner + rows * width + columns, real & inside, 0.0)
        zeros, own = tl.zeros((ROWS, COLUMNS), tl.float32), hidden + rows * 2 * ranks_stride
        matrix, stride = find_matrix(slices, address, rank, expert, dtype, ALIGN)
        gate = update(own, real, matrix + columns, stride, inside, rank, zeros)
        matrix, stride = find_matrix(slices + 7, address, rank, expert, dtype, ALIGN)
        up = update(own + ranks_stride, real, matrix + columns, stride, inside, rank, zeros)
        scale = scale_of(rank, True)
        gate, up = gate * scale + base_gate.to(tl.float32), up * scale + base_up.to(tl.float32)
        value, by_gate, by_up = _activation(gate, up, KIND, ALPHA, LIMIT)
        row_scale = 1.0 if row_scales is None else tl.load(row_scales + rows, real, 0.0)
        if d_gate_up is None:
            tl.store(inner + rows * width + columns, value * row_scale, real & inside)
        else:
            matrix, stride = find_matrix(slices + 14, address, rank, expert, dtype, ALIGN)
            d_inner = update(d_down_hidden + rows * ranks_stride, real, matrix + columns, stride, inside, rank, zeros)
            d_inner += base_d_inner.to(tl.float32)
            if row_scales is not None:
                term = tl.sum(d_inner * value, 1)[:, None]
                tl.store(d_row_scales + rows * tl.num_programs(0) + tl.program_id(0), term, real)
            d_inner *= row_scale
            tl.store(d_gate_up + rows * 2 * width + columns, d_inner * by_gate, real & inside)
            tl.store(d_gate_up + rows * 2 * width + width + columns, d_inner * by_up, real & inside)
