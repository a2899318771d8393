"""Kernels that turn the fused projection into rotated queries and cached keys and values, and their gradient.

One program takes one row.
"""

import triton
import triton.language as tl

from engine.worker.kernels.triton.launch import await_inputs, launch_next, launched_early, prefetch


@triton.jit
def _inverse_rms(heads: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(heads * heads, 1) / SHAPE.size + SHAPE.norm_eps)[:, None]


@triton.jit
def _through_norm(gradient: tl.tensor, heads: tl.tensor, inverse: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Returns the gradient of `heads`, given that of their product with `inverse`, which is their `_inverse_rms`."""
    unit = heads * inverse
    return (gradient - unit * (tl.sum(gradient * unit, 1) / SHAPE.size)[:, None]) * inverse


@triton.jit
def rotate_heads(
    x: tl.tensor,
    stride: tl.constexpr,
    gradient: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tuple:
    """Normalizes and rotates a row's heads. Given the result's `gradient`, returns that of the heads instead."""
    SIZE: tl.constexpr = SHAPE.size
    HALF: tl.constexpr = SHAPE.half
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    within = tl.arange(0, SHAPE.padded_size)
    partner = tl.where(within < HALF, within + HALF, tl.where(within < 2 * HALF, within - HALF, within))
    if HALF % 8 == 0:
        partner = tl.max_contiguous(tl.multiple_of(partner, 8), 8)
    inside = (heads < HEADS) & (within < SIZE)[None, :]
    cosines = tl.load(cos + within % HALF, within < 2 * HALF, 1.0)[None, :]
    sines = (tl.load(sin + within % HALF, within < 2 * HALF, 0.0) * tl.where(within < HALF, -1.0, 1.0))[None, :]
    values = tl.load(x + heads * stride + within[None, :], inside, 0.0).to(tl.float32)
    if weight is not None:
        scales = tl.load(weight + within, within < SIZE, 0.0).to(tl.float32)[None, :] + SHAPE.norm_offset
        inverse = _inverse_rms(values, SHAPE)
    if gradient is None:
        others = tl.load(x + heads * stride + partner[None, :], inside, 0.0).to(tl.float32)
        if weight is not None:
            values *= inverse * scales
            others *= inverse * (
                tl.load(weight + partner, within < SIZE, 0.0).to(tl.float32)[None, :] + SHAPE.norm_offset
            )
        result = values * cosines + others * sines
    else:
        result = tl.load(gradient + heads * SIZE + within[None, :], inside, 0.0).to(tl.float32) * cosines
        result -= tl.load(gradient + heads * SIZE + partner[None, :], inside, 0.0).to(tl.float32) * sines
        if weight is not None:
            result = _through_norm(result * scales, values, inverse, SHAPE)
    return result, heads, within[None, :], inside


@launched_early
@triton.jit
def forward(
    qkv: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_scales: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_slots: tl.tensor,
    page_stride: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Writes a row's rotated queries to `q`, and its key and value, if it has them, to their KV slot.

    `kv_slots` is a counted table with each row's page and its place in that page. The queries are divided by the keys'
    scale, so that the attention scores need not know of it.
    """
    launch_next()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(kv_slots):
        own = qkv + row * SHAPE.width
        cos = cos + row * SHAPE.half
        sin = sin + row * SHAPE.half
        slot = tl.load(kv_slots + 1 + 2 * row) * page_stride + tl.load(kv_slots + 2 + 2 * row) * SHAPE.kv_width
        prefetch(cos, 0, 1, SHAPE.half)
        prefetch(sin, 0, 1, SHAPE.half)
        if q_weight is not None:
            prefetch(q_weight, 0, 1, SHAPE.size)
            prefetch(k_weight, 0, 1, SHAPE.size)
        await_inputs()
        rotated, heads, within, inside = rotate_heads(own, SHAPE.q_stride, None, q_weight, cos, sin, SHAPE.heads, SHAPE)
        if query_scales is not None:
            rotated *= tl.load(query_scales + row)
        if SHAPE.width > SHAPE.heads * SHAPE.q_stride:
            own += SHAPE.heads * SHAPE.q_stride
            key, kv_heads, within, kv_inside = rotate_heads(
                own, SHAPE.size, None, k_weight, cos, sin, SHAPE.kv_heads, SHAPE
            )
            offsets = kv_heads * SHAPE.size + within
            value = tl.load(own + SHAPE.kv_width + offsets, kv_inside, 0.0).to(tl.float32)
            if SHAPE.normalizes_values:
                value *= _inverse_rms(value, SHAPE)
            tl.store(values + slot + offsets, value * value_scale, kv_inside)
            tl.store(keys + slot + offsets, key * key_scale, kv_inside)
        tl.store(q + (row * SHAPE.heads + heads) * SHAPE.size + within, rotated * (1 / key_scale), inside)
    await_inputs()


@launched_early
@triton.jit
def backward(
    qkv: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_scales: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_qkv: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Writes the gradients of a row's queries and keys to `d_qkv`, and takes that of its values through any norm.

    `d_q` and `d_k` belong to the scaled queries and keys, and were computed with the scaled values.
    """
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    own = row * SHAPE.width
    cos = cos + row * SHAPE.half
    sin = sin + row * SHAPE.half
    d_q = d_q + row * SHAPE.heads * SHAPE.size
    d_k = d_k + row * SHAPE.kv_width
    result, heads, within, inside = rotate_heads(qkv + own, SHAPE.q_stride, d_q, q_weight, cos, sin, SHAPE.heads, SHAPE)
    if query_scales is not None:
        result *= tl.load(query_scales + row)
    tl.store(d_qkv + own + heads * SHAPE.q_stride + within, result * (1 / (key_scale * value_scale)), inside)
    own += SHAPE.heads * SHAPE.q_stride
    result, heads, within, inside = rotate_heads(qkv + own, SHAPE.size, d_k, k_weight, cos, sin, SHAPE.kv_heads, SHAPE)
    tl.store(d_qkv + own + heads * SHAPE.size + within, result * (key_scale / value_scale), inside)
    if SHAPE.normalizes_values:
        offsets = own + SHAPE.kv_width + heads * SHAPE.size + within
        values = tl.load(qkv + offsets, inside, 0.0).to(tl.float32)
        d_values = tl.load(d_qkv + offsets, inside, 0.0).to(tl.float32)
        d_values = _through_norm(d_values, values, _inverse_rms(values, SHAPE), SHAPE)
        # Several warps may have to read an element that one of them overwrites.
        tl.debug_barrier()
        tl.store(d_qkv + offsets, d_values, inside)
