"""The gated delta net in its chunked form (Yang, Kautz and Hatamizadeh, arXiv 2412.06464)."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.batch.packed import CHUNK_TOKENS
from engine.worker.kernels.specs import L2_EPS, DeltaRuleSpec, RecurrentSpec
from engine.worker.kernels.torch.norm import rms_norm


def gated_norm(out: Tensor, z: Tensor, spec: RecurrentSpec) -> Tensor:
    gate = torch.sigmoid if isinstance(spec, DeltaRuleSpec) and spec.has_sigmoid_gate else functional.silu
    return (rms_norm(out, spec.norm).flatten(1) * gate(z.float())).to(z.dtype)


def scan(spec: RecurrentSpec, mixed: Tensor, scalars: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the delta rule over one span. The arguments and results are those of `recurrence.Scan`."""
    count = len(mixed)
    b, a = scalars.chunk(2, 1)
    key_width = spec.key_heads * spec.key_size
    q, k, v = mixed.split([key_width, key_width, spec.conv_width - 2 * key_width], 1)
    q, k = (_unit(each.view(count, spec.key_heads, -1), spec) for each in (q, k))
    log_decay = -spec.a_log.float().exp() * functional.softplus(a + spec.dt_bias.float())
    by_head = (q * spec.key_size**-0.5, k, v.view(count, spec.value_heads, -1), b.sigmoid(), log_decay)
    outputs = []
    for chunk in zip(*(each.transpose(0, 1).split(CHUNK_TOKENS, 1) for each in by_head), strict=True):
        out, state = _chunk(state, *chunk)
        outputs.append(out)
    return torch.cat(outputs, 1).transpose(0, 1), state


def _unit(heads: Tensor, spec: RecurrentSpec) -> Tensor:
    """Returns the heads at unit length, with each repeated for the value heads that share it."""
    unit = heads * (heads.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    return unit.repeat_interleave(spec.value_heads // spec.key_heads, 1)


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one chunk's outputs and the next state. Every tensor has the heads on its first axis."""
    total = log_decay.cumsum(1)[..., None]
    between = (total - total.mT).tril().exp().tril()
    beta = beta[..., None]
    decay = total.exp()
    updates = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), beta * (v - decay * (k @ state.mT)), upper=False, unitriangular=True
    )
    out = decay * (q @ state.mT) + (between * (q @ k.mT)) @ updates
    if k.shape[1] < CHUNK_TOKENS:
        return out, state
    return out, state * decay[:, -1:] + (updates * (total[:, -1:] - total).exp()).mT @ k
