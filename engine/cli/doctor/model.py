"""Builds the worker's own model on the meta device, where weights take no memory, and reads its memory plan."""

from collections.abc import Iterator

import torch

from engine.cli.doctor.finding import Finding, in_gib
from engine.cli.doctor.machine import Gpu
from engine.records.errors import StartupError, UserError
from engine.records.launch import ModelInfo, WorkerSettings
from engine.records.weights import AdapterSpec
from engine.runtime.plan import PlacementPlan
from engine.system import toolchain
from engine.worker.device import Device
from engine.worker.kernels.specs import NO_WINDOW
from engine.worker.layers.sharding import Shard
from engine.worker.memory.plan import GpuRoom, MemoryPlan, make_plan, memory_limit
from engine.worker.model.backends import why_not_native
from engine.worker.model.loading import check_weights
from engine.worker.model.model import Model
from engine.worker.model.sizes import weight_bytes
from engine.worker.model.stored import local_weight_files
from engine.worker.training.capacity import check_fits, largest_rank, resident_tenants

_USUAL_RANKS = (8, 32, 128)
# A process takes about this much of a GPU before its first tensor.
_CUDA_CONTEXT_BYTES = 1 << 29


class _PlannedDevice(Device):
    """A device that makes the choices of the real one, but puts its tensors on the meta device."""

    def __init__(self, settings: WorkerSettings, gpu: Gpu | None) -> None:
        halved = settings.dtype == "bfloat16" or (settings.dtype == "auto" and gpu is not None)
        super().__init__(settings.model_copy(update={"device": "cpu", "dtype": "bfloat16" if halved else "float32"}))
        self.where = torch.device("meta")
        self.is_gpu = self.has_graphs = gpu is not None
        self.has_kernels = gpu is not None and halved and not toolchain.why_no_kernels(gpu.capability)
        self.has_fp8 = not (gpu and self.has_kernels) or gpu.capability >= toolchain.ADA
        if gpu and self.has_kernels and "fp8" in (settings.quantize, settings.kv_cache_dtype):
            toolchain.check_fp8(gpu.capability)


def examine_model(
    info: ModelInfo, placement: PlacementPlan, gpu: Gpu | None, is_length_given: bool
) -> Iterator[Finding]:
    """Yields what the server would do on an idle `gpu`, or else on the CPU."""
    worker, ranks = placement.worker, placement.worker.tensor_parallel_size
    settings = worker.model_copy(update={"random_weights": True})
    idle_gpu = GpuRoom(gpu.memory_bytes - _CUDA_CONTEXT_BYTES, gpu.memory_bytes) if gpu else None
    samples = placement.settings.sampler == "builtin"
    try:
        device = _PlannedDevice(settings, gpu)
        base_bytes = weight_bytes(worker, device)
        limit_bytes = memory_limit(worker, device, base_bytes, idle_gpu)
        # The model is built as if for a CPU, or else the kernels would set cuBLAS up.
        device.is_gpu = False
        model = Model(settings, device, Shard(0, ranks))
        device.is_gpu = gpu is not None
        plan = make_plan(settings, model, limit_bytes, base_bytes, samples)
    except StartupError as error:
        yield Finding("fail", "model", " ".join(str(error).split()))
        return
    dtype = settings.quantize.upper() if settings.quantize else str(device.dtype).removeprefix("torch.")
    sizes = f"{in_gib(base_bytes)} in {dtype}, of the {in_gib(limit_bytes)} that it may use"
    yield Finding("ok", "model", f"{info.name} takes {sizes} on {gpu.name if gpu else 'the CPU'}")
    if not worker.random_weights:
        yield _weights(worker, device)
    yield _backend(model)
    yield from _runs(info, model, plan)
    # Unless a length is given, the server lowers the context to what it can both train on and sample from.
    shares_limit = samples and not is_length_given
    yield _context("training", plan.longest_context if shares_limit else plan.longest_sequence, info)
    if samples:
        finding = _context("sampling", plan.longest_context if shares_limit else plan.longest_prompt, info)
        text = f"{finding.text}; all sequences share a cache of {plan.cache_tokens:,}"
        if (window := min(plan.windows)) != NO_WINDOW:
            text += f", or more if they are longer than the sliding window of {window:,}"
        yield finding._replace(text=text)


def _weights(settings: WorkerSettings, device: Device) -> Finding:
    try:
        if not local_weight_files(settings):
            return Finding("warn", "weights", "not on this machine, so only the config was checked")
        check_weights(settings, device.dtype)
    except StartupError as error:
        return Finding("fail", "weights", " ".join(str(error).split()))
    return Finding("ok", "weights", "the files hold what the config describes")


def _backend(model: Model) -> Finding:
    if why := why_not_native(model.config):
        trial = "start-up tries it, and may refuse it"
        return Finding("warn", "backend", f"transformers, on padded batches, since {why}; {trial}")
    kernels = ("GPU kernels and CUDA graphs" if model.graphs else "GPU kernels") if model.has_kernels else "plain torch"
    text = f"native, with {kernels}; numerics are {'exact' if model.is_exact else 'fast'}"
    return Finding("warn" if model.device.is_gpu and not model.has_kernels else "ok", "backend", text)


def _runs(info: ModelInfo, model: Model, plan: MemoryPlan) -> Iterator[Finding]:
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
    return Finding("ok", kind, f"sequences of {info.context_length:,} tokens, the whole context")
