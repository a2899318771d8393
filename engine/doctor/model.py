"""Builds the worker's own model on the meta device, where weights take no memory, and reads its memory plan."""

from collections.abc import Iterator

import torch

from engine import toolchain
from engine.doctor.finding import Finding, in_gib
from engine.doctor.machine import Gpu
from engine.placement.plan import PlacementPlan
from engine.records.errors import StartupError, UserError
from engine.records.launch import ModelInfo, WorkerSettings
from engine.records.weights import AdapterSpec
from engine.worker.batch.packed import PAGE_TOKENS
from engine.worker.device import Device
from engine.worker.layers.sharding import Shard
from engine.worker.memory.plan import Plan, make_plan, memory_limit
from engine.worker.model.families import why_unpackable
from engine.worker.model.loading import weight_bytes
from engine.worker.model.model import Model
from engine.worker.training.capacity import check_fits, largest_rank, resident_tenants

_USUAL_RANKS = (8, 32, 128)


class _PlannedDevice(Device):
    def __init__(self, settings: WorkerSettings, gpu: Gpu | None) -> None:
        halved = settings.dtype == "bfloat16" or (settings.dtype == "auto" and gpu is not None)
        super().__init__(settings.model_copy(update={"device": "cpu", "dtype": "bfloat16" if halved else "float32"}))
        self.where = torch.device("meta")
        self.is_gpu = self.has_graphs = gpu is not None
        self.has_kernels = gpu is not None and halved and not toolchain.why_no_kernels(gpu.capability)


def examine_model(info: ModelInfo, placement: PlacementPlan, gpu: Gpu | None) -> Iterator[Finding]:
    """For an idle `gpu`, or else the CPU."""
    ranks = placement.worker.tensor_parallel_size
    changes = {"random_weights": True, "compile": placement.worker.compile and ranks == 1}
    settings = placement.worker.model_copy(update=changes)
    device = _PlannedDevice(settings, gpu)
    try:
        base_bytes = weight_bytes(settings, device)
        limit_bytes = memory_limit(settings, device, base_bytes, gpu.memory_bytes if gpu else None)
        device.is_gpu = False  # or the kernels would set cuBLAS up
        model = Model(settings, device, Shard(0, ranks))
        device.is_gpu = gpu is not None
    except (StartupError, ValueError) as error:  # transformers raises the second for a model that it does not know
        yield Finding("fail", "model", " ".join(str(error).split()))
        return
    plan = make_plan(settings, model, limit_bytes, base_bytes, placement.settings.sampler == "builtin")
    dtype = settings.quantize.upper() if settings.quantize else str(device.dtype).removeprefix("torch.")
    sizes = f"{in_gib(base_bytes)} in {dtype}, of the {in_gib(limit_bytes)} that it may use"
    yield Finding("ok", "model", f"{info.name} takes {sizes} on {gpu.name if gpu else 'the CPU'}")
    yield _path(model)
    yield from _runs(info, model, plan)
    yield _context("training", plan.longest_sequence, info)
    if placement.settings.sampler == "builtin":
        yield _context("sampling", (plan.block_pages * plan.most_blocks - 1) * PAGE_TOKENS, info)


def _path(model: Model) -> Finding:
    if why := why_unpackable(model.config):
        return Finding("warn", "path", f"plain transformers, on padded batches, since {why}")
    kernels = ("GPU kernels and CUDA graphs" if model.graphs else "GPU kernels") if model.has_kernels else "plain torch"
    text = f"packed, with {kernels}; numerics are {'exact' if model.is_exact else 'fast'}"
    return Finding("warn" if model.device.is_gpu and not model.has_kernels else "ok", "path", text)


def _runs(info: ModelInfo, model: Model, plan: Plan) -> Iterator[Finding]:
    def spec(rank: int) -> AdapterSpec:
        return AdapterSpec(rank, 0, expert_layout=info.expert_layout if rank else "per_expert")

    allowed = model.settings.max_lora_rank
    largest = min(largest_rank(model, plan, spec(1)), allowed)
    if largest < 1:
        yield Finding("fail", "ranks", "no rank fits with all modules adapted, so it could only sample")
        return
    if largest < allowed:
        yield Finding("warn", "ranks", f"up to {largest}; --max-lora-rank allows {allowed}, but no more fits")
    else:
        yield Finding("ok", "ranks", f"up to {largest}, which is --max-lora-rank")
    ranks = sorted({min(rank, largest) for rank in _USUAL_RANKS})
    counts = ", ".join(f"{resident_tenants(model, plan, spec(rank)):,} of rank {rank}" for rank in ranks)
    yield Finding("ok", "tenants", f"at most {counts} on the device; more are paged out")
    try:
        check_fits(model, plan, spec(0))
        yield Finding("ok", "full fine-tune", "fits")
    except UserError as error:
        yield Finding("ok", "full fine-tune", f"refused: {error}")


def _context(kind: str, tokens: int, info: ModelInfo) -> Finding:
    if tokens < info.context_length:
        return Finding("warn", kind, f"sequences of {tokens:,} tokens, short of the context of {info.context_length:,}")
    cached = f"; the cache holds up to {tokens:,}" if kind == "sampling" else ""
    return Finding("ok", kind, f"sequences of {info.context_length:,} tokens, the whole context{cached}")
