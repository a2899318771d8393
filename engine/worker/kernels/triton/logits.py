"""Kernels over rows of logits, which make no float32 copy of them and sort nothing."""

import triton
import triton.language as tl

from engine.worker.kernels import interface
from engine.worker.kernels.triton.launch import await_inputs, launched_early

COLDEST = tl.constexpr(interface.COLDEST)
LOWEST = tl.constexpr(-1e30)  # a maximum that, unlike -inf, can be subtracted from itself


@triton.jit
def _block(row: tl.tensor, at: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    tokens = at + tl.arange(0, BLOCK)
    return tl.load(row + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)


@launched_early
@triton.jit
def logsumexp(logits: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Grid: (rows,)."""
    await_inputs()
    row = logits + tl.program_id(0).to(tl.int64) * VOCABULARY
    maxima, sums = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for at in range(0, VOCABULARY, 4 * BLOCK):  # four at once, to rescale less often
        a, b = _block(row, at, VOCABULARY, BLOCK), _block(row, at + BLOCK, VOCABULARY, BLOCK)
        c, d = _block(row, at + 2 * BLOCK, VOCABULARY, BLOCK), _block(row, at + 3 * BLOCK, VOCABULARY, BLOCK)
        new = tl.maximum(maxima, tl.maximum(tl.maximum(a, b), tl.maximum(c, d)))
        sums = sums * tl.exp(maxima - new) + tl.exp(a - new) + tl.exp(b - new) + tl.exp(c - new) + tl.exp(d - new)
        maxima = new
    row_max = tl.max(maxima)
    tl.store(out + tl.program_id(0), row_max + tl.log(tl.sum(sums * tl.exp(maxima - row_max))))


@triton.jit
def gradient(
    logits: tl.tensor,
    logsumexps: tl.tensor,
    row_starts: tl.tensor,
    targets: tl.tensor,
    d_logprobs: tl.tensor,
    SOFTCAP: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (rows, vocabulary / BLOCK)."""
    row, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = logits + row.to(tl.int64) * VOCABULARY + tokens
    values = tl.load(cells, tokens < VOCABULARY, 0.0).to(tl.float32)
    direct, total = tl.zeros((BLOCK,), tl.float32), 0.0
    for target in range(tl.load(row_starts + row).to(tl.int32), tl.load(row_starts + row + 1).to(tl.int32)):
        d_logprob = tl.load(d_logprobs + target)
        direct += tl.where(tokens == tl.load(targets + target).to(tl.int32), d_logprob, 0.0)
        total += d_logprob
    result = direct - total * tl.exp(values - tl.load(logsumexps + row))
    if SOFTCAP > 0:
        result *= 1 - (values / SOFTCAP) * (values / SOFTCAP)
    tl.store(cells, result, tokens < VOCABULARY)


@triton.jit
def _mass_from(
    row: tl.tensor,
    least: tl.tensor,
    row_max: tl.tensor,
    coldness: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Of the tokens whose logit is at least `least`. At a `coldness` of 0 that is their number."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for at in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
        values = _block(row, at, VOCABULARY, BLOCK)
        sums += tl.where(values >= least, tl.exp2((values - row_max) * coldness), 0.0)
    return tl.sum(sums)


@triton.jit
def _float_of(key: tl.tensor) -> tl.tensor:
    """Maps the integers below 2^32 to the floats, in order."""
    return tl.where(key >= 0x80000000, key - 0x80000000, -1 - key).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _bisect(
    row: tl.tensor,
    wanted: tl.tensor,
    row_max: tl.tensor,
    coldness: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The greatest threshold that keeps the `wanted` mass, found one bit at a time."""
    key, bit = tl.zeros((), tl.int64), tl.full((), 0x80000000, tl.int64)
    for _ in range(row.dtype.element_ty.primitive_bitwidth):
        is_enough = _mass_from(row, _float_of(key + bit), row_max, coldness, VOCABULARY, BLOCK) >= wanted
        key, bit = tl.where(is_enough, key + bit, key), bit >> 1
    return tl.maximum(_float_of(key), LOWEST)


@triton.jit
def thresholds(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (rows,)."""
    index = tl.program_id(0)
    row, temperature = logits + index.to(tl.int64) * VOCABULARY, tl.maximum(tl.load(temperatures + index), COLDEST)
    top_k, top_p, coldness = tl.load(top_ks + index), tl.load(top_ps + index), 1.4426950408889634 / temperature
    maxima = tl.full((BLOCK,), LOWEST, tl.float32)
    for at in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
        maxima = tl.maximum(maxima, _block(row, at, VOCABULARY, BLOCK))
    row_max, least = tl.max(maxima), tl.full((), LOWEST, tl.float32)
    if (top_k > 0) & (top_k < VOCABULARY):
        least = _bisect(row, top_k, row_max, 0.0, VOCABULARY, BLOCK)
    if top_p < 1:
        wanted = tl.maximum(top_p * _mass_from(row, least, row_max, coldness, VOCABULARY, BLOCK), 1.0)
        least = tl.maximum(least, _bisect(row, wanted, row_max, coldness, VOCABULARY, BLOCK))
    min_p = tl.load(min_ps + index)
    if min_p > 0:
        least = tl.maximum(least, row_max + temperature * tl.log(min_p))
    tl.store(out + index, tl.minimum(least, row_max))


@launched_early
@triton.jit
def soft_maxima(
    logits: tl.tensor,
    temperatures: tl.tensor,
    least: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Grid: (rows, blocks / BLOCKS)."""
    await_inputs()
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(logits + row * VOCABULARY + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)
    values = tl.where(values < tl.load(least + row), float("-inf"), values)
    temperature, maxima = tl.load(temperatures + row), tl.max(values, 1)
    sums = tl.sum(tl.exp((values - tl.maximum(maxima, LOWEST)[:, None]) * (1 / tl.maximum(temperature, COLDEST))), 1)
    count = tl.cdiv(VOCABULARY, BLOCK)
    tl.store(out + row * count + blocks, maxima + temperature * tl.log(tl.maximum(sums, 1.0)), blocks < count)


@launched_early
@triton.jit(do_not_specialize_on_alignment=["noise"])
def choose(
    logits: tl.tensor,
    maxima: tl.tensor,
    least: tl.tensor,
    noise: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (rows,). Whatever NaNs do to the order, the result is a token of the vocabulary."""
    await_inputs()
    count: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(count))
    own_noise = noise + row * (BLOCK + count)
    by_block = tl.load(maxima + row * count + blocks, blocks < count, float("-inf"))
    first = tl.argmax(by_block + tl.load(own_noise + BLOCK + blocks, blocks < count, 0.0), 0) * BLOCK
    values = _block(logits + row * VOCABULARY, first, VOCABULARY, BLOCK)
    scores = tl.where(values >= tl.load(least + row), values + tl.load(own_noise + tl.arange(0, BLOCK)), float("-inf"))
    tl.store(out + row, tl.minimum(first + tl.argmax(scores, 0), VOCABULARY - 1))
