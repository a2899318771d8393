"""Encodes outcomes as the SDK reads them: protobuf for tensors, and JSON for the rest and for every error."""

import itertools
import math
from typing import Any

import numpy as np
from fastapi import Response

from engine.api.common.bodies import json_reply
from engine.api.tinker import tensors
from engine.api.tinker.protobuf import CONTENT_TYPE, messages
from engine.api.tinker.samples import PromptReport
from engine.records.base import Array, decode
from engine.records.errors import Failure
from engine.records.requests import CheckpointSaved, Outcome, RunReady, SamplerReady
from engine.records.sampling import Candidates, PromptScores, Samples
from engine.records.training import Logprobs, Stepped

# The SDK reads a top-k entry with this logprob and token 0 as empty.
_NO_LOGPROB = -99999.0
_STOP_REASONS = {"stop": messages.STOP_REASON_STOP, "length": messages.STOP_REASON_LENGTH}
_SAVE_TYPES = {
    "weights": "save_weights",
    "sampler_weights": "save_weights_for_sampler",
    "external_weights": "save_weights_external",
}


def reply(outcome: Outcome, note: bytes | None) -> Response:
    """Returns the response for an outcome. For a sample, `note` is its encoded `PromptReport`."""
    match outcome:
        case Logprobs():
            return Response(_logprobs(outcome), media_type=CONTENT_TYPE)
        case Samples():
            return Response(_samples(outcome, note), media_type=CONTENT_TYPE)
        case Stepped(step, grad_norm):
            # A result stored in format 1 may have a norm that JSON cannot spell. The SDK reads the string as a float.
            norm = grad_norm if math.isfinite(grad_norm) else str(grad_norm)
            return json_reply({"metrics": {"grad_norm:mean": norm, "unclipped_grad_l2:mean": norm, "step:max": step}})
        case RunReady(run_id, None):
            return json_reply({"type": "create_model", "model_id": run_id})
        case RunReady(run_id, path):
            return json_reply({"type": "load_weights", "model_id": run_id, "path": path})
        case CheckpointSaved(kind, path):
            return json_reply({"type": _SAVE_TYPES[kind], "path": path})
        case SamplerReady(sampler_id):
            return json_reply({"type": "save_weights_for_sampler", "sampling_session_id": sampler_id})
        case Failure(kind, message):
            return json_reply({"error": message, "category": "user" if kind == "user" else "server"})


def _logprobs(result: Logprobs) -> bytes:
    output = messages.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": result.loss})
    fields = {"logprobs": result.logprobs}
    if result.elementwise_loss is not None:
        fields["elementwise_loss"] = result.elementwise_loss
    start = 0
    # A record has one trailing shape, so each run of datums of one width gets its own.
    datums = zip(result.lengths.tolist(), result.widths.tolist(), strict=True)
    for width, run in itertools.groupby(datums, key=lambda datum: datum[1]):
        ends = np.cumsum([0, *(length for length, _ in run)], dtype=np.int64)
        record = output.loss_fn_outputs.add(num_datums=len(ends) - 1)
        for name, values in fields.items():
            rows = values[start : start + ends[-1], : max(width, 1)]
            tensor = record.fields[name]
            tensor.dtype = messages.DTYPE_FLOAT32
            tensor.data = _floats(rows)
            tensor.offsets = (ends * rows.shape[1] * 4).tobytes()
            if width:
                tensor.trailing_shape.append(width)
        start += ends[-1]
    return bytes(output.SerializeToString())


def _samples(result: Samples, note: bytes | None) -> bytes:
    output = messages.SampleResponse(prompt_cache_hit_tokens=result.cached_tokens)
    for completion in result.completions:
        sequence = output.sequences.add(
            stop_reason=_STOP_REASONS[completion.stop_reason or "length"],
            tokens=completion.tokens.astype("<i4", copy=False).tobytes(),
            logprobs=_floats(completion.logprobs),
        )
        if completion.top is not None:
            _set_top(sequence.topk_sampled_logprobs, completion.top, skipped=0, blank=0)
    if result.scores is not None and note is not None:
        _set_scores(output, result.scores, decode(note, PromptReport))
    return bytes(output.SerializeToString())


def _set_scores(output: Any, scores: PromptScores, report: PromptReport) -> None:
    skipped = report.first - scores.first
    if report.logprobs:
        output.prompt_logprobs = _floats(np.concatenate([np.full(report.first, np.nan), scores.logprobs[skipped:]]))
    if scores.top is not None:
        _set_top(output.topk_prompt_logprobs, scores.top, skipped, blank=report.first)
    if scores.draws is not None:
        _set_dense(output.prompt_alt_tokens.tokens, scores.draws.tokens.astype("<i8"), messages.DTYPE_INT64)
        _set_dense(output.prompt_alt_tokens.logprobs, scores.draws.logprobs.astype("<f4"), messages.DTYPE_FLOAT32)
    if scores.targets is None:
        return
    tensor = output.target_prompt_logprobs
    if report.row_starts is None or report.columns is None:
        _set_dense(tensor, scores.targets.astype("<f4"), messages.DTYPE_FLOAT32)
        return
    tensor.dtype = messages.DTYPE_FLOAT32
    tensor.shape.extend([len(scores.targets), report.width])
    tensor.sparse_csr.values = _floats(
        scores.targets[tensors.listed_elements(report.row_starts, scores.targets.shape[1])]
    )
    tensor.sparse_csr.crow_indices = report.row_starts.tobytes()
    tensor.sparse_csr.col_indices = report.columns.tobytes()


def _set_top(table: Any, top: Candidates, skipped: int, blank: int) -> None:
    """Fills a top-k table with `blank` empty rows, followed by the rows of `top` after the first `skipped`."""
    padding = ((blank, 0), (0, 0))
    tokens = np.pad(top.tokens[skipped:], padding)
    table.length, table.k = tokens.shape
    table.token_ids = tokens.astype("<i4", copy=False).tobytes()
    table.logprobs = _floats(np.pad(top.logprobs[skipped:], padding, constant_values=_NO_LOGPROB))


def _set_dense(tensor: Any, values: Array, dtype: int) -> None:
    tensor.dtype = dtype
    tensor.shape.extend(values.shape)
    tensor.dense = values.tobytes()


def _floats(values: Array) -> bytes:
    return values.astype("<f4", copy=False).tobytes()
