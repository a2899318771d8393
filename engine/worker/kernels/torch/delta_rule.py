"""The gated delta net, a span at a time, in the chunked form (Yang, Kautz and Hatamizadeh, arXiv 2412.06464)."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.batch.packed import CHUNK_TOKENS, PackedBatch
from engine.worker.kernels.specs import L2_EPS, DeltaRuleSpec
from engine.worker.kernels.torch.norm import rms_norm


class LoopedDeltaRule:
    def __init__(self, batch: PackedBatch) -> None:
        self._batch = batch

    def __call__(self, projected: Tensor, spec: DeltaRuleSpec) -> Tensor:
        inputs, z = projected.split([spec.ring_shape[1], spec.value_heads * spec.value_size], 1)
        spans = inputs.split(self._batch.lengths.tolist())
        out = torch.cat(self._continue(spans, spec) if self._batch.cache else self._from_parents(spans, spec))
        return (rms_norm(out, spec.norm).flatten(1) * functional.silu(z.float())).to(projected.dtype)

    def _from_parents(self, spans: tuple[Tensor, ...], spec: DeltaRuleSpec) -> list[Tensor]:
        outputs: list[Tensor] = []
        states: list[Tensor] = []
        for span, path in zip(spans, self._batch.ancestry, strict=True):
            before = spans[path[-2]][1 - spec.taps :] if len(path) > 1 else span[:0]
            out, state = _scan(torch.cat([before, span]), len(span), states[path[-2]] if len(path) > 1 else None, spec)
            outputs.append(out)
            states.append(state)
        return outputs

    def _continue(self, spans: tuple[Tensor, ...], spec: DeltaRuleSpec) -> list[Tensor]:
        assert self._batch.cache
        outputs = []
        for span, first, state in zip(spans, self._batch.firsts.tolist(), self._batch.cache.states, strict=True):
            matrices, ring = spec.views(state)
            boundary, end = first - first % CHUNK_TOKENS, first + len(span)
            before = ring[torch.arange(max(boundary + 1 - spec.taps, 0), first, device=ring.device) % len(ring)]
            out, advanced = _scan(torch.cat([before, span]), end - boundary, matrices if boundary else None, spec)
            if end - boundary >= CHUNK_TOKENS:
                matrices.copy_(advanced)
            latest = span[-len(ring) :]
            ring[torch.arange(end - len(latest), end, device=ring.device) % len(ring)] = latest
            outputs.append(out[-len(span) :])
        return outputs


def _scan(inputs: Tensor, count: int, state: Tensor | None, spec: DeltaRuleSpec) -> tuple[Tensor, Tensor]:
    """Outputs for the last `count` inputs, which start a chunk, and the state after the last whole chunk."""
    qkv, b, a = inputs.float().split([spec.conv_width, spec.value_heads, spec.value_heads], 1)
    padded = functional.pad(qkv, (0, 0, spec.taps - 1 - (len(qkv) - count), 0))
    taps = spec.conv_weight[:, 0].float().unbind(1)
    mixed = functional.silu(torch.stack([padded[tap : tap + count] * taps[tap] for tap in range(spec.taps)]).sum(0))
    key_width = spec.key_heads * spec.key_size
    q, k, v = mixed.split([key_width, key_width, spec.conv_width - 2 * key_width], 1)
    q, k = (_unit(each.view(count, spec.key_heads, -1), spec) for each in (q, k))
    log_decay = -spec.a_log.float().exp() * functional.softplus(a[-count:] + spec.dt_bias.float())
    by_head = (q * spec.key_size**-0.5, k, v.view(count, spec.value_heads, -1), b[-count:].sigmoid(), log_decay)
    state = v.new_zeros(spec.value_heads, spec.value_size, spec.key_size) if state is None else state
    outputs = []
    for chunk in zip(*(each.transpose(0, 1).split(CHUNK_TOKENS, 1) for each in by_head), strict=True):
        out, state = _chunk(state, *chunk)
        outputs.append(out)
    return torch.cat(outputs, 1).transpose(0, 1), state


def _unit(heads: Tensor, spec: DeltaRuleSpec) -> Tensor:
    unit = heads * (heads.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    return unit.repeat_interleave(spec.value_heads // spec.key_heads, 1)


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """All are [heads, tokens, ...]."""
    total = log_decay.cumsum(1)[..., None]
    between = (total - total.mT).tril().exp().tril()
    beta, decay = beta[..., None], total.exp()
    updates = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), beta * (v - decay * (k @ state.mT)), upper=False, unitriangular=True
    )
    out = decay * (q @ state.mT) + (between * (q @ k.mT)) @ updates
    if k.shape[1] < CHUNK_TOKENS:
        return out, state
    return out, state * decay[:, -1:] + (updates * (total[:, -1:] - total).exp()).mT @ k
