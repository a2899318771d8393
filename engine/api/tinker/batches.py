"""Turns a protobuf `ForwardBackwardRequest` into a checked command.

The worker trusts the command, so every shape and value is checked here. Values are checked once for the whole batch,
which is faster than once for each datum.
"""

import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from engine.api.common.bodies import brief
from engine.api.common.checks import MAX_ELEMENTS, check_at_most, check_elements, check_token_ids
from engine.api.common.images import ONLY_INLINE, ImageReader
from engine.api.tinker import provenance, tensors
from engine.api.tinker.protobuf import messages
from engine.records.base import Array
from engine.records.errors import UserError
from engine.records.launch import ModelInfo
from engine.records.training import LOSSES, STABLE_REINFORCE, Batch, ForwardBackward

MAX_DATUMS = 16384

_TARGETS = "target_tokens"
_WEIGHTS = "weights"
_RATIO_MASK = "sequence_ratio_mask"
_REFUSED_LOSSES = {
    "custom": "custom losses run in the client; call forward_backward_custom",
}


def parse_request(body: bytes) -> Any:
    try:
        return messages.ForwardBackwardRequest.FromString(body)
    except DecodeError as error:
        raise UserError("the body is not a protobuf ForwardBackwardRequest; use tinker 0.25 or newer") from error


def has_images(request: Any) -> bool:
    return any(chunk.HasField("image") for datum in request.data for chunk in datum.model_input)


def forward_backward(request: Any, model: ModelInfo) -> ForwardBackward:
    """Returns the command for a request. Raises `UserError` if the request is wrong."""
    if request.head_losses:
        raise UserError("head_losses is not supported: this model has no further heads")
    size = request.ByteSize()
    # This also discards the unknown fields of nested messages.
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        raise UserError("the request sets a field that is newer than the server's tinker package, and not supported")
    loss = request.loss_fn
    if loss not in LOSSES:
        advice = _REFUSED_LOSSES.get(loss, f"the losses are {', '.join(LOSSES)}")
        raise UserError(f"the loss {brief(loss)} is not supported: {advice}")
    config = _loss_config(request)
    reader = ImageReader(model)
    batch = _batch(request.data, loss, model, reader)
    if loss == STABLE_REINFORCE:
        batch = provenance.with_sampled_marked(batch, request.data)
    return ForwardBackward(request.model_id, batch, loss, config, request.forward_only, images=reader.images)


def _loss_config(request: Any) -> dict[str, float | str]:
    """Returns the loss's settings, with defaults for those that the request leaves out."""
    _, defaults, choices = LOSSES[request.loss_fn]
    given = dict(request.loss_fn_config)
    for name, value in request.loss_fn_config_v2.items():
        given[name] = value.number if value.HasField("number") else value.text
    for name, value in given.items():
        if name not in defaults:
            takes = ", ".join(defaults) or "no settings"
            raise UserError(f"loss_fn_config has {brief(name)}, but {request.loss_fn} takes {takes}")
        if name in choices:
            if value not in choices[name]:
                raise UserError(f"loss_fn_config[{name!r}] is {brief(value)}, but must be {' or '.join(choices[name])}")
        elif isinstance(value, str) or not math.isfinite(value) or value < 0:
            raise UserError(f"loss_fn_config[{name!r}] is {brief(value)}, but must be a finite number, 0 or more")
    config = defaults | given
    low, high = float(config.get("clip_low_threshold", 0)), float(config.get("clip_high_threshold", 0))
    if low > high:
        raise UserError(f"clip_low_threshold is {low}, which is above clip_high_threshold, {high}")
    return config


def _batch(data: Any, loss: str, model: ModelInfo, reader: ImageReader) -> Batch:
    if not data:
        raise UserError("data is empty; it needs at least one datum")
    check_at_most(len(data), MAX_DATUMS, "the number of datums", "in one request")
    sequences: list[Array] = []
    columns: dict[str, list[Array]] = {name: [] for name in (_TARGETS, *LOSSES[loss].inputs)}
    widths: list[int] = []
    positions = 0
    widest = 1
    for index, datum in enumerate(data):
        reader.sequence_start = positions
        tokens = _tokens(datum.model_input, f"data[{index}].model_input", model, reader)
        inputs = _loss_inputs(datum, f"data[{index}].loss_fn_inputs", loss, len(tokens))
        sequences.append(tokens)
        for name, column in columns.items():
            column.append(inputs[name])
        widths.append(inputs[_TARGETS].shape[1] if inputs[_TARGETS].ndim == 2 else 0)
        positions += len(tokens)
        widest = max(widest, widths[-1])
        if positions * widest > MAX_ELEMENTS:
            check_elements(positions * widest, f"{_TARGETS}, at {widest} for each position,")

    targets = columns.pop(_TARGETS)
    batch = Batch(
        lengths=np.array([len(tokens) for tokens in sequences], np.int32),
        widths=np.array(widths, np.int32),
        tokens=np.concatenate(sequences),
        targets=_stacked(targets, widest, np.int64),
        inputs={name: _stacked(column, widest, np.float32) for name, column in columns.items()},
    )
    # The loops only run to name the datum, once the batch as a whole is known to be wrong.
    for ids, parts, name in ((batch.tokens, sequences, "model_input"), (batch.targets, targets, _TARGETS)):
        if ids.min() < 0 or ids.max() >= model.vocab_size:
            for index, part in enumerate(parts):
                check_token_ids(part, f"data[{index}].{name}", model)
    for name, values in batch.inputs.items():
        if not np.isfinite(values).all():
            for index, part in enumerate(columns[name]):
                _check_finite(part, f"data[{index}].{name}")
    return Batch(batch.lengths, batch.widths, batch.tokens, batch.targets.astype(np.int32), batch.inputs)


def _tokens(chunks: Any, field: str, model: ModelInfo, reader: ImageReader) -> Array:
    """Returns one datum's input tokens, with placeholder tokens for its images."""
    joined = bytearray()
    for index, chunk in enumerate(chunks):
        if (kind := chunk.WhichOneof("chunk")) == "encoded_text":
            joined += chunk.encoded_text.tokens
        elif kind == "image":
            joined += _image_tokens(chunk.image, f"{field}[{index}]", len(joined) // 4, reader).tobytes()
        else:
            raise UserError(f"{field} has a chunk of kind {kind}, which is not supported: {ONLY_INLINE}")
        if len(joined) % 4:
            raise UserError(f"{field} has a chunk that is not a whole number of int32 tokens")
    tokens = np.frombuffer(joined, "<i4")
    if not 0 < len(tokens) <= model.context_length:
        raise UserError(f"{field} has {len(tokens)} tokens, but a sequence has 1 to {model.context_length}")
    return tokens


def _image_tokens(image: Any, field: str, position: int, reader: ImageReader) -> Array:
    if image.HasField("override_dimensions"):
        raise UserError(f"{field}.override_dimensions is not supported: resize the image itself")
    expected_tokens = image.expected_tokens if image.HasField("expected_tokens") else None
    return np.array(reader.add(image.data, field, position, expected_tokens), "<i4")


def _loss_inputs(datum: Any, field: str, loss: str, length: int) -> dict[str, Array]:
    """Returns one datum's loss inputs by name, all in the shape of its targets."""
    names = {_TARGETS, *LOSSES[loss].inputs}
    given = datum.loss_fn_inputs
    if not names - {_WEIGHTS} <= set(given) <= names:
        raise UserError(f"{field} has {brief(sorted(given))}, but {loss} takes {sorted(names)}")
    if datum.head_loss_fn_inputs:
        raise UserError("head_loss_fn_inputs is not supported: this model has no further heads")
    inputs = {name: tensors.from_protobuf(given[name], f"{field}[{name!r}]") for name in sorted(given)}

    shape = inputs[_TARGETS].shape
    if inputs[_TARGETS].dtype.kind != "i":
        raise UserError(f"{field}[{_TARGETS!r}] must hold integers, not floats")
    if shape[0] != length or 0 in shape:
        raise UserError(f"{field}[{_TARGETS!r}] has the shape {list(shape)}, but model_input has {length} tokens")
    if len(shape) == 2 and loss != "cross_entropy":
        raise UserError(f"{field}[{_TARGETS!r}] has the shape {list(shape)}, but only cross_entropy takes [N, K]")
    for name, values in inputs.items():
        if values.shape != shape:
            raise UserError(f"{field}[{name!r}] has the shape {list(values.shape)}, but {_TARGETS} has {list(shape)}")
    if _WEIGHTS in names and _WEIGHTS not in inputs:
        inputs[_WEIGHTS] = np.ones(shape, np.float32)
    if _RATIO_MASK in inputs and not inputs[_RATIO_MASK].any():
        raise UserError(f"{field}[{_RATIO_MASK!r}] marks no token, so the sequence has no ratio")
    return inputs


def _stacked(parts: list[Array], width: int, dtype: type[np.generic]) -> Array:
    """Returns the parts as one table of shape [tokens, width], padded with zeros."""
    if width == 1:
        return np.concatenate(parts, axis=None, dtype=dtype)[:, None]
    table = np.zeros((sum(map(len, parts)), width), dtype)
    start = 0
    for part in parts:
        table[start : start + len(part), : part.size // len(part)] = part.reshape(len(part), -1)
        start += len(part)
    return table


def _check_finite(values: Array, field: str) -> None:
    if not (is_finite := np.isfinite(values)).all():
        place = np.argwhere(~is_finite)[0]
        raise UserError(f"{field}{place.tolist()} is {values[tuple(place)]}, but must be a finite number")
