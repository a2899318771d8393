"""Runs the sampler's forward passes. It turns spans into packed batches, and hidden states into tokens."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import Mode, PackedBatch, Segment, segments_of
from engine.worker.kernels.interface import LogitProcessors
from engine.worker.memory.budget import Cost
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.model.model import Model
from engine.worker.sampling.cache_manager import CacheManager
from engine.worker.sampling.head_runner import EagerHead, GraphedHead
from engine.worker.sampling.passes import ForwardPass, Span
from engine.worker.sampling.sequences import Sequence


class LaunchedPass(NamedTuple):
    """A forward pass that has been launched, and the rows of it from which tokens are still to be drawn."""

    scheduled: ForwardPass
    batch: PackedBatch
    # The other fields have a row for each of these.
    sequences: list[Sequence]
    hidden: Tensor
    positions: Array
    segments: list[Segment]


class MultiStepDecode(NamedTuple):
    """Decode steps that were launched together, and that the device may still be working on."""

    sequences: list[Sequence]
    # The last step's tokens stay on the device, as the input of the next decode.
    last_tokens: Tensor  # [sequences]
    wait: Callable[[], None]
    # These two are on the host once `wait` returns. Each step has the chosen token, and then the likeliest k.
    tokens: Tensor  # [sequences, steps, 1 + k]
    logprobs: Tensor  # [sequences, steps, 1 + k]
    # This says whether a mask changed each row's token. It is None without masks, and with them there is one step.
    overridden: Tensor | None  # bool [sequences]
    # After a verification, this is the number of each sequence's steps that count: its accepted drafts and one more.
    token_counts: list[int] | None = None


class ModelRunner:
    """Launches a pass in two halves: `forward` runs the decoder, and `sample` or `verify` draws the tokens."""

    def __init__(
        self,
        model: Model,
        cache_manager: CacheManager,
        images: ImageFeatures,
        observe: Callable[[list[Sequence], PackedBatch, Tensor], None],
    ) -> None:
        """`observe` is given each forward pass's sequences, batch and hidden states."""
        self._observe = observe
        self._model = model
        self._cache_manager = cache_manager
        self._images = images
        self._upload = model.device.upload
        self._graphed_head: GraphedHead | None = None

    def capture(self, max_sequences: int) -> None:
        """Captures the head's CUDA graphs, if the model uses graphs."""
        if self._model.graphs:
            self._graphed_head = GraphedHead(self._model, self._model.graphs.tables, max_sequences)

    def forward(self, scheduled: ForwardPass, in_flight: list[MultiStepDecode], is_alone: bool) -> LaunchedPass:
        """Launches the pass up to its hidden states. It `is_alone` if no other runs before its `sample` has ended."""
        spans = scheduled.spans
        sequences = [span.sequence for span in spans]
        tokens = self._tokens_with_drafts(scheduled) if scheduled.drafts else self._input_tokens(spans, in_flight)
        batch = self._pack(scheduled, tokens)
        with self._model.use_full_weights(batch.full_weights):
            hidden = self._hidden_states(sequences, batch)
        if not scheduled.has_prefill:
            # A CUDA graph's next replay overwrites the hidden states.
            kept = hidden if is_alone else hidden.clone()
            if scheduled.drafts:
                by_row = [sequence for sequence, start, end, _ in spans for _ in range(start, end)]
                return LaunchedPass(scheduled, batch, by_row, kept, batch.positions, list(batch.segments))
            return LaunchedPass(scheduled, batch, sequences, kept, batch.firsts, list(batch.segments))

        for (sequence, start, end, _), row in zip(spans, batch.starts.tolist(), strict=True):
            group = sequence.group
            first, last = group.first_unscored, min(end, len(group.command.prompt) - 1)
            if first < last:
                group.unscored_hidden.append(hidden[row + first - start : row + last - start].clone())
        sequences = [sequence for span in spans for sequence in span.sampled]
        rows = np.repeat(batch.ends - 1, [len(span.sampled) for span in spans])
        segments = segments_of((sequence.group.weights, 1) for sequence in sequences)
        kept = hidden.index_select(0, self._upload(rows)) if sequences else hidden[:0]
        return LaunchedPass(scheduled, batch, sequences, kept, batch.positions[rows], segments)

    def sample(self, launched: LaunchedPass, processors: LogitProcessors | None) -> MultiStepDecode:
        """Draws the pass's tokens, and launches its further steps.

        Each step's tokens feed the next on the device, so the host never waits.
        """
        model = self._model
        scheduled, batch, sequences, hidden, positions, segments = launched
        head: GraphedHead | EagerHead
        if self._graphed_head and self._graphed_head.accepts(sequences):
            head = self._graphed_head.start(sequences, segments)
        else:
            head = EagerHead(model, sequences, segments, processors)
        with model.use_full_weights(batch.full_weights):
            head.move_to(positions)
            drawn = [head.draw(hidden)]
            for _ in range(1, scheduled.steps):
                batch = replace(batch, tokens=drawn[-1].tokens[:, 0].contiguous(), firsts=batch.firsts + 1)
                if batch.embeddings:
                    # A prompt ended in an image, whose last token was the first step's input. Later inputs are text.
                    offsets = self._images.offsets([each.group.images for each in sequences], batch.firsts)
                    batch = replace(batch, embeddings=None, rotary_positions=None, rotary_offsets=offsets)
                head.move_to(batch.firsts)
                drawn.append(head.draw(self._hidden_states(sequences, batch)))
        download, last = model.device.download, drawn[-1]
        tokens = download(torch.stack([each.tokens for each in drawn], 1))
        logprobs = download(torch.stack([each.logprobs for each in drawn], 1))
        overridden = None if last.overridden is None else download(last.overridden)
        last_tokens = last.tokens[:, 0].contiguous()
        return MultiStepDecode(sequences, last_tokens, model.device.mark(), tokens, logprobs, overridden)

    def verify(self, launched: LaunchedPass, processors: LogitProcessors | None) -> MultiStepDecode:
        """Draws a token from every row of a pass with drafts, waits for them, and returns each span's as its steps."""
        batch = launched.batch
        downloaded = self._model.device.download(batch.tokens)
        by_row = self.sample(launched, processors)
        by_row.wait()
        inputs, drawn = downloaded.numpy(), by_row.tokens.numpy()[:, 0]
        # A span's last valid row is the first whose draw differs from the next row's input.
        is_last = np.append(drawn[:-1, 0] != inputs[1:], True)
        is_last[batch.ends - 1] = True
        candidates = np.flatnonzero(is_last)
        lasts = candidates[candidates.searchsorted(batch.starts)]
        counts = lasts + 1 - batch.starts
        rows = np.minimum(batch.starts[:, None] + np.arange(counts.max()), lasts[:, None])
        return MultiStepDecode(
            sequences=[span.sequence for span in launched.scheduled.spans],
            last_tokens=torch.from_numpy(drawn[lasts, 0]),
            wait=by_row.wait,
            tokens=torch.from_numpy(drawn[rows]),
            logprobs=torch.from_numpy(by_row.logprobs.numpy()[rows, 0]),
            overridden=None if by_row.overridden is None else by_row.overridden[batch.starts],
            token_counts=counts.tolist(),
        )

    def _hidden_states(self, sequences: list[Sequence], batch: PackedBatch) -> Tensor:
        hidden = self._model.forward(batch).hidden
        self._observe(sequences, batch, hidden)
        return hidden

    def _tokens_with_drafts(self, scheduled: ForwardPass) -> Tensor:
        """Returns each sequence's last token followed by its draft, which the host has not seen."""
        rows: dict[Sequence, range] = {}
        end = 0
        for span in scheduled.spans:
            rows[span.sequence] = range(end, end + span.end - span.start)
            end = rows[span.sequence].stop
        known = np.zeros(end, np.int64)
        known[[own.start for own in rows.values()]] = [sequence.last_token for sequence in rows]
        drafted = [row for sequences, _ in scheduled.drafts for sequence in sequences for row in rows[sequence][1:]]
        tokens, places = self._upload(np.concatenate([known, drafted])).tensor_split([end])
        return tokens.index_copy(0, places, torch.cat([draft for _, draft in scheduled.drafts]))

    def _input_tokens(self, spans: list[Span], in_flight: list[MultiStepDecode]) -> Tensor:
        """Returns the spans' tokens on the device. A token that the host has yet to read comes from `in_flight`."""
        awaited = [span.sequence for span in spans if span.sequence.in_flight_tokens]
        if len(in_flight) == 1 and len(awaited) == len(spans) and awaited == in_flight[0].sequences:
            return in_flight[0].last_tokens
        known = np.concatenate([_known_tokens(span) for span in spans], dtype=np.int64)
        if not awaited:
            return self._upload(known)
        # The tokens are gathered from a table that has those that the host knows, and then those in flight.
        launched = chain.from_iterable(decode.sequences for decode in in_flight)
        rows = {sequence: row for row, sequence in enumerate(launched, start=len(known))}
        sources = np.arange(len(known))
        sources[known < 0] = [rows[sequence] for sequence in awaited]
        table, indices = self._upload(np.stack([known, sources]))
        return torch.cat([table, *(decode.last_tokens for decode in in_flight)]).index_select(0, indices)

    def _pack(self, scheduled: ForwardPass, tokens: Tensor) -> PackedBatch:
        spans = scheduled.spans
        sequences = [span.sequence for span in spans]
        firsts = np.array([span.start for span in spans])
        lengths = np.array([span.end for span in spans]) - firsts
        image_inputs = self._images.inputs([each.group.images for each in sequences], firsts, lengths, Cost.IDLE_SLOTS)
        view = self._cache_manager.view(sequences)
        # A span can share a page that it has yet to fill itself.
        view.shared[1:] = np.minimum(view.shared[1:], np.minimum(firsts[1:], firsts[:-1]))
        weights = (sequence.group.weights for sequence in sequences)
        segments = segments_of(zip(weights, lengths.tolist(), strict=True))
        mode = Mode.DECODE if scheduled.drafts or len(tokens) == len(spans) else Mode.PREFILL
        return PackedBatch(mode, tokens, lengths, firsts, segments, view, **image_inputs._asdict())


def _known_tokens(span: Span) -> Array | list[int]:
    """Returns the span's tokens, with -1 for one that is in flight."""
    sequence, start, end, _ = span
    if sequence.in_flight_tokens:
        return [-1]
    return [sequence.last_token] if start == len(sequence) - 1 else sequence.all_tokens()[start:end]
