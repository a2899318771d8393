"""Turns a datum's provenance spans into the sampler's data that `stable_reinforce` needs.

The values go into the command, and so into the journal. A replay therefore does not depend on the sampling records.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from engine.api.common.bodies import brief
from engine.records.base import Array
from engine.records.errors import UserError
from engine.records.launch import ModelInfo
from engine.records.sampling import Candidates, SamplingRecord
from engine.records.training import IS_SAMPLED, Batch, ForwardBackward
from engine.store import Run
from engine.store.sampling_records import SamplingRecords


class _SampledSpan(NamedTuple):
    """A range of a datum's loss inputs that holds the tokens of one sampled sequence."""

    field: str
    sequence_id: str
    offset: int
    # These count from the start of the batch, not of the datum.
    rows: slice


def with_sampled_marked(batch: Batch, data: Any) -> Batch:
    """Returns the batch with a further loss input that says which tokens were sampled."""
    is_sampled = np.zeros(len(batch.tokens), bool)
    has_advantage = batch.inputs["advantages"][:, 0] != 0
    for span in _sampled_spans(data, batch.lengths):
        is_sampled[span.rows] = True
    if (is_misplaced := has_advantage & ~is_sampled).any():
        row = is_misplaced.argmax()
        index = int(np.searchsorted(batch.lengths.cumsum(), row, "right"))
        raise UserError(
            f"data[{index}].advantages[{row - batch.lengths[:index].sum()}] is not zero, but lies under a prompt "
            "span: stable_reinforce allows an advantage only on sampled tokens"
        )
    return replace(batch, inputs=batch.inputs | {IS_SAMPLED: is_sampled[:, None]})


def with_sampler_top(
    command: ForwardBackward, run: Run, model: ModelInfo, data: Any, records: SamplingRecords
) -> ForwardBackward:
    """Adds the sampler's likeliest tokens at each position that has an advantage, from the session's records."""
    batch = command.batch
    tokens = []
    logprobs = []
    spans = list(_sampled_spans(data, batch.lengths))
    has_advantage = batch.inputs["advantages"][:, 0] != 0
    found = records.use(run.session_id or "", {span.sequence_id for span in spans})
    for span in spans:
        record = found.get(span.sequence_id)
        needed = has_advantage[span.rows]
        _check_span(span, record, batch.targets[span.rows, 0], needed.any())
        if record and needed.any():
            rows = slice(None) if needed.all() else needed
            tokens.append(record.top.tokens[rows])
            logprobs.append(record.top.logprobs[rows])
    top = Candidates(np.concatenate(tokens), np.concatenate(logprobs)) if tokens else None
    if top and top.tokens.max() >= model.vocab_size:
        raise UserError(f"the sequences were sampled from a model with a larger vocabulary than {model.name}'s")
    return replace(command, batch=replace(batch, sampler_top=top))


def _sampled_spans(data: Any, lengths: Array) -> Iterator[_SampledSpan]:
    start = 0
    for index, (datum, length) in enumerate(zip(data, lengths.tolist(), strict=True)):
        _tiling(datum.model_input_spans, length, f"data[{index}].model_input_spans")
        field = f"data[{index}].loss_fn_input_spans"
        for place, (kind, span) in enumerate(_tiling(datum.loss_fn_input_spans, length, field)):
            if kind == "sampled_tokens" and span.length:
                yield _SampledSpan(
                    f"{field}[{place}]", span.sequence_id, span.offset, slice(start, start + span.length)
                )
            start += span.length


def _tiling(messages: Any, length: int, field: str) -> list[tuple[str, Any]]:
    """Returns each span's kind and contents, after checking that the spans cover the datum exactly."""
    if not messages:
        raise UserError(f"{field} is missing, and stable_reinforce needs it: see Datum.with_provenance")
    spans = []
    for place, message in enumerate(messages):
        kind = message.WhichOneof("span")
        span = kind and getattr(message, kind)
        if span is None or not span.sequence_id or span.offset < 0 or span.length < 0:
            raise UserError(f"{field}[{place}] needs a kind, a sequence_id, and an offset and a length of 0 or more")
        spans.append((kind, span))
    if (covered := sum(span.length for _, span in spans)) != length:
        raise UserError(f"{field} covers {covered} positions, but the datum has {length}")
    return spans


def _check_span(span: _SampledSpan, record: SamplingRecord | None, targets: Array, has_advantage: bool) -> None:
    named = f"{span.field} names the sequence {brief(span.sequence_id)}"
    if record is None and has_advantage:
        raise UserError(
            f"{named}, of which this session has no record: make the sampling client with record_stability_info=True, "
            "from the same ServiceClient, or open the rollout with it. A record lasts a day from its last use, or an "
            "hour if your disk quota is full"
        )
    if span.offset or (record and len(targets) != len(record.tokens)):
        whole = f"all its {len(record.tokens)} tokens" if record else "all of it"
        raise UserError(f"{named} with offset {span.offset} and length {len(targets)}, but must cover {whole}")
    if record and (differs := targets != record.tokens).any():
        at = differs.argmax()
        raise UserError(f"{named}, whose token {at} is {record.tokens[at]}, but target_tokens has {targets[at]} there")
