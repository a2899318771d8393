"""What travels between the server and a worker: length-prefixed records over TCP.

The server opens with a frame that holds the worker's secret as plain bytes, then sends `Call`s. Each gets one
final `Reply` with its id, in any order.
"""

import struct
from typing import TypeAlias

from engine.records.base import Record, encode
from engine.records.errors import Failure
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
    """Get ready to train. Answered with `Ok`."""


class CloseTrainer(Record, frozen=True):
    """Free all training memory. Answered with `Ok`."""


class Cancel(Record, frozen=True):
    """Stop an earlier call on this connection, which then fails, unless it is too late. Answered with `Ok`.

    A `ForwardBackward` that has added part of its gradient fails with `AbortedError`, and its tenant is detached.
    """

    call: int


class Inspect(Record, frozen=True):
    """Answered with `Usage`."""


class Ok(Record, frozen=True):
    pass


class Usage(Record, frozen=True):
    device: str
    memory_bytes: int
    peak_memory_bytes: int
    memory_limit_bytes: int
    resident: tuple[str, ...]  # tenants whose slot is on the device
    paged_out: int  # tenants whose slot is in host memory or on disk
    versions: tuple[str, ...]  # ids held in device or host memory
    sequences: int  # being sampled, or waiting to be
    trained_tokens: int
    sampled_tokens: int
    busy_s: dict[str, float]  # by kind of work
    exact: bool = False  # whether its numerics are
    longest_sequence: int | None = None  # that memory allows, both to train on and to sample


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
)
Result: TypeAlias = Ok | Logprobs | Stepped | Stored | Samples | Usage


class Call(Record, frozen=True):
    id: int
    command: Command
    user: str = ""  # whose work it is; empty for the server's own, such as `Inspect`


class Reply(Record, frozen=True):
    """Final, unless it holds `Progress`."""

    id: int
    outcome: Result | Progress | Failure
    device_s: float = 0.0  # charged to the call's tenant since the last final reply to any of its calls


def frame(message: Record | bytes) -> bytes:
    body = message if isinstance(message, bytes) else encode(message)
    return LENGTH.pack(len(body)) + body
