"""The enums, small records and rules that events, effects, actions and the machine's data share."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

FIRST_BACKOFF_S = 0.1
LONGEST_BACKOFF_S = 10.0


class State(Enum):
    COLD = "Nothing is usable, though a start may be under way."
    WARM_IDLE = "The runtime is up and has no tenant."
    SERVING_N_TENANTS = "The runtime is up, and a tenant is in it or waits for it."
    DRAINING = "The runtime is being released."


class Kind(StrEnum):
    """What a tenant does. `SAMPLER` is all of one client session's sampling, and `FULL` trains every weight."""

    SAMPLER = auto()
    LORA = auto()
    FULL = auto()


class Outcome(StrEnum):
    OK = auto()
    # The tenant does not exist, or was deleted while the request waited.
    GONE = auto()
    # The request conflicts with another tenant or request.
    CONFLICT = auto()
    # The server is shutting down or the runtime has gone, and the next one will take the same request.
    UNAVAILABLE = auto()
    FAILED = auto()


@dataclass(frozen=True)
class RuntimeInfo:
    """The identity of a runtime, which is one life of the workers."""

    epoch: int
    placement_group: str
    proxy_url: str


@dataclass(frozen=True)
class ReplicaId:
    """One life of one of a runtime's replicas. A report about an earlier life is stale."""

    index: int
    restarts: int = 0


@dataclass(frozen=True)
class Policy:
    """The operator's settings that the machine follows."""

    # If this is set, every runtime that starts stays up until an unload.
    prewarm: bool = False
    keep_warm: bool = True
    idle_timeout_s: float | None = None
    strike_limit: int = 3
    replicas: int = 1


def backoff_s(faults: int) -> float:
    """Returns the pause before a runtime or a replica is started again, after this many earlier faults in a row."""
    return min(FIRST_BACKOFF_S * 2.0 ** min(faults, 16), LONGEST_BACKOFF_S)
