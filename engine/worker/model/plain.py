"""The plain path: one sequence at a time through transformers' own layers and cache. Right for any architecture."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engine.worker.batch.packed import Mode, PackedBatch, Segment, clip
from engine.worker.kernels.base_weight import ExpertWeights
from engine.worker.kernels.lora import LoraFactor
from engine.worker.kernels.torch.experts import LoopedGroups
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.layers.builder import factors
from engine.worker.layers.experts import add_per_expert
from engine.worker.layout import Layout, Section, Weights, text_only_name
from engine.worker.model.decoder import KEEP_ALL, Forward, Recompute, recomputed
from engine.worker.model.targets import EXPERT_PARAMETERS, holds_experts


class PlainDecoder:
    def __init__(self, model: Any, layout: Layout) -> None:
        self._decoder = model.get_decoder()
        takes = inspect.signature(self._decoder.forward).parameters
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"  # renamed within transformers 5
        pairs = {
            text_only_name(each.name): factors([each]) for each in layout.targets if each.section != Section.UNEMBED
        }
        modules = {text_only_name(name): module for name, module in model.named_modules()}
        self._linears = [
            (module, pairs[name]) for name, module in modules.items() if name in pairs and not holds_experts(module)
        ]
        self._experts = [
            (module, (pairs[f"{name}.base_layer"], pairs[name]))
            for name, module in modules.items()
            if holds_experts(module)
        ]
        # cuDNN's attention builds a plan for each new length, which takes longer than a whole decoding step.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward:
        positions = torch.from_numpy(batch.positions).to(batch.tokens.device)
        if batch.cache is None:
            assert len(batch.lengths) == 1
            adapted = partial(self._adapted, batch.segments[0].weights, recompute)
            with adapted():
                output = self._run(batch.tokens, positions, batch.mode is Mode.TRAIN, use_cache=False)[0][0]

            def backward(d_hidden: Tensor) -> None:
                with adapted():
                    output.backward(d_hidden)

            return Forward(output.detach(), backward)
        hidden = []
        for start, end, first, private in zip(batch.starts, batch.ends, batch.firsts, batch.cache.private, strict=True):
            cache = {self._cache_argument: private["cache"] if first else None}
            with self._adapted(clip(batch.segments, start, end)[0].weights, KEEP_ALL):
                outputs = self._run(batch.tokens[start:end], positions[start:end], False, use_cache=True, **cache)
            hidden.append(outputs[0][0])
            private["cache"] = outputs[1]
        joined = torch.cat(hidden)
        return Forward(joined, joined.backward)

    def _run(self, tokens: Tensor, positions: Tensor, trains: bool, **extra: Any) -> Any:
        with torch.set_grad_enabled(trains):
            embedded = self._decoder.get_input_embeddings()(tokens[None])
            embedded = embedded if embedded.requires_grad else embedded.requires_grad_(trains)
            return self._decoder(inputs_embeds=embedded, position_ids=positions[None], **extra)

    @contextmanager
    def _adapted(self, weights: Weights | None, recompute: Recompute) -> Iterator[None]:
        # All rows, however many: an unknown layer may not have one row for each token.
        lora = LoopedLora([Segment(0, sys.maxsize, weights)])
        forwards: dict[nn.Module, Any] = {
            layer: recomputed(layer.forward) for layer in self._decoder.layers[: recompute.layers]
        }
        if weights and not weights.is_full:
            forwards |= {module: partial(_linear, module, pair, lora) for module, pair in self._linears}
            forwards |= {module: partial(_experts, module, pairs, lora) for module, pairs in self._experts}
        with ExitStack() as stack:
            for module, forward in forwards.items():
                vars(module)["forward"] = forward
                stack.callback(vars(module).pop, "forward")
            yield


def _linear(module: nn.Linear, pair: tuple[LoraFactor, LoraFactor], lora: LoopedLora, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    y = nn.functional.linear(rows, module.weight, module.bias)
    return lora.add_update(y, lora.project(rows, None, pair[0])[1], pair[1]).view(*x.shape[:-1], -1)


def _experts(module: Any, pairs: Any, lora: LoopedLora, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    groups = LoopedGroups(chosen, range(len(module.down_proj)), lora)
    rows = groups.dispatch(x)
    for name, pair in zip(EXPERT_PARAMETERS, pairs, strict=True):
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        y = groups.product(rows, ExpertWeights(getattr(module, name), module.is_transposed, bias, fp8=False))
        y = add_per_expert(groups, rows, y, pair)
        rows = y if name == "down_proj" else module._apply_gate(y)
    return groups.combine(rows * groups.sort(shares)[:, None]).to(x.dtype)
