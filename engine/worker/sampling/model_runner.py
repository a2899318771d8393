"""Runs the sampler's forward passes. It turns sequences into packed batches, and logits into tokens."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import PAGE_TOKENS, CacheView, Mode, PackedBatch, segments_of
from engine.worker.memory.budget import Cost
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.memory.kv_cache import KvCache
from engine.worker.model.model import Model
from engine.worker.sampling.logprobs import TemperedLogprobs, top_tokens
from engine.worker.sampling.processors import process
from engine.worker.sampling.scheduler import PrefillChunk
from engine.worker.sampling.sequences import Sequence
from engine.worker.sampling.token_sampler import TokenSampler


class MultiStepDecode(NamedTuple):
    """Decode steps that were launched together, and that the device may still be working on."""

    sequences: list[Sequence]
    # The last step's tokens stay on the device, as the input of the next decode.
    last_tokens: Tensor  # [sequences]
    wait: Callable[[], None]
    # These two are on the host once `wait` returns. Each step has the chosen token, and then the likeliest k.
    tokens: Tensor  # [sequences, steps, 1 + k]
    logprobs: Tensor  # [sequences, steps, 1 + k]


class ModelRunner:
    def __init__(self, model: Model, cache: KvCache, images: ImageFeatures) -> None:
        self._model = model
        self._cache = cache
        self._images = images
        self._upload = model.device.upload

    def prefill(self, chunks: list[PrefillChunk]) -> None:
        """Fills the chunks' pages, and keeps the hidden states that scoring needs. It samples no token."""
        tokens = np.concatenate([sequence.all_tokens()[start:end] for sequence, start, end in chunks])
        lengths, firsts = np.array([(end - start, start) for _, start, end in chunks]).T
        batch = self._pack(Mode.PREFILL, [chunk.sequence for chunk in chunks], self._upload(tokens), lengths, firsts)
        with self._model.use_full_weights(batch.full_weights):
            hidden, _ = self._model.forward(batch)
        for (sequence, start, end), row in zip(chunks, batch.starts.tolist(), strict=True):
            group = sequence.group
            first, last = group.first_unscored, min(end, len(group.command.prompt) - 1)
            # The hidden states are copied, because a CUDA graph's next replay overwrites them.
            if first < last:
                group.unscored_hidden.append(hidden[row + first - start : row + last - start].clone())

    def decode(self, sequences: list[Sequence], steps: int, in_flight: list[MultiStepDecode]) -> MultiStepDecode:
        """Launches so many decode steps. Each step's tokens feed the next on the device, so the host never waits."""
        model = self._model
        commands = [sequence.group.command for sequence in sequences]
        firsts = np.array([sequence.computed_tokens + sequence.in_flight_tokens for sequence in sequences])
        batch = self._pack(
            Mode.DECODE, sequences, self._last_tokens(sequences, in_flight), np.ones_like(firsts), firsts
        )
        top = max(command.top_logprobs for command in commands)
        top_rows = self._upload(np.flatnonzero([command.top_logprobs for command in commands])) if top else None
        head_adapters = model.head.adapters(batch.segments)
        tokens, logprobs = [], []
        with model.use_full_weights(batch.full_weights):
            for step in range(steps):
                logits = model.head.logits(model.forward(batch).hidden, head_adapters)
                if step == 0:
                    # The host prepares these only now, while the device is busy with the first forward pass.
                    token_sampler = TokenSampler(model, [command.params for command in commands])
                    tempered = TemperedLogprobs(model, commands) if any(each.is_tempered for each in commands) else None
                    is_processed = any(sequence.group.is_processed for sequence in sequences)
                    keys = self._upload(np.array([sequence.noise_key for sequence in sequences]))
                    noise = token_sampler.draw_noise(keys, self._upload(firsts + np.arange(steps)[:, None]))
                scores = process(logits.values, sequences, self._upload) if is_processed else logits.values
                chosen = token_sampler.choose(scores, noise[step])
                reported = chosen[:, None] if top_rows is None else _with_top(chosen, logits.values, top_rows, top)
                tokens.append(reported)
                logprobs.append(tempered.logprobs(logits, reported) if tempered else logits.logprobs(reported))
                batch = replace(batch, tokens=chosen, firsts=batch.firsts + 1)
                if batch.embeddings:
                    # A prompt ended in an image, whose last token was this step's input. Later inputs are text.
                    offsets = self._images.offsets([each.group.images for each in sequences], batch.firsts)
                    batch = replace(batch, embeddings=None, rotary_positions=None, rotary_offsets=offsets)
        host_tokens = model.device.download(torch.stack(tokens, 1))
        host_logprobs = model.device.download(torch.stack(logprobs, 1))
        return MultiStepDecode(sequences, batch.tokens, model.device.mark(), host_tokens, host_logprobs)

    def _last_tokens(self, sequences: list[Sequence], in_flight: list[MultiStepDecode]) -> Tensor:
        """Returns each sequence's last token on the device, taking it from a decode `in_flight` if it is in one."""
        # The tokens are gathered from a table that has those that the host knows, and then those in flight.
        launched = chain.from_iterable(decode.sequences for decode in in_flight)
        rows = {sequence: row for row, sequence in enumerate(launched, start=len(sequences))}
        pairs = [(each.last_token, rows[each] if each.in_flight_tokens else own) for own, each in enumerate(sequences)]
        known, sources = self._upload(np.array(pairs)).unbind(1)
        return torch.cat([known, *(decode.last_tokens for decode in in_flight)])[sources]

    def _pack(
        self, mode: Mode, sequences: list[Sequence], tokens: Tensor, lengths: Array, firsts: Array
    ) -> PackedBatch:
        image_inputs = self._images.inputs([each.group.images for each in sequences], firsts, lengths, Cost.IDLE_SLOTS)
        counts = np.array([len(sequence.pages) for sequence in sequences])
        pages = np.fromiter(chain.from_iterable(sequence.pages for sequence in sequences), np.int64, counts.sum())
        shared = np.array([0, *map(_shared_tokens, sequences, sequences[1:])])
        view = CacheView(
            self._cache.layers,
            self._cache.addresses(pages),
            np.cumsum(counts) - counts,
            shared,
            [each.state for each in sequences if each.state is not None],
            [each.backend_cache for each in sequences],
        )
        weights = (sequence.group.weights for sequence in sequences)
        segments = segments_of(zip(weights, lengths.tolist(), strict=True))
        return PackedBatch(mode, tokens, lengths, firsts, segments, view, **image_inputs._asdict())


def _with_top(chosen: Tensor, logits: Tensor, rows: Tensor, top: int) -> Tensor:
    """Returns [rows, 1 + top]: each chosen token, then the likeliest, which are sought only in the `rows` given."""
    if len(rows) == len(logits):
        return torch.cat([chosen[:, None], top_tokens(logits, top)], 1)
    tokens = chosen[:, None].repeat(1, 1 + top)
    tokens[rows, 1:] = top_tokens(logits[rows], top)
    return tokens


def _shared_tokens(first: Sequence, second: Sequence) -> int:
    """Returns how many tokens lie in pages that both sequences use. Shared pages are always a prefix of both."""
    pages = range(min(len(first.pages), len(second.pages)))
    if first.pages[0] != second.pages[0]:
        return 0
    return bisect_left(pages, True, key=lambda index: first.pages[index] != second.pages[index]) * PAGE_TOKENS
