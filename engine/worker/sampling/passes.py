"""Divides the spans that the scheduler has chosen among as few forward passes as possible."""

from collections import Counter
from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from engine.worker.batch.packed import LEAST_FILLING_ROWS
from engine.worker.request import Account
from engine.worker.sampling.sequences import Sequence

# This stands for the base model where a version's serial is expected.
BASE_SERIAL = -1


class Span(NamedTuple):
    """The positions of one sequence that a forward pass computes, from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int
    # These sequences draw their next token from the span's last row. They are its own sequence and any forks of it,
    # or none if the span only prefills.
    sampled: list[Sequence]
    # So many of its last rows are a draft. Its sequence then draws from those rows and from the one before them.
    draft_tokens: int = 0


class ForwardPass(NamedTuple):
    """Spans that run together. Each version's spans are adjacent."""

    spans: list[Span]
    has_prefill: bool
    # This is the number of tokens that each sequence decodes before the host reads any.
    steps: int
    # A pass that verifies drafts has an entry for each drafter: its sequences, and their draft tokens concatenated.
    drafts: Collection[tuple[list[Sequence], Tensor]] = ()
    # Such a pass draws no token, so it skips the KV-shared layers.
    only_fills_cache: bool = False

    @property
    def tokens(self) -> Counter[Account]:
        tokens = Counter[Account]()
        for span in self.spans:
            tokens[span.sequence.group.account] += span.end - span.start
        return tokens


def forward_passes(chunks: list[Span], decoding: list[Span], steps: int, can_mix: bool) -> list[ForwardPass]:
    """Returns the passes for a prefill's chunks and for the sequences that decode, which share one if they `can_mix`.

    All adapters share a pass with the base model. A fully fine-tuned version needs its own, and so do sequences with
    costly reports (very many top logprobs or stop strings), which take only one of the `steps`.
    """
    # The key of a pass is its weights, whether its reports are costly, and whether it is kept from the prefill.
    keyed = [((_full_serial(span), False, False), _serial(span), True, span) for span in chunks]
    keyed += [
        ((_full_serial(span), span.sequence.group.has_costly_reports, not can_mix), _serial(span), False, span)
        for span in decoding
    ]
    keyed.sort(key=lambda entry: entry[:2])
    passes = []
    for (_, is_costly, _), entries in groupby(keyed, key=lambda entry: entry[0]):
        _, _, is_chunk, spans = zip(*entries, strict=True)
        passes.append(ForwardPass(list(spans), any(is_chunk), 1 if is_costly else steps))
    return passes


def fill_cache_first(scheduled: ForwardPass) -> list[ForwardPass]:
    """Returns the passes that do this one's work on a model whose last layers write nothing to the cache.

    Only a row that draws a token needs those layers. So the others run first, in a pass that skips them.
    """
    filling = [span._replace(end=span.end - bool(span.sampled), sampled=[]) for span in scheduled.spans]
    filling = [span for span in filling if span.start < span.end]
    # A scored chunk needs every layer, and cannot run later, since another chunk may attend to the pages that it fills.
    is_scored = any(span.sequence.group.command.scoring for span in filling)
    if is_scored or sum(span.end - span.start for span in filling) < LEAST_FILLING_ROWS:
        return [scheduled]
    first = scheduled._replace(spans=filling, only_fills_cache=True)
    drawing = [span._replace(start=span.end - 1) for span in scheduled.spans if span.sampled]
    return [first, scheduled._replace(spans=drawing)] if drawing else [first]


def _serial(span: Span) -> int:
    cached = span.sequence.group.version
    return cached.serial if cached else BASE_SERIAL


def _full_serial(span: Span) -> int:
    cached = span.sequence.group.version
    return cached.serial if cached and cached.version.spec.rank == 0 else BASE_SERIAL
