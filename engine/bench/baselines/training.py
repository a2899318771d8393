"""Measures training with PEFT, one tenant at a time: as it comes, and tuned as far as that allows."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from engine.base_model.families import family_of
from engine.bench.baselines import PEFT, TUNED_PEFT
from engine.bench.baselines.common import time_rounds, with_adapters
from engine.bench.baselines.experts import add_expert_adapters
from engine.bench.baselines.packing import pack_attention, pack_delta_net
from engine.bench.children import BenchError
from engine.bench.data import batches, token_count
from engine.bench.model import BenchModel, expert_modules, is_hybrid
from engine.bench.presets import Preset, TrainingShape
from engine.bench.report import Figure
from engine.bench.target import ADAM
from engine.records.base import Array

# A step takes a tenant's index and its batch.
_TrainStep: TypeAlias = Callable[[int, list[Array]], None]

_IGNORED = -100


def plain(rank: int, workloads: dict[str, TrainingShape], preset: Preset, model: BenchModel) -> Iterator[Figure]:
    """Measures padded batches, with `set_adapter` between tenants. On experts, all tenants use one adapter."""
    base = model.load(preset.device, preset.dtype)
    adapters = 1 if expert_modules(base) else preset.tenants.tenants
    peft = with_adapters(base, rank, adapters)
    optimizers = []
    for adapter in range(adapters):
        peft.set_adapter(str(adapter))
        optimizers.append(_adamw(peft))

    def step(tenant: int, batch: list[Array]) -> None:
        adapter = tenant % adapters
        if peft.active_adapter != str(adapter):
            peft.set_adapter(str(adapter))
        tokens, targets = _padded(batch, preset.device)
        _learn(_loss(peft(tokens, use_cache=False).logits, targets), optimizers[adapter])

    return _time_training(PEFT, workloads, preset, base, step)


def tuned(rank: int, workloads: dict[str, TrainingShape], preset: Preset, model: BenchModel) -> Iterator[Figure]:
    """Measures tenants that all use one adapter, so that swapping is free.

    On a GPU, batches are packed, and the layers and the loss are compiled.
    """
    on_gpu = preset.device == "cuda"
    longest = max(shape.longest for shape in workloads.values())
    base = model.load(preset.device, preset.dtype, attention=pack_attention(longest) if on_gpu else None)
    with_adapters(base, rank, 1, on_experts=False)
    add_expert_adapters(base, rank)
    optimizer = _adamw(base, fused=True)
    decoder = base.get_decoder()
    # On a CPU, only transformers' masks keep packed sequences apart, and these two families do not get them.
    packs = on_gpu or not (is_hybrid(base) or base.config.model_type == "gpt_oss")

    def head_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return _loss(base.lm_head(hidden), targets)

    if on_gpu:
        if is_hybrid(base):
            pack_delta_net(base)
        if hasattr(decoder, "per_layer_model_projection"):
            # No adapter comes before Gemma 4's per-layer inputs, so the line below must not give them a gradient.
            decoder.project_per_layer_inputs = torch.no_grad()(decoder.project_per_layer_inputs)
        if not getattr(decoder.config, "num_kv_shared_layers", True):
            # Two layers would store keys that no other reads, and each would be compiled by itself.
            for layer in decoder.layers:
                layer.self_attn.store_full_length_kv = False
        # The first layer's input then needs a gradient like the others', and all share one compilation.
        base.enable_input_require_grads()
        # Without this, each float, such as LoRA's scale, becomes a tensor on the CPU with a C++ kernel of its own.
        torch._dynamo.config.specialize_float = True
        # Gemma 4's E series has seven kinds of layer, and any beyond the limit would run uncompiled.
        torch._dynamo.config.recompile_limit = 32
        for module in (*decoder.layers, getattr(decoder, family_of(decoder.config.model_type).final_norm)):
            module.compile(dynamic=True)
    loss = torch.compile(head_loss, dynamic=True, disable=not on_gpu)

    def packed(parts: list[Array]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts))[None].to(preset.device)

    def step(_tenant: int, batch: list[Array]) -> None:
        bounds = {}
        if packs:
            lengths = [len(sequence) - 1 for sequence in batch]
            tokens, targets = packed([each[:-1] for each in batch]), packed([each[1:] for each in batch])
            bounds = {
                "position_ids": packed([np.arange(length) for length in lengths]),
                "cu_seq_lens_q": torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=preset.device),
            }
        else:
            tokens, targets = _padded(batch, preset.device)
        _learn(loss(decoder(tokens, use_cache=False, **bounds).last_hidden_state, targets), optimizer)

    return _time_training(TUNED_PEFT, workloads, preset, base, step)


def _padded(batch: list[Array], device: str) -> tuple[Tensor, Tensor]:
    """Returns tokens and targets. They are padded on the right, where a causal model needs no mask."""
    rows = [torch.from_numpy(sequence) for sequence in batch]
    tokens = pad_sequence([row[:-1] for row in rows], batch_first=True)
    targets = pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=_IGNORED)
    return tokens.to(device), targets.to(device)


def _adamw(peft: Any, fused: bool | None = None) -> torch.optim.AdamW:
    weights = [weight for weight in peft.parameters() if weight.requires_grad]
    return torch.optim.AdamW(weights, lr=ADAM.learning_rate, weight_decay=0, fused=fused)


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=_IGNORED, reduction="sum")


def _learn(loss: Tensor, optimizer: torch.optim.AdamW) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _time_training(
    name: str, workloads: dict[str, TrainingShape], preset: Preset, base: Any, step: _TrainStep
) -> Iterator[Figure]:
    """Yields a figure for each workload. Activations are recomputed only if they do not fit."""
    if preset.device == "cuda" and is_hybrid(base):
        if not find_spec("fla"):
            raise BenchError("PEFT needs fla's kernels on a hybrid model: pip install flash-linear-attention")
        # fla refuses a backward pass on Hopper with older Tritons, for fear of wrong gradients. These are only timed.
        vars(import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True

    def measure(workload: str, shape: TrainingShape) -> Figure:
        streams = [batches(shape, base.config.get_text_config().vocab_size, tenant) for tenant in range(shape.tenants)]

        def run_round() -> int:
            round_batches = [next(stream) for stream in streams]
            for tenant, batch in enumerate(round_batches):
                step(tenant, batch)
            return sum(map(token_count, round_batches))

        run_round()
        return replace(time_rounds(workload, name, preset, run_round), details={"recomputes_activations": recomputes})

    recomputes = False
    for workload, shape in workloads.items():
        try:
            yield measure(workload, shape)
            continue
        except torch.OutOfMemoryError:
            base.train().gradient_checkpointing_enable({"use_reentrant": False})
            recomputes = True
        gc.collect()
        yield measure(workload, shape)
