"""Kernels over rows of logits, which make no float32 copy of them and sort nothing."""

import triton
import triton.language as tl

from engine.worker.kernels import interface
from engine.worker.kernels.triton.launch import await_inputs, launched_early

MIN_TEMPERATURE = tl.constexpr(interface.MIN_TEMPERATURE)
MASKED_LOGIT = tl.constexpr(interface.MASKED_LOGIT)
# This is the initial maximum. Unlike -inf, it can be subtracted from itself.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def _block(row: tl.tensor, at: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    tokens = at + tl.arange(0, BLOCK)
    return tl.load(row + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)


@launched_early
@triton.jit
def soft_cap(logits: tl.tensor, CAP: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Implements `Kernels.soft_cap` on a grid of (rows, vocabulary / BLOCK)."""
    await_inputs()
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + tl.program_id(0).to(tl.int64) * VOCABULARY + tokens
    values = tl.load(pointers, tokens < VOCABULARY, 0.0).to(tl.float32)
    tl.store(pointers, (2 * tl.sigmoid(values * (2 / CAP)) - 1) * CAP, tokens < VOCABULARY)


@launched_early
@triton.jit
def block_sums(logits: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Writes each block's maximum, and its sum of exponentials relative to that. The grid is (rows, blocks)."""
    await_inputs()
    count: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    row = tl.program_id(0).to(tl.int64)
    values = _block(logits + row * VOCABULARY, tl.program_id(1) * BLOCK, VOCABULARY, BLOCK)
    maximum = tl.maximum(tl.max(values), LOWEST)
    own = out + row * 2 * count + tl.program_id(1)
    tl.store(own, maximum)
    tl.store(own + count, tl.sum(tl.exp(values - maximum)))


@launched_early
@triton.jit
def logsumexp(sums: tl.tensor, out: tl.tensor, BLOCKS: tl.constexpr) -> None:
    """Finishes `Kernels.logsumexp` from the results of `block_sums`, on a grid of (rows,)."""
    await_inputs()
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    own = sums + tl.program_id(0).to(tl.int64) * 2 * BLOCKS + blocks
    maxima = tl.load(own, blocks < BLOCKS, LOWEST)
    row_max = tl.max(maxima)
    total = tl.sum(tl.load(own + BLOCKS, blocks < BLOCKS, 0.0) * tl.exp(maxima - row_max))
    tl.store(out + tl.program_id(0), row_max + tl.log(total))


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
    """Implements `Kernels.logit_gradient` on a grid of (rows, vocabulary / BLOCK)."""
    row = tl.program_id(0)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + row.to(tl.int64) * VOCABULARY + tokens
    values = tl.load(pointers, tokens < VOCABULARY, 0.0).to(tl.float32)
    direct = tl.zeros((BLOCK,), tl.float32)
    total = 0.0
    for target in range(tl.load(row_starts + row).to(tl.int32), tl.load(row_starts + row + 1).to(tl.int32)):
        d_logprob = tl.load(d_logprobs + target)
        direct += tl.where(tokens == tl.load(targets + target).to(tl.int32), d_logprob, 0.0)
        total += d_logprob
    result = direct - total * tl.exp(values - tl.load(logsumexps + row))
    if SOFTCAP > 0:
        result *= 1 - (values / SOFTCAP) * (values / SOFTCAP)
    tl.store(pointers, result, tokens < VOCABULARY)


@triton.jit
def _masked(values: tl.tensor, tokens: tl.tensor, mask: tl.tensor, inside: tl.tensor) -> tl.tensor:
    is_allowed = (tl.load(mask + (tokens >> 5), inside, 0) >> (tokens & 31)) & 1
    return tl.where(is_allowed != 0, values, MASKED_LOGIT)


@triton.jit
def _adjusted(
    row: tl.tensor, mask: tl.tensor, adjustments: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr
) -> tuple:
    """Returns the tokens of a block of adjustments, their masked float32 scores, and which of them exist."""
    indices = first + tl.arange(0, BLOCK)
    inside = indices < end
    entries = adjustments + indices * 4
    tokens = tl.load(entries, inside, 0.0).to(tl.int32)
    biased = tl.load(row + tokens, inside, 0.0).to(tl.float32) + tl.load(entries + 1, inside, 0.0)
    repetition = tl.load(entries + 2, inside, 1.0)
    scores = tl.where(biased > 0, tl.div_rn(biased, repetition), biased * repetition) - tl.load(
        entries + 3, inside, 0.0
    )
    return tokens, _masked(scores, tokens, mask, inside), inside


@triton.jit
def process(
    logits: tl.tensor,
    rows: tl.tensor,
    adjustments: tl.tensor,
    masks: tl.tensor,
    out: tl.tensor,
    MASK_WORDS: tl.constexpr,
    ADJUSTMENTS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Implements `Kernels.process_logits` on a grid of (rows,).

    An adjusted score is rounded only after the row's maximum has been subtracted, so it is computed twice: for that
    maximum, and to be stored. The barriers order the writes of different threads to one token.
    """
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * VOCABULARY
    own = out + index * VOCABULARY
    mask_index = tl.load(rows + index * 4)
    within = tl.arange(0, BLOCK)
    if mask_index < 0:
        for copied in range(0, VOCABULARY, BLOCK):
            tl.store(own + copied + within, _block(row, copied, VOCABULARY, BLOCK), copied + within < VOCABULARY)
    else:
        mask = masks + mask_index * MASK_WORDS
        start = tl.load(rows + index * 4 + 1)
        end = tl.load(rows + index * 4 + 2)
        for at in range(0, VOCABULARY, BLOCK):
            values = _masked(_block(row, at, VOCABULARY, BLOCK), at + within, mask, at + within < VOCABULARY)
            tl.store(own + at + within, values, at + within < VOCABULARY)
        tl.debug_barrier()
        adjusted_maxima = tl.full((ADJUSTMENTS,), LOWEST, tl.float32)
        for first in range(start, end, ADJUSTMENTS):
            tokens, scores, inside = _adjusted(row, mask, adjustments, first, end, ADJUSTMENTS)
            adjusted_maxima = tl.maximum(adjusted_maxima, scores)
            tl.store(own + tokens, tl.full((ADJUSTMENTS,), MASKED_LOGIT, tl.float32), inside)
        tl.debug_barrier()
        maxima = tl.full((BLOCK,), LOWEST, tl.float32)
        for searched in range(0, VOCABULARY, BLOCK):
            maxima = tl.maximum(maxima, _block(own, searched, VOCABULARY, BLOCK))
        row_max = tl.maximum(tl.max(maxima), tl.max(adjusted_maxima))
        for shifted in range(0, VOCABULARY, BLOCK):
            lowered = _block(own, shifted, VOCABULARY, BLOCK) - row_max
            tl.store(own + shifted + within, lowered, shifted + within < VOCABULARY)
        tl.debug_barrier()
        for again in range(start, end, ADJUSTMENTS):
            adjusted_tokens, adjusted_scores, exists = _adjusted(row, mask, adjustments, again, end, ADJUSTMENTS)
            tl.store(own + adjusted_tokens, adjusted_scores - row_max, exists)


@triton.jit
def _drop_cut(values: tl.tensor, tokens: tl.tensor, least: tl.tensor, last_token: tl.tensor) -> tl.tensor:
    """Returns the logits of these tokens, with minus infinity for those that their row does not keep."""
    is_cut = (values < least) | ((values == least) & (tokens > last_token.to(tl.int32)))
    return tl.where(is_cut, float("-inf"), values)


@triton.jit
def _mass_from(
    row: tl.tensor,
    least: tl.tensor,
    row_max: tl.tensor,
    log2_scale: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the unnormalized probability of the logits from `least` up.

    `log2_scale` is log2(e) / temperature. If it is 0, the result is the number of those logits.
    """
    sums = tl.zeros((BLOCK,), tl.float32)
    for at in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
        values = _block(row, at, VOCABULARY, BLOCK)
        sums += tl.where(values >= least, tl.exp2((values - row_max) * log2_scale), 0.0)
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
    log2_scale: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the least logit that the `wanted` mass needs, found one bit at a time, and how many of its ties."""
    BITS: tl.constexpr = row.dtype.element_ty.primitive_bitwidth
    key = tl.zeros((), tl.int64)
    bit = tl.full((), 0x80000000, tl.int64)
    above = tl.zeros((), tl.float32)
    for _ in range(BITS):
        mass = _mass_from(row, _float_of(key + bit), row_max, log2_scale, VOCABULARY, BLOCK)
        # The last threshold that keeps too little is the next value above the result.
        key = tl.where(mass >= wanted, key + bit, key)
        above = tl.where(mass >= wanted, above, mass)
        bit = bit >> 1
    # A negative threshold has ones in the bits that the logits' dtype lacks.
    own_bits = _float_of(key).to(tl.int32, bitcast=True) >> (32 - BITS) << (32 - BITS)
    least = tl.maximum(own_bits.to(tl.float32, bitcast=True), LOWEST)
    ties = tl.ceil((wanted - above) / tl.exp2((least - row_max) * log2_scale))
    return least, tl.minimum(tl.maximum(ties, 1.0), VOCABULARY)


@triton.jit
def _last_tie(
    row: tl.tensor, least: tl.tensor, ties: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the last of the first `ties` tokens whose logit is `least`, or one past the row if there are fewer."""
    start = tl.zeros((), tl.int32)
    before = tl.zeros((), tl.int32)
    seen = tl.zeros((), tl.int32)
    for at in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
        seen += tl.sum((_block(row, at, VOCABULARY, BLOCK) == least).to(tl.int32))
        start = tl.where(seen < ties, start + BLOCK, start)
        before = tl.where(seen < ties, seen, before)
    counts = before + tl.cumsum((_block(row, start, VOCABULARY, BLOCK) == least).to(tl.int32), 0)
    return start + tl.sum((counts < ties).to(tl.int32))


@triton.jit
def cutoffs(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    least_out: tl.tensor,
    last_token_out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Implements `Kernels.cutoffs` on a grid of (rows,)."""
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCABULARY
    temperature = tl.maximum(tl.load(temperatures + index), MIN_TEMPERATURE)
    top_k = tl.load(top_ks + index)
    top_p = tl.load(top_ps + index)
    min_p = tl.load(min_ps + index)
    log2_scale = 1.4426950408889634 / temperature
    maxima = tl.full((BLOCK,), LOWEST, tl.float32)
    # A CUDA graph launches this for every batch, so a row without limits must cost nothing.
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        for at in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
            maxima = tl.maximum(maxima, _block(row, at, VOCABULARY, BLOCK))
    row_max = tl.max(maxima)
    least = tl.full((), LOWEST, tl.float32)
    last_token = tl.full((), VOCABULARY, tl.int32)
    if (top_k > 0) & (top_k < VOCABULARY):
        least, ties_by_k = _bisect(row, top_k, row_max, 0.0, VOCABULARY, BLOCK)
        last_token = _last_tie(row, least, ties_by_k, VOCABULARY, BLOCK)
    if top_p < 1:
        masses = tl.zeros((BLOCK,), tl.float32)
        for first in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
            kept = _drop_cut(_block(row, first, VOCABULARY, BLOCK), first + tl.arange(0, BLOCK), least, last_token)
            masses += tl.exp2((kept - row_max) * log2_scale)
        by_p, ties_by_p = _bisect(row, tl.maximum(top_p * tl.sum(masses), 1.0), row_max, log2_scale, VOCABULARY, BLOCK)
        last_by_p = _last_tie(row, by_p, ties_by_p, VOCABULARY, BLOCK)
        is_tighter = (by_p > least) | ((by_p == least) & (last_by_p < last_token))
        least = tl.where(is_tighter, by_p, least)
        last_token = tl.where(is_tighter, last_by_p, last_token)
    if min_p > 0:
        by_min_p = tl.minimum(row_max + temperature * tl.log(min_p), row_max)
        least, last_token = tl.maximum(least, by_min_p), tl.where(by_min_p > least, VOCABULARY, last_token)
    tl.store(least_out + index, least)
    tl.store(last_token_out + index, last_token.to(tl.float32))


@launched_early
@triton.jit
def soft_maxima(
    logits: tl.tensor,
    temperatures: tl.tensor,
    least: tl.tensor,
    last_tokens: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Implements `Kernels.soft_maxima` on a grid of (rows, blocks / BLOCKS)."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(logits + row * VOCABULARY + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)
    values = _drop_cut(values, tokens, tl.load(least + row), tl.load(last_tokens + row))
    temperature = tl.load(temperatures + row)
    maxima = tl.max(values, 1)
    sums = tl.sum(
        tl.exp((values - tl.maximum(maxima, LOWEST)[:, None]) * (1 / tl.maximum(temperature, MIN_TEMPERATURE))), 1
    )
    count = tl.cdiv(VOCABULARY, BLOCK)
    tl.store(out + row * count + blocks, maxima + temperature * tl.log(tl.maximum(sums, 1.0)), blocks < count)


@triton.jit
def _scramble(words: tl.tensor) -> tl.tensor:
    words = words & 0xFFFFFFFF
    words = ((words ^ (words >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    words = ((words ^ (words >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return words ^ (words >> 15)


@triton.jit
def _gumbel(key: tl.tensor, position: tl.tensor, counters: tl.tensor) -> tl.tensor:
    """Returns Gumbel noise made from the numbers that `noise.uniform` gives for this key and these counters."""
    bits = _scramble(_scramble(tl.load(key) ^ position) + _scramble(tl.load(key + 1) ^ counters.to(tl.int64)))
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * (1 / (1 << 23))))


@launched_early
@triton.jit(do_not_specialize_on_alignment=["keys", "positions"])
def choose(
    logits: tl.tensor,
    maxima: tl.tensor,
    temperatures: tl.tensor,
    least: tl.tensor,
    last_tokens: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Implements `Kernels.choose` on a grid of (rows,). Even with NaNs, the result is a token of the vocabulary."""
    await_inputs()
    count: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.arange(0, triton.next_power_of_2(count))
    key = keys + 2 * row
    position = tl.load(positions + row)
    temperature = tl.load(temperatures + row)
    by_block = tl.load(maxima + row * count + blocks, blocks < count, float("-inf"))
    first = tl.argmax(by_block + _gumbel(key, position, BLOCK + blocks) * temperature, 0) * BLOCK
    values = _block(logits + row * VOCABULARY, first, VOCABULARY, BLOCK)
    kept = _drop_cut(values, first + tl.arange(0, BLOCK), tl.load(least + row), tl.load(last_tokens + row))
    scores = kept + _gumbel(key, position, tl.arange(0, BLOCK)) * temperature
    tl.store(out + row, tl.minimum(first + tl.argmax(scores, 0), VOCABULARY - 1))
