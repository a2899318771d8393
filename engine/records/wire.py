"""The server and a worker exchange these records over TCP, each prefixed with its length.

The server opens with a frame that holds the worker's secret as plain bytes, then sends `Call`s. Each gets one
final `Reply` with its id, in any order.
"""

import struct
from typing import Any, BinaryIO, TypeAlias

from msgspec import field

from engine.records.base import Record, decode, encode
from engine.records.errors import Failure
from engine.records.replicas import CloseGuest, NotInMemory, OpenGuest, SendVersion, SubBatchScores
from engine.records.sampling import Progress, Sample, Samples
from engine.records.training import (
    Attach,
    Detach,
    DropGradient,
    ForwardBackward,
    Load,
    Logprobs,
    OptimStep,
    Publish,
    Save,
    Stepped,
)
from engine.records.weights import Stored

LENGTH = struct.Struct("<Q")


class OpenTrainer(Record, frozen=True):
    """Tells the worker to get ready to train. The answer is `Ok`."""


class CloseTrainer(Record, frozen=True):
    """Tells the worker to free all training memory. The answer is `Ok`."""


class Cancel(Record, frozen=True):
    """Stops an earlier call on this connection, which then fails, unless it is too late. The answer is `Ok`.

    A `ForwardBackward` that has added part of its gradient fails with `AbortedError`, and its tenant is detached.
    """

    call: int


class Inspect(Record, frozen=True):
    """Asks for the worker's `Usage`."""


class Ok(Record, frozen=True):
    pass


class Usage(Record, frozen=True):
    """What a worker holds now, and how much work it has done."""

    device: str
    memory_bytes: int
    peak_memory_bytes: int
    memory_limit_bytes: int
    # These tenants have their slots on the device.
    resident: tuple[str, ...]
    # This many tenants have their slots in host memory or on disk.
    paged_out: int
    # These are the ids of the versions in device or host memory.
    versions: tuple[str, ...]
    # This many sequences are being sampled, or are waiting to be.
    sequences: int
    trained_tokens: int
    sampled_tokens: int
    # The device's time is listed by kind of work.
    busy_s: dict[str, float]
    # This says whether the worker's numerics are exact.
    exact: bool = False
    # Memory allows sequences of this length, both to train on and to sample.
    longest_sequence: int | None = None
    # For each drafter, these count the drafts that were verified, the tokens in them, and those that were accepted.
    drafts: dict[str, int] = field(default_factory=dict)
    drafted_tokens: dict[str, int] = field(default_factory=dict)
    accepted_tokens: dict[str, int] = field(default_factory=dict)
    # It is helping with the large batches of this many runs of other replicas.
    guests: int = 0


Command: TypeAlias = (
    OpenTrainer
    | CloseTrainer
    | Attach
    | Detach
    | ForwardBackward
    | OptimStep
    | DropGradient
    | Publish
    | Save
    | Load
    | Sample
    | Cancel
    | Inspect
    | SendVersion
    | OpenGuest
    | CloseGuest
)
Result: TypeAlias = Ok | Logprobs | Stepped | Stored | Samples | Usage | NotInMemory | SubBatchScores


class Call(Record, frozen=True):
    id: int
    command: Command
    # The work is this user's. It is empty for the server's own calls, such as `Inspect`.
    user: str = ""


class Reply(Record, frozen=True):
    """The answer to the call with this id. It is final unless it holds `Progress`."""

    id: int
    outcome: Result | Progress | Failure
    # The call's tenant has been charged this much since the last final reply to any of its calls.
    device_s: float = 0.0


def frame(message: Record | bytes) -> bytes:
    body = message if isinstance(message, bytes) else encode(message)
    return LENGTH.pack(len(body)) + body


def read_record(stream: BinaryIO, kind: type[Record]) -> Any:
    """Returns the record in the stream's next frame, or None once the connection has closed."""
    header = stream.read(LENGTH.size)
    if len(header) < LENGTH.size:
        return None
    (size,) = LENGTH.unpack(header)
    body = stream.read(size)
    return decode(body, kind) if len(body) == size else None
