"""Says what a server would make of a base model, from the memory plan that its worker would have."""

from collections.abc import Iterator

import transformers

from engine.cli.doctor.finding import Finding, in_gib
from engine.cli.doctor.machine import Gpu
from engine.cli.doctor.planning import PlannedWorker
from engine.records.errors import StartupError, UserError
from engine.records.launch import ModelInfo, WorkerSettings
from engine.records.weights import AdapterSpec
from engine.runtime.plan import PlacementPlan
from engine.worker.device import Device
from engine.worker.kernels.specs import NO_WINDOW
from engine.worker.memory.plan import MemoryPlan
from engine.worker.memory.planner import USUAL_RANK
from engine.worker.model.backends import why_not_native
from engine.worker.model.loading import check_weights
from engine.worker.model.model import Model
from engine.worker.model.stored import local_weight_files, quantization_of
from engine.worker.training.capacity import check_fits, flags_for, largest_rank, resident_tenants

_USUAL_RANKS = (8, 32, 128)


def examine_model(
    info: ModelInfo, placement: PlacementPlan, gpu: Gpu | None, is_length_given: bool
) -> Iterator[Finding]:
    """Yields what the server would do on an idle `gpu`, or else on the CPU."""
    settings, samples = placement.worker, placement.settings.sampler == "builtin"
    try:
        worker = PlannedWorker(settings, gpu)
        plan = worker.plan(gpu.memory_bytes if gpu else 0, samples)
    except (StartupError, OSError) as error:
        yield Finding("fail", "model", " ".join(str(error).split()))
        return
    model, device = worker.model, worker.device
    sizes = f"{in_gib(worker.weight_bytes)} in {_formats(model)}, of the {in_gib(plan.limit_bytes)} that it may use"
    yield Finding("ok", "model", f"{info.name} takes {sizes} on {gpu.name if gpu else 'the CPU'}")
    parts = {
        "the embeddings": plan.embeddings_on_host,
        "the per-layer embeddings": plan.per_layer_embeddings_on_host,
        "the vision tower": plan.tower_on_host,
    }
    if on_host := [name for name, is_on_host in parts.items() if is_on_host]:
        yield Finding("ok", "host memory", f"holds {' and '.join(on_host)}, which leaves {in_gib(plan.base_bytes)}")
    if not settings.random_weights:
        yield _weights(settings, device)
    yield _backend(model)
    yield from _runs(info, model, plan)
    # Unless a length is given, the server lowers the context to what it can both train on and sample from.
    shares_limit = samples and not is_length_given
    finding = _context("training", plan.longest_context if shares_limit else plan.longest_sequence, info)
    yield finding._replace(text=f"{finding.text}, up to rank {plan.context_rank}")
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
        # Its bar would say that weights are being loaded, among the findings.
        transformers.logging.disable_progress_bar()
        check_weights(settings, device.dtype)
    except (StartupError, OSError) as error:
        return Finding("fail", "weights", " ".join(str(error).split()))
    return Finding("ok", "weights", "the files hold what the config describes")


def _formats(model: Model) -> str:
    """Returns what the layers' weights are held in."""
    rounded = (model.settings.quantize or "").upper()
    stored = quantization_of(model.settings) if model.native else None
    if stored and stored.schemes:
        return f"{stored.name}, under --quantize {model.settings.quantize}" if rounded else stored.name
    return rounded or str(model.device.dtype).removeprefix("torch.")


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
    usual = min(USUAL_RANK, allowed)
    flags = flags_for(model, plan, spec(usual)) if largest < usual else []
    advice = f"; rank {usual} fits with {' or '.join(flags)}" if flags else ""
    if largest < 1:
        yield Finding("fail", "ranks", f"no rank fits with all modules adapted, so it could only sample{advice}")
        return
    if largest < allowed:
        yield Finding("warn", "ranks", f"up to {largest}; --max-lora-rank allows {allowed}, but no more fits{advice}")
    else:
        yield Finding("ok", "ranks", f"up to {largest}, which is --max-lora-rank")
    counts = {rank: resident_tenants(model, plan, spec(rank)) for rank in (min(each, largest) for each in _USUAL_RANKS)}
    resident = ", ".join(f"{count:,} of rank {rank}" for rank, count in counts.items() if count)
    text = f"at most {resident or 'one'} on the device; more are paged out"
    if offloaded := [rank for rank, count in counts.items() if not count]:
        text += f"; a run of rank {offloaded[0]} keeps its optimizer's state in host memory"
    yield Finding("ok", "tenants", text)
    try:
        check_fits(model, plan, spec(0))
        yield Finding("ok", "full fine-tune", "fits")
    except UserError as error:
        yield Finding("ok", "full fine-tune", f"refused: {error}")


def _context(kind: str, tokens: int, info: ModelInfo) -> Finding:
    if tokens < info.context_length:
        return Finding("warn", kind, f"sequences of {tokens:,} tokens, short of the context of {info.context_length:,}")
    return Finding("ok", kind, f"sequences of {info.context_length:,} tokens, the whole context")
