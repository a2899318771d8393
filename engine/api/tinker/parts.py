"""Sets the limits at which the SDK cuts a batch into several requests, and measures each request against them.

Nothing on the wire marks the parts of one batch. Scheduling uses these measurements to tell whether more may follow.
"""

from typing import Any
from zlib import crc32

from engine.api.common.settings import ApiSettings
from engine.records.accumulation import BatchPart

# This is a prime, so that a user's own batch is unlikely to end exactly where the SDK would have cut it.
PART_DATUMS = 4093
# This is the SDK's own default.
_PART_BYTES = 5_000_000


def part_bytes(settings: ApiSettings) -> int:
    """Returns the size at which the SDK is told to cut, which is at most half of the largest body."""
    return min(_PART_BYTES, settings.max_body_mb << 19)


def part_of(request: Any, settings: ApiSettings, started_at: float) -> BatchPart:
    """Returns the measurements of a protobuf `ForwardBackwardRequest`, which need not be valid."""
    sizes = [_datum_bytes(datum) for datum in request.data[: PART_DATUMS + 1]]
    room_bytes = -1 if len(sizes) == PART_DATUMS else part_bytes(settings) - sum(sizes)
    is_uncut = len(sizes) > PART_DATUMS or (len(sizes) > 1 and sum(sizes) > part_bytes(settings))
    return BatchPart(
        objective=str(crc32(repr((request.loss_fn, sorted(request.loss_fn_config.items()))).encode())),
        forward_only=request.forward_only,
        datums=len(request.data),
        first_bytes=sizes[0] if sizes else 0,
        room_bytes=None if is_uncut else room_bytes,
        started_at=started_at,
    )


def _datum_bytes(datum: Any) -> int:
    """Returns the size that the SDK counts, which is that of the arrays and files alone."""
    size = 0
    for chunk in datum.model_input:
        size += len(chunk.encoded_text.tokens) or len(chunk.image.data)
    for tensor in datum.loss_fn_inputs.values():
        if not (dense := len(tensor.dense)):
            sparse = tensor.sparse_csr
            size += len(sparse.values) + len(sparse.crow_indices) + len(sparse.col_indices)
        size += dense
    return size
