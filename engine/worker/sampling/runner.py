"""Runs the sampler's passes: turns sequences into packed batches, and logits into tokens."""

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
from engine.worker.sampling.batcher import PrefillChunk
from engine.worker.sampling.choice import Chooser
from engine.worker.sampling.processors import process
from engine.worker.sampling.sequences import Sequence
from engine.worker.sampling.tempering import Tempering
from engine.worker.sampling.top_tokens import top_tokens


class Burst(NamedTuple):
    """Steps of decoding that the device may still be working on."""

    sequences: list[Sequence]
    last: Tensor  # [sequences], on the device: the last step's tokens
    wait: Callable[[], None]
    # On the host after `wait`, both [sequences, steps, 1 + k]: the chosen token, then the likeliest k.
    tokens: Tensor
    logprobs: Tensor


class Runner:
    def __init__(self, model: Model, cache: KvCache, images: ImageFeatures) -> None:
        self._model, self._cache, self._images, self._upload = model, cache, images, model.device.upload

    def prefill(self, chunks: list[PrefillChunk]) -> None:
        tokens = np.concatenate([sequence.all_tokens()[start:end] for sequence, start, end in chunks])
        lengths, firsts = np.array([(end - start, start) for _, start, end in chunks]).T
        batch = self._pack(Mode.PREFILL, [chunk.sequence for chunk in chunks], self._upload(tokens), lengths, firsts)
        with self._model.use_full_weights(batch.full_weights):
            hidden, _ = self._model.forward(batch)
        for (sequence, start, end), row in zip(chunks, batch.starts.tolist(), strict=True):
            group = sequence.group
            first, last = group.unscored, min(end, len(group.command.prompt) - 1)
            if first < last:  # a copy, since a graph's next pass overwrites them
                group.hidden.append(hidden[row + first - start : row + last - start].clone())

    def decode(self, sequences: list[Sequence], steps: int, unread: list[Burst]) -> Burst:
        """Each step's tokens feed the next on the device, from the `unread` bursts too, so the host never waits."""
        model, commands = self._model, [sequence.group.command for sequence in sequences]
        firsts = np.array([sequence.cached + sequence.ahead for sequence in sequences])
        batch = self._pack(Mode.DECODE, sequences, self._last_tokens(sequences, unread), np.ones_like(firsts), firsts)
        top = max(command.top_logprobs for command in commands)
        asking = self._upload(np.flatnonzero([command.top_logprobs for command in commands])) if top else None
        reported, logprobs, lora = [], [], model.head.adapters(batch.segments)
        with model.use_full_weights(batch.full_weights):
            for step in range(steps):
                logits = model.head.logits(model.forward(batch).hidden, lora)
                if step == 0:  # while the device is busy with the first pass
                    chooser = Chooser(model, [command.params for command in commands])
                    tempering = Tempering(model, commands) if any(each.is_tempered for each in commands) else None
                    is_processed = any(sequence.group.is_processed for sequence in sequences)
                    keys = self._upload(np.array([sequence.key for sequence in sequences]))
                    drawn = chooser.draw_noise(keys, self._upload(firsts + np.arange(steps)[:, None]))
                scores = process(logits.values, sequences, self._upload) if is_processed else logits.values
                chosen = chooser.choose(scores, drawn[step])
                reported.append(chosen[:, None] if asking is None else _with_top(chosen, logits.values, asking, top))
                logprobs.append(
                    tempering.logprobs(logits, reported[-1]) if tempering else logits.logprobs(reported[-1])
                )
                batch = replace(batch, tokens=chosen, firsts=batch.firsts + 1)
                if batch.embeddings:  # a prompt ended in an image, whose last token that step took
                    offsets = self._images.offsets([each.group.images for each in sequences], batch.firsts)
                    batch = replace(batch, embeddings=None, rotary_positions=None, rotary_offsets=offsets)
        on_host = [model.device.download(torch.stack(by_step, 1)) for by_step in (reported, logprobs)]
        return Burst(sequences, batch.tokens, model.device.mark(), *on_host)

    def _last_tokens(self, sequences: list[Sequence], unread: list[Burst]) -> Tensor:
        rows = {s: row for row, s in enumerate(chain(*(burst.sequences for burst in unread)), start=len(sequences))}
        pairs = [(s.last_token, rows[s] if s.ahead else own) for own, s in enumerate(sequences)]
        read, sources = self._upload(np.array(pairs)).unbind(1)
        return torch.cat([read, *(burst.last for burst in unread)])[sources]

    def _pack(
        self, mode: Mode, sequences: list[Sequence], tokens: Tensor, lengths: Array, firsts: Array
    ) -> PackedBatch:
        seen = self._images.inputs([each.group.images for each in sequences], firsts, lengths, Cost.IDLE_SLOTS)
        counts = np.array([len(sequence.pages) for sequence in sequences])
        pages = np.fromiter(chain.from_iterable(sequence.pages for sequence in sequences), np.int64, counts.sum())
        shared = np.array([0, *map(_shared_tokens, sequences, sequences[1:])])
        states, private = (
            [each.state for each in sequences if each.state is not None],
            [each.private for each in sequences],
        )
        view = CacheView(
            self._cache.layers, self._cache.addresses(pages), np.cumsum(counts) - counts, shared, states, private
        )
        weights = (sequence.group.weights for sequence in sequences)
        segments = segments_of(zip(weights, lengths.tolist(), strict=True))
        return PackedBatch(mode, tokens, lengths, firsts, segments, view, **seen._asdict())


def _with_top(chosen: Tensor, logits: Tensor, rows: Tensor, top: int) -> Tensor:
    """The likeliest tokens are looked for only in the `rows` that ask for them."""
    if len(rows) == len(logits):
        return torch.cat([chosen[:, None], top_tokens(logits, top)], 1)
    tokens = chosen[:, None].repeat(1, 1 + top)
    tokens[rows, 1:] = top_tokens(logits[rows], top)
    return tokens


def _shared_tokens(first: Sequence, second: Sequence) -> int:
    """Two sequences share a run of pages from the start, and none after it."""
    pages = range(min(len(first.pages), len(second.pages)))
    if first.pages[0] != second.pages[0]:
        return 0
    return bisect_left(pages, True, key=lambda index: first.pages[index] != second.pages[index]) * PAGE_TOKENS
