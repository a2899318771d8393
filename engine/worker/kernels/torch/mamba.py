"""Mamba-2 in its chunked form (Dao and Gu, arXiv 2405.21060)."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.specs import MambaSpec


def gated_norm(out: Tensor, z: Tensor, spec: MambaSpec) -> Tensor:
    """Applies the gate, and then normalizes each group of heads by itself."""
    groups = (out.flatten(1) * functional.silu(z.float())).view(len(z), spec.key_heads, -1)
    return (functional.rms_norm(groups, groups.shape[2:], eps=spec.norm.eps).flatten(1) * spec.norm.weight).to(z.dtype)


def scan(spec: MambaSpec, mixed: Tensor, scalars: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Runs Mamba-2 over one span. The arguments and results are those of `recurrence.Scan`."""
    count = len(mixed)
    groups = spec.key_heads
    key_width = spec.key_heads * spec.key_size
    x, b, c = mixed.split([spec.value_width, key_width, key_width], 1)
    x = x.view(count, spec.value_heads, -1)
    dt = functional.softplus(scalars + spec.dt_bias).clamp(*spec.dt_limits)
    by_group = (
        c.view(count, groups, 1, -1),
        b.view(count, groups, 1, -1),
        (x * dt[..., None]).unflatten(1, (groups, -1)),
        (-spec.a_log.float().exp() * dt)[..., None].unflatten(1, (groups, -1)),
    )
    outputs = []
    state = state.view(groups, -1, spec.value_size, spec.key_size)
    for chunk in zip(*(each.movedim(0, 2).split(CHUNK_TOKENS, 2) for each in by_group), strict=True):
        out, state = _chunk(state, *chunk)
        outputs.append(out)
    return torch.cat(outputs, 2).movedim(2, 0).flatten(1, 2) + x * spec.skip[:, None], state.flatten(0, 1)


def _chunk(state: Tensor, c: Tensor, b: Tensor, x: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one chunk's outputs and the next state. Inputs are [groups, a group's heads or 1, tokens, ...]."""
    total = log_decay.cumsum(2)
    between = (total - total.mT).tril().exp().tril()
    out = total.exp() * (c @ state.mT) + (between * (c @ b.mT)) @ x
    if x.shape[2] < CHUNK_TOKENS:
        return out, state
    last = total[:, :, -1:]
    return out, state * last.exp() + (x * (last - total).exp()).mT @ b
