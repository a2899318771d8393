"""The start-up check, which compares the backend that will serve with transformers' own layers.

A probe sequence with a random adapter is run as in training, then prefilled and decoded, past any sliding window. For
the reference, that adapter is merged into the weights. The sequence before the probe has an adapter of NaNs, so any
leak between the two shows. In bfloat16 the tolerance must be wide, so the result must also be nearer to the right
answer than to that of a model which ignores the adapter or the window.
"""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import structlog
import torch
from torch import Tensor, nn

from engine.records.errors import StartupError
from engine.records.weights import LORA_ALPHA, AdapterSpec
from engine.worker.batch.packed import PAGE_TOKENS, CacheView, Mode, PackedBatch, segments_of
from engine.worker.kernels.specs import NO_WINDOW
from engine.worker.layout import Section, Target, Weights, text_only_name
from engine.worker.memory.kv_cache import KvCache
from engine.worker.memory.pages import pages_for
from engine.worker.model.layer_stream import decoder_layers
from engine.worker.model.loading import without_warnings
from engine.worker.model.model import Model
from engine.worker.model.transformers_backend.lora import replaced

log = structlog.get_logger()

_LEAST_TOKENS = 40
_NEIGHBOUR_TOKENS = 5
# The logprobs at the probe's last few positions are compared. The very last of those come from decoding steps.
_COMPARED = 8
_DECODED = 3
# The probe's adapter changes each weight by about this share of its own size.
_ADAPTER_STRENGTH = 0.25


@torch.no_grad()
def self_check(model: Model, cache: KvCache) -> None:
    """Raises `StartupError` if the model's results are wrong, and clears `model.is_exact` if their bits differ."""
    window = min((spec.window for spec in model.native.attention), default=NO_WINDOW) if model.native else NO_WINDOW
    window = min(window, getattr(model.config, "sliding_window", None) or NO_WINDOW)
    longest = min(model.settings.max_sequence_length, (cache.most_pages // len(cache.windows) - 1) * PAGE_TOKENS)
    # On a GPU the probe is longer, because small and large batches take different kernels there.
    least = _LEAST_TOKENS * (5 if model.device.is_gpu else 1)
    length = min(max(least, window + min(window, 512) if window < longest else 0), max(longest, 2 * _COMPARED))
    tokens = model.device.upload(np.random.default_rng(0).integers(0, model.config.vocab_size, length))
    adapter = _probe_adapter(model)
    expected = _reference(model, tokens, adapter)
    wrong = {"the adapter": _reference(model, tokens, None)}
    if window < length:
        with _without_window(model.module.config.get_text_config()):
            wrong["the sliding window"] = _reference(model, tokens, adapter)

    is_coarse = model.settings.quantize == "fp8" or model.cache_dtype != model.device.dtype
    tolerance = 1e-3 if model.device.dtype == torch.float32 else 0.3
    if is_coarse:
        # FP8's rounding grows with a model's depth and with the spread of its logits. But it leaves the logprobs much
        # nearer to the right ones than those of another position are, which a fault does not.
        tolerance = max(0.8, 2 / 3 * _distance(expected, expected.roll(1, 0)))
    if model.sharded:
        adapter = model.layout.weights(adapter.spec, model.sharded.share_of(adapter.spec, adapter.values))
    served = _served(model, cache, tokens, adapter)
    for stage, found in served.items():
        error = _distance(found, expected)
        fault = f"its logprobs here differ from transformers' by {error:.2g}" if error >= tolerance else None
        for what, other in wrong.items():
            # The decoded rows are judged apart, or a right prefill could hide a fault in decoding.
            for rows in (slice(-_DECODED), slice(-_DECODED, None)):
                if _distance(found[rows], expected[rows]) > max(1.5 * _distance(found[rows], other[rows]), 1e-4):
                    fault = f"it ignores {what}"
        if not found.isfinite().all():
            fault = "one sequence's values reach another's"
        if fault:
            raise StartupError(f"{model.config.model_type} is not supported: {fault}, in {stage}")
        log.debug("checked against transformers", stage=stage, error=round(error, 4), tolerance=round(tolerance, 4))
    # The matmuls whose sums cuBLAS is known to reorder run in Triton, but another GPU or release may reorder others.
    if model.is_exact and not torch.equal(*served.values()):
        cause = "training and sampling give different bits with this GPU and torch"
        if model.settings.numerics == "exact":
            raise StartupError(f"--numerics exact cannot be kept here, since {cause}")
        log.warning("numerics are not exact", why=cause)
        model.is_exact = False


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean())


def _probe_adapter(model: Model) -> Weights:
    """Returns a whole adapter, which is the same on every rank."""
    spec, device, layout = AdapterSpec(2, 0, expert_layout="shared_outer"), model.device, model.layout.whole
    generator = torch.Generator(device.where).manual_seed(0)
    values = torch.randn(layout.size(spec), generator=generator, device=device.where)
    size = _ADAPTER_STRENGTH * getattr(model.config, "initializer_range", 0.02)
    return layout.weights(spec, (values * (size * spec.rank**0.5 / LORA_ALPHA) ** 0.5).to(device.dtype))


def _served(model: Model, cache: KvCache, tokens: Tensor, adapter: Weights) -> dict[str, Tensor]:
    """Returns the probe's last logprobs as the server computes them, in training and in sampling."""
    poison = model.layout.weights(adapter.spec, torch.full_like(adapter.values, float("nan")))
    pages = cache.take(len(cache.windows) * (1 + pages_for(len(tokens))))
    assert pages is not None
    states = list(torch.empty(2, *model.state_shape, device=tokens.device))
    addresses = cache.addresses(np.reshape(pages, (len(cache.windows), -1)))
    view = CacheView(cache.layers, addresses, np.arange(2), np.zeros(2, int), states, [{}, {}])

    def run(mode: Mode, start: int, end: int, neighbour: range) -> Tensor:
        lengths, firsts = np.array([len(neighbour), end - start]), np.array([neighbour.start, start])
        spans = [(poison, len(neighbour)), (adapter, end - start)]
        past = view if mode in (Mode.PREFILL, Mode.DECODE) else None
        both = torch.cat([tokens[neighbour.start : neighbour.stop], tokens[start:end]])
        batch = PackedBatch(mode, both, lengths, firsts, segments_of(spans), past)
        hidden = model.forward(batch).hidden[-min(end - start, _COMPARED) :].clone()
        logits = model.head.logits(hidden, model.head.adapters(segments_of([(adapter, len(hidden))])))
        return logits.values - logits.logsumexp[:, None]

    prefilled = len(tokens) - _DECODED
    training = Mode.TRAIN if model.training_graph_tokens >= len(tokens) else Mode.SCORE
    trained = run(training, 0, len(tokens), range(_NEIGHBOUR_TOKENS))
    sampled = [run(Mode.PREFILL, 0, prefilled, range(_NEIGHBOUR_TOKENS))]
    for step in range(_DECODED):
        at = _NEIGHBOUR_TOKENS + step
        sampled.append(run(Mode.DECODE, prefilled + step, prefilled + step + 1, range(at, at + 1)))
    cache.pages.release(pages)
    return {"training": trained, "sampling": torch.cat(sampled)[-_COMPARED:]}


def _reference(model: Model, tokens: Tensor, adapter: Weights | None) -> Tensor:
    """Returns the probe's last logprobs from transformers' own layers, with the adapter merged into their weights.

    Each layer's weights are rebuilt and merged only while it runs, so the model need not fit twice.
    """
    by_name = {
        text_only_name(name): parameter for name, parameter in model.module.named_parameters(remove_duplicate=False)
    }
    updates: dict[Tensor, list[tuple[Target, Tensor, Tensor]]] = {}
    if adapter:
        for target, a, b in model.layout.whole.factors(adapter.spec, adapter.values):
            updates.setdefault(by_name[_parameter_name(target, by_name)], []).append((target, a, b))

    head = model.module.get_output_embeddings()
    # The head's update is added to its output instead, because a merged copy of the head might not fit.
    head_updates = updates.pop(head.weight, [])

    def adapt_head(_head: nn.Module, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
        return sum((LORA_ALPHA / a.shape[1] * (inputs[0] @ a.mT) @ b for _, a, b in head_updates), logits)

    def merged(module: nn.Module, forward: Any, *arguments: Any, **options: Any) -> Any:
        originals = {each: each.data for each in module.parameters()}
        for each in originals:
            each.data = model.emptied[each]() if each in model.emptied else each.data
            each.data = _merged(each.data, updates[each], _experts_of(module, each)) if each in updates else each.data
        try:
            return forward(*arguments, **options)
        finally:
            for each, data in originals.items():
                each.data = data

    with ExitStack() as stack:
        if model.native:
            # The warnings recommend libraries that would speed up layers which are not going to serve.
            stack.enter_context(without_warnings())
        stack.enter_context(head.register_forward_hook(adapt_head))
        modules = *decoder_layers(model.module), head
        stack.enter_context(replaced({module: partial(merged, module, module.forward) for module in modules}))
        logits = model.module(input_ids=tokens[None], use_cache=False, logits_to_keep=_COMPARED).logits
    return torch.log_softmax(logits[0, -_COMPARED:].float(), 1)


def _parameter_name(target: Target, known: Container[str]) -> str:
    """Returns the name of the base model's parameter that a target changes."""
    if target.section is Section.SHARED_OUTER:
        experts, _, name = text_only_name(target.name).rpartition(".")
        parameters = ["down_proj"] if name == "w2" else ["gate_up_proj", "up_proj"]
        return next(f"{experts}.{each}" for each in parameters if f"{experts}.{each}" in known)
    return text_only_name(target.parameter or f"{target.name}.weight")


def _experts_of(layer: nn.Module, parameter: Tensor) -> Any:
    """Returns the module that holds a parameter of stacked experts, or None for an ordinary matrix."""
    owners = (each for each in layer.modules() if any(own is parameter for own in each.parameters(recurse=False)))
    return next(owners) if parameter.dim() == 3 else None


def _merged(weight: Tensor, updates: list[tuple[Target, Tensor, Tensor]], experts: Any) -> Tensor:
    """Returns a copy of the weight with the updates added. With two updates, they are those of gate and up."""
    merged = weight.clone()
    matrices = merged[None] if experts is None else merged
    if experts is not None and experts.is_transposed:
        matrices = matrices.mT
    for part, (_, a, b) in enumerate(updates):
        is_split = experts is None or experts.is_concatenated
        own = matrices.chunk(len(updates), 1)[part] if is_split else matrices[:, part :: len(updates)]
        own.baddbmm_(b.mT.expand(len(own), -1, -1), a.expand(len(own), -1, -1), alpha=LORA_ALPHA / a.shape[1])
    return merged


@contextmanager
def _without_window(config: Any) -> Iterator[None]:
    window, config.sliding_window = config.sliding_window, NO_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window
