"""Recurrent layers in plain torch, one span at a time.

Each span continues from its parent's state, or from the state that the sampler keeps for its sequence.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from engine.worker.batch.packed import CHUNK_TOKENS, PackedBatch
from engine.worker.kernels.specs import MambaSpec, RecurrentSpec
from engine.worker.kernels.torch import delta_rule, mamba

# A scan takes the convolution's outputs, the heads' scalars and the first state. It returns the outputs, and the state
# after the last whole chunk.
Scan: TypeAlias = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class LoopedRecurrence:
    def __init__(self, batch: PackedBatch) -> None:
        self._batch = batch

    def __call__(self, projected: Tensor, spec: RecurrentSpec, keeps_scan: bool) -> Tensor:
        """Implements `Recurrence`. Here autograd keeps what the scan made, whatever `keeps_scan` says."""
        return self.hand_over(projected, None, spec, keeps_scan)[0]

    def hand_over(
        self, projected: Tensor, state: Tensor | None, spec: RecurrentSpec, keeps_scan: bool
    ) -> tuple[Tensor, Tensor]:
        if isinstance(spec, MambaSpec):
            z, inputs = projected.split([spec.value_width, spec.ring_shape[1]], 1)
            out, last = self._mix(inputs, state, spec, partial(mamba.scan, spec))
            return mamba.gated_norm(out, z, spec), last
        inputs, z = projected.split([spec.ring_shape[1], spec.value_width], 1)
        out, last = self._mix(inputs, state, spec, partial(delta_rule.scan, spec))
        return delta_rule.gated_norm(out, z, spec), last

    def _mix(self, inputs: Tensor, given: Tensor | None, spec: RecurrentSpec, scan: Scan) -> tuple[Tensor, Tensor]:
        """Returns the scan's outputs, and the first span's last state, which is empty if the sampler keeps it."""
        spans = inputs.split(self._batch.lengths.tolist())
        if self._batch.cache:
            return torch.cat(self._continue(spans, spec, scan)), inputs.new_empty(0)
        return self._from_parents(spans, given, spec, scan)

    def _from_parents(
        self, spans: tuple[Tensor, ...], given: Tensor | None, spec: RecurrentSpec, scan: Scan
    ) -> tuple[Tensor, Tensor]:
        outputs: list[Tensor] = []
        states: list[Tensor] = []
        for span, path in zip(spans, self._batch.ancestry, strict=True):
            before = span[:0]
            first = None
            if len(path) > 1:
                parent = path[-2]
                before = spans[parent][1 - spec.taps :]
                first = given if parent == 0 and self._batch.hands_over else states[parent]
            out, state = _run(torch.cat([before, span]), len(span), first, spec, scan)
            outputs.append(out)
            states.append(state)
        return torch.cat(outputs), states[0]

    def _continue(self, spans: tuple[Tensor, ...], spec: RecurrentSpec, scan: Scan) -> list[Tensor]:
        """Returns each span's outputs, and advances the state that the sampler keeps for it."""
        assert self._batch.cache
        outputs = []
        for span, first, state in zip(spans, self._batch.firsts.tolist(), self._batch.cache.states, strict=True):
            matrices, ring = spec.views(state)
            boundary = first - first % CHUNK_TOKENS
            end = first + len(span)
            before = ring[torch.arange(max(boundary + 1 - spec.taps, 0), first, device=ring.device) % len(ring)]
            out, advanced = _run(torch.cat([before, span]), end - boundary, matrices if boundary else None, spec, scan)
            if end - boundary >= CHUNK_TOKENS:
                matrices.copy_(advanced)
            latest = span[-len(ring) :]
            ring[torch.arange(end - len(latest), end, device=ring.device) % len(ring)] = latest
            outputs.append(out[-len(span) :])
        return outputs


def _run(inputs: Tensor, count: int, state: Tensor | None, spec: RecurrentSpec, scan: Scan) -> tuple[Tensor, Tensor]:
    """Convolves and scans the last `count` inputs, which start a chunk."""
    unmixed, scalars = inputs.float().tensor_split([spec.conv_width], 1)
    padded = functional.pad(unmixed, (0, 0, spec.taps - 1 - (len(inputs) - count), 0))
    taps = spec.conv_weight[:, 0].float().unbind(1)
    total = torch.stack([padded[tap : tap + count] * taps[tap] for tap in range(spec.taps)]).sum(0)
    mixed = functional.silu(total if spec.conv_bias is None else total + spec.conv_bias)
    state = mixed.new_zeros(spec.value_heads, spec.value_size, spec.key_size) if state is None else state
    return scan(mixed, scalars[-count:], state)
