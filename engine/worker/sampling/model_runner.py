"""Runs the sampler's forward passes. It turns spans into packed batches, and hidden states into tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.records.base import Array
from engine.worker.batch.packed import Mode, PackedBatch, Segment, segments_of
from engine.worker.kernels.interface import LogitProcessors
from engine.worker.kernels.tables import cut
from engine.worker.memory.budget import Cost
from engine.worker.memory.image_features import ImageFeatures
from engine.worker.model.model import Model
from engine.worker.sampling.cache_manager import CacheManager
from engine.worker.sampling.drafter import UnreadDraws
from engine.worker.sampling.head_runner import Drawn, EagerHead, GraphedHead
from engine.worker.sampling.passes import ForwardPass, Span
from engine.worker.sampling.sequences import Sequence


class RowInputs(NamedTuple):
    """The input tokens of a verification's rows, which reach the host before the forward pass starts."""

    on_device: Tensor
    downloaded: Tensor
    wait: Callable[[], None]

    def read(self) -> Array:
        self.wait()
        return self.downloaded.numpy()


@dataclass(frozen=True)
class LaunchedPass:
    """A forward pass that has been launched, and the rows of it from which tokens are still to be drawn."""

    scheduled: ForwardPass
    batch: PackedBatch
    # The other fields have a row for each of these.
    sequences: list[Sequence]
    hidden: Tensor
    positions: Array
    segments: list[Segment]
    # These are the rows' input tokens. They are given only with drafts.
    inputs: RowInputs | None = None
    # If further steps follow and are observed, this is a copy of the first step's states.
    observed: Tensor | None = None

    @cached_property
    def row_counts(self) -> Array:
        """The number of rows of each sequence that draws, in order."""
        return np.array([1 + span.draft_tokens for span in self.scheduled.spans for _ in span.sampled])

    @cached_property
    def drawing(self) -> list[Sequence]:
        """The sequences that draw, each only once."""
        return [sequence for span in self.scheduled.spans for sequence in span.sampled]

    def read_drafts(self) -> dict[Sequence, list[int]]:
        """Returns the sequences' drafts. It waits for their drafters, but not for the forward pass."""
        if self.inputs is None:
            return {}
        by_sequence = np.split(self.inputs.read(), self.row_counts.cumsum()[:-1])
        return {sequence: own[1:].tolist() for sequence, own in zip(self.drawing, by_sequence, strict=True)}

    def unread(self, drawn: Tensor) -> UnreadDraws:
        counts = self.row_counts
        inputs = self.inputs.on_device if self.inputs else drawn
        return UnreadDraws(self.drawing, counts.cumsum() - counts, counts, inputs, drawn)


class MultiStepDecode(NamedTuple):
    """Decode steps that were launched together, and that the device may still be working on."""

    sequences: list[Sequence]
    # The last step's tokens stay on the device, as the input of the next decode.
    last_tokens: Tensor  # [sequences]
    wait: Callable[[], None]
    # These two are on the host once `wait` returns. Each step has the chosen token, and then the likeliest k.
    tokens: Tensor  # [sequences, steps, 1 + k]
    logprobs: Tensor  # [sequences, steps, 1 + k]
    # This says whether a mask changed each row's token. It is None without masks.
    overridden: Tensor | None  # bool [sequences, steps]
    # After a verification, this is the number of each sequence's steps that count: its accepted drafts and one more.
    token_counts: list[int] | None = None


class ModelRunner:
    """Launches a pass in two halves: `forward` runs the decoder, and `sample` draws the tokens."""

    def __init__(
        self,
        model: Model,
        cache_manager: CacheManager,
        images: ImageFeatures,
        observe: Callable[[list[Sequence], PackedBatch, Tensor], None] | None,
    ) -> None:
        """`observe` is given each forward pass's sequences, batch and hidden states, once for all of its steps."""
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
        rows = _drawing_rows(spans, batch) if scheduled.has_prefill else None
        inputs = None
        if scheduled.drafts:
            own = tokens if rows is None else tokens.index_select(0, self._upload(rows))
            inputs = RowInputs(own, self._model.device.download(own), self._model.device.mark())
        with self._model.use_full_weights(batch.full_weights):
            result = self._model.forward(batch)
        hidden = result.hidden
        if self._observe and scheduled.steps == 1:
            self._observe(sequences, batch, result.for_drafts)
        observed = result.for_drafts.clone() if self._observe and scheduled.steps > 1 else None
        by_row = [sequence for span in spans for sequence in span.sampled * (1 + span.draft_tokens)]
        if rows is None:
            # A CUDA graph's next replay overwrites the hidden states.
            kept = hidden if is_alone else hidden.clone()
            return LaunchedPass(scheduled, batch, by_row, kept, batch.positions, list(batch.segments), inputs, observed)

        for span, row in zip(spans, batch.starts.tolist(), strict=True):
            group = span.sequence.group
            first, last = group.first_unscored, min(span.end, len(group.command.prompt) - 1)
            if first < last:
                group.unscored_hidden.append(hidden[row + first - span.start : row + last - span.start].clone())
        segments = segments_of((sequence.group.weights, 1) for sequence in by_row)
        kept = hidden.index_select(0, self._upload(rows)) if by_row else hidden[:0]
        return LaunchedPass(scheduled, batch, by_row, kept, batch.positions[rows], segments, inputs, observed)

    def sample(self, launched: LaunchedPass, processors: LogitProcessors | None) -> MultiStepDecode:
        """Draws the pass's tokens, and launches its further steps.

        Each step's tokens feed the next on the device, so the host never waits.
        """
        model = self._model
        sequences, segments = launched.sequences, launched.segments
        head: GraphedHead | EagerHead
        if self._graphed_head and self._graphed_head.accepts(sequences):
            head = self._graphed_head.start(sequences, segments)
        else:
            head = EagerHead(model, sequences, segments, processors)
        with model.use_full_weights(launched.batch.full_weights):
            head.move_to(launched.positions)
            drawn = [head.draw(launched.hidden)]
            if launched.scheduled.steps > 1:
                drawn += self._further_steps(launched, head, drawn[0])
        download, last = model.device.download, drawn[-1]
        tokens = download(torch.stack([each.tokens for each in drawn], 1))
        logprobs = download(torch.stack([each.logprobs for each in drawn], 1))
        overridden = None if last.overridden is None else download(last.overridden[:, None])
        last_tokens = last.tokens[:, 0].contiguous()
        return MultiStepDecode(sequences, last_tokens, model.device.mark(), tokens, logprobs, overridden)

    def _further_steps(self, launched: LaunchedPass, head: GraphedHead | EagerHead, first: Drawn) -> list[Drawn]:
        """Launches the steps of a multi-step decode after its first, and then has all of them observed as one pass."""
        batch, sequences, steps = launched.batch, launched.sequences, launched.scheduled.steps
        drawn, inputs = [first], [batch.tokens]
        # A CUDA graph's next replay overwrites the hidden states, so an observer needs copies.
        states = [] if launched.observed is None else [launched.observed]
        for _ in range(1, steps):
            batch = replace(batch, tokens=drawn[-1].tokens[:, 0].contiguous(), firsts=batch.firsts + 1)
            if batch.embeddings:
                # A prompt ended in an image, whose last token was the first step's input. Later inputs are text.
                offsets = self._images.offsets([each.group.images for each in sequences], batch.firsts)
                batch = replace(batch, embeddings=None, rotary_positions=None, rotary_offsets=offsets)
            head.move_to(batch.firsts)
            result = self._model.forward(batch)
            drawn.append(head.draw(result.hidden))
            if self._observe:
                inputs.append(batch.tokens)
                states.append(result.for_drafts.clone())
        if self._observe:
            tokens, lengths = torch.stack(inputs, 1).flatten(), batch.lengths * steps
            segments = [Segment(start * steps, end * steps, weights) for start, end, weights in batch.segments]
            together = PackedBatch(Mode.DECODE, tokens, lengths, launched.batch.firsts, segments, batch.cache)
            self._observe(sequences, together, torch.stack(states, 1).flatten(0, 1))
        return drawn[1:]

    def _tokens_with_drafts(self, scheduled: ForwardPass) -> Tensor:
        """Returns the spans' tokens on the device, with their drafts, which the host has not seen."""
        known: list[int] = []
        rows: dict[Sequence, range] = {}
        for span in scheduled.spans:
            known.extend(_known_tokens(span))
            rows[span.sequence] = range(len(known), len(known) + span.draft_tokens)
            known += [0] * span.draft_tokens
        drafted = [row for sequences, _ in scheduled.drafts for sequence in sequences for row in rows[sequence]]
        tokens, places = self._upload(np.array(known + drafted, np.int64)).tensor_split([len(known)])
        return tokens.index_copy(0, places, torch.cat([draft for _, draft in scheduled.drafts]))

    def _input_tokens(self, spans: list[Span], in_flight: list[MultiStepDecode]) -> Tensor:
        """Returns the spans' tokens on the device. A token that the host has yet to read comes from `in_flight`."""
        awaited = [span.sequence for span in spans if span.sequence.in_flight_tokens and not span.sequence.read_tokens]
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
        mode = Mode.PREFILL if scheduled.has_prefill and len(tokens) > len(spans) else Mode.DECODE
        return PackedBatch(
            mode,
            tokens,
            lengths,
            firsts,
            segments,
            view,
            only_fills_cache=scheduled.only_fills_cache,
            **image_inputs._asdict(),
        )


def accepted_steps(
    launched: LaunchedPass, by_row: MultiStepDecode, most_rows: Mapping[Sequence, int]
) -> MultiStepDecode:
    """Waits for the draws of a pass that may have drafts, and returns the rows that count as each sequence's steps.

    A sequence in `most_rows` has had its logit processors prepared for only so many of its rows.
    """
    lengths = launched.row_counts
    starts = lengths.cumsum() - lengths
    by_row.wait()
    drawn = by_row.tokens.numpy()[:, 0]
    # A sequence's last valid row is the first whose draw differs from the next row's input.
    is_last = np.ones(len(drawn), np.bool_)
    if launched.inputs:
        is_last[:-1] = drawn[:-1, 0] != launched.inputs.read()[1:]
    usable = list(map(most_rows.get, launched.drawing, lengths.tolist())) if most_rows else lengths
    is_last[starts + usable - 1] = True
    candidates = np.flatnonzero(is_last)
    lasts = candidates[candidates.searchsorted(starts)]
    counts = lasts + 1 - starts
    rows = np.minimum(starts[:, None] + np.arange(counts.max()), lasts[:, None])
    return MultiStepDecode(
        sequences=launched.drawing,
        last_tokens=torch.from_numpy(drawn[lasts, 0]),
        wait=by_row.wait,
        tokens=torch.from_numpy(drawn[rows]),
        logprobs=torch.from_numpy(by_row.logprobs.numpy()[rows, 0]),
        overridden=None if by_row.overridden is None else torch.from_numpy(by_row.overridden.numpy()[rows, 0]),
        token_counts=counts.tolist(),
    )


def _drawing_rows(spans: list[Span], batch: PackedBatch) -> Array:
    """Returns the row of the batch that each draw comes from. Forks draw from the same row as their parent."""
    depths = np.array([span.draft_tokens for span in spans])
    owners, within = cut(np.array([len(span.sampled) for span in spans]) + depths, 1)
    rows: Array = (batch.ends - 1 - depths)[owners] + np.minimum(within, depths[owners])
    return rows


def _known_tokens(span: Span) -> Array | list[int]:
    """Returns the span's tokens, with -1 for one that the host has yet to read."""
    sequence, start, end, *_ = span
    if sequence.in_flight_tokens:
        return sequence.read_tokens[-1:] or [-1]
    return [sequence.last_token] if start == len(sequence) - 1 else sequence.all_tokens()[start:end]
