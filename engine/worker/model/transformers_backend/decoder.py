"""The transformers backend's decoder, which runs padded batches through transformers' own layers and cache.

A packed batch is split into calls of the model. Sequences of similar length share a call, as far as a trial at start-up
has shown that the architecture allows it.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from engine.records.base import Array
from engine.worker.batch.packed import Mode, PackedBatch, Segment, segments_of
from engine.worker.device import Device
from engine.worker.kernels.interface import Kernels
from engine.worker.kernels.quantized import Quantized
from engine.worker.kernels.torch.lora import LoopedLora
from engine.worker.kernels.torch.stacked_lora import StackedLora
from engine.worker.layout import Layout, Weights
from engine.worker.model.backends import fixed_rope_length
from engine.worker.model.decoder import Forward
from engine.worker.model.stepwise import KEEP_ALL, Recompute
from engine.worker.model.transformers_backend.cache import Past, can_join, is_attention_only, join
from engine.worker.model.transformers_backend.lora import TransformersLora, replaced
from engine.worker.model.transformers_backend.relative_attention import attend_in_pieces

# A call's padding is at most this share of its real tokens.
_PADDING_SHARE = 0.25
# In decoding the share is larger, and each sequence may have some tokens of padding on top of it.
_DECODE_PADDING_SHARE = 1.0
_DECODE_PADDING_TOKENS = 64


class _ModelCall(NamedTuple):
    """One call of the model: its rows of the packed batch, their hidden states, and the functions that it replaced."""

    rows: Tensor
    hidden: Tensor
    forwards: dict[nn.Module, Callable[..., Tensor]]


class TransformersDecoder:
    """Runs a packed batch as one or more padded calls of transformers' model."""

    def __init__(
        self, model: Any, layout: Layout, kernels: Kernels, device: Device, quantized: Mapping[Tensor, Quantized]
    ) -> None:
        """`quantized` has the values of the stacks of experts that are only placeholders in `model`."""
        self._decoder = model.get_decoder()
        self._lora = TransformersLora(model, layout, kernels, quantized)
        self._attention_forwards = attend_in_pieces(self._decoder)
        self._device = device
        takes = inspect.signature(self._decoder.forward).parameters
        # The argument was renamed between releases of transformers 5.
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"
        self._fixed_rope_length = fixed_rope_length(model.config.get_text_config())
        # These are the stacked adapters of the last decoding step's calls, which the next step can reuse.
        self._stacked: list[StackedLora] = []
        # cuDNN's attention builds a plan for each new length, which takes longer than a whole decoding step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # `doctor` builds the model on the meta device, where layers that branch on values cannot run.
        cache, self._mixes_adapters = (None, False) if device.where.type == "meta" else self._try_out()
        self._joins_caches, self._pads_prompts = can_join(cache), is_attention_only(cache)

    def forward(self, batch: PackedBatch, recompute: Recompute = KEEP_ALL) -> Forward:
        owners = np.searchsorted([segment.end for segment in batch.segments], batch.starts, "right")
        weights = [batch.segments[owner].weights for owner in owners]
        earlier: list[StackedLora] = []
        if batch.mode is Mode.DECODE:
            earlier, self._stacked = self._stacked, []
        calls = []
        for spans in self._group(batch, weights):
            width = int(batch.lengths[spans].max())
            segments = segments_of((weights[span], width) for span in spans)
            # The segment covers any number of rows, because an unknown layer may not have one row for each token.
            if len(segments) == 1:
                lora = LoopedLora([Segment(0, sys.maxsize, segments[0].weights)])
            elif batch.mode is Mode.DECODE:
                lora = StackedLora(segments, self._device, earlier.pop(0) if earlier else None)
                self._stacked.append(lora)
            else:
                lora = LoopedLora(segments)
            recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
            layers = self._decoder.layers[: recompute.layers]
            forwards: dict[Any, Any] = {layer: partial(recomputed, layer.forward) for layer in layers}
            forwards |= self._attention_forwards
            if not batch.full_weights:
                forwards |= self._lora.forwards(lora)
            with replaced(forwards), torch.set_grad_enabled(batch.mode is Mode.TRAIN):
                calls.append(_ModelCall(*self._run(batch, spans), forwards))

        def backward(d_hidden: Tensor) -> None:
            for call in calls:
                with replaced(call.forwards):
                    call.hidden.backward(d_hidden[call.rows])

        hidden = torch.cat([call.hidden.detach() for call in calls])
        return Forward(
            torch.empty_like(hidden).index_copy_(0, torch.cat([call.rows for call in calls]), hidden), backward
        )

    def _group(self, batch: PackedBatch, weights: list[Weights | None]) -> Iterator[Array]:
        """Yields the indices of the spans that share each call, in ascending order."""
        totals = (batch.firsts + batch.lengths).tolist()
        is_decoding = batch.mode is Mode.DECODE
        is_cached = batch.cache is not None
        share, slack = (_DECODE_PADDING_SHARE, _DECODE_PADDING_TOKENS) if is_decoding else (_PADDING_SHARE, 0)
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for span in sorted(range(len(totals)), key=lambda span: -totals[span]):
            is_fresh = not batch.firsts[span]
            is_alone = totals[span] > self._fixed_rope_length or (is_cached and not self._joins_caches)
            length = totals[span] if is_cached and is_fresh and not self._pads_prompts else None
            adapter = None if self._mixes_adapters else weights[span]
            alike[span if is_alone else (is_fresh, length, adapter)].append(span)
        for spans in alike.values():
            group, tokens = spans[:1], totals[spans[0]]
            for span in spans[1:]:
                tokens += totals[span]
                if (totals[group[0]] - slack) * (len(group) + 1) > (1 + share) * tokens:
                    yield np.sort(group)
                    group, tokens = [], totals[span]
                group.append(span)
            yield np.sort(group)

    def _run(self, batch: PackedBatch, spans: Array) -> tuple[Tensor, Tensor]:
        """Runs the spans in one call, and returns their rows of the packed batch and those rows' hidden states.

        Training pads on the right, where a causal model needs no mask, and sampling pads on the left. Padding repeats a
        token of the sequence itself.
        """
        upload = self._device.upload
        lengths, firsts = batch.lengths[spans, None], batch.firsts[spans, None]
        left_padding = lengths.max() - lengths if batch.cache else np.zeros_like(lengths)
        steps = np.arange(lengths.max()) - left_padding
        own = steps.clip(0, lengths - 1)
        rows = batch.starts[spans, None] + own
        options: dict[str, Any] = {"use_cache": batch.cache is not None}
        if batch.cache:
            private = [batch.cache.private[span] for span in spans]
            totals = firsts + lengths
            if firsts.any():
                options[self._cache_argument] = join([each["past"] for each in private], int(firsts.max()))
            if totals.min() < totals.max():
                options["attention_mask"] = upload((np.arange(totals.max(), 0, -1) <= totals).astype(np.int64))
        # transformers would take positions that do not rise by one for several sequences packed together.
        positions = firsts + (own if batch.cache else steps)
        outputs = self._call(batch.tokens[upload(rows)], upload(positions), **options)
        if batch.cache:
            for row, each in enumerate(private):
                each["past"] = Past(outputs[1], row, len(spans))
        real = np.flatnonzero(steps == own)
        return upload(rows.ravel()[real]), outputs[0].flatten(0, 1)[upload(real)]

    def _call(self, tokens: Tensor, positions: Tensor, **options: Any) -> Any:
        embedded = self._decoder.get_input_embeddings()(tokens)
        embedded = embedded if embedded.requires_grad else embedded.requires_grad_(torch.is_grad_enabled())
        if width := getattr(self._decoder, "hidden_size_per_layer_input", 0):
            # Otherwise Gemma would recover the tokens by comparing each embedding with the whole vocabulary.
            table = self._decoder.embed_tokens_per_layer
            # Gemma 3n's table has no rows for the last tokens of its vocabulary.
            known = tokens.where(tokens < table.num_embeddings, 0)
            options["per_layer_inputs"] = table(known).unflatten(-1, (-1, width))
        return self._decoder(inputs_embeds=embedded, position_ids=positions, **options)

    @torch.no_grad()
    def _try_out(self) -> tuple[Any, bool]:
        """Makes a trial call, and returns the model's cache and whether each adapted layer has one row per token."""
        tokens = torch.arange(7, device=self._device.where).expand(3, -1)
        shapes = {}
        with replaced(self._lora.forwards(LoopedLora([Segment(0, sys.maxsize, None)]))), ExitStack() as hooks:
            for linear in self._lora.linears:
                hook = linear.register_forward_pre_hook(lambda module, x: shapes.update({module: x[0].shape[:-1]}))
                hooks.enter_context(hook)
            cache = self._call(tokens, tokens, use_cache=True)[1]
        return cache, all(shapes.get(linear) in (tokens.shape, (tokens.numel(),)) for linear in self._lora.linears)
