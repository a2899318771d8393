"""The words that events, effects and data share."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class State(Enum):
    COLD = "Nothing is usable, though a start may be under way."
    WARM_IDLE = "The runtime is up and has no tenant."
    SERVING_N_TENANTS = "The runtime is up, and a tenant is in it or waits for it."
    DRAINING = "The runtime is being released."


class Kind(StrEnum):
    SAMPLER = auto()  # all of one client session's sampling
    LORA = auto()
    FULL = auto()  # full fine-tuning, which trains every weight


class Outcome(StrEnum):
    OK = auto()
    GONE = auto()  # the tenant does not exist, or was deleted meanwhile
    CONFLICT = auto()  # it clashes with another tenant or request
    UNAVAILABLE = auto()  # the service is closing; the next one will take the same request
    FAILED = auto()


@dataclass(frozen=True)
class RuntimeInfo:
    """What identifies a runtime, which is one life of the workers."""

    epoch: int
    placement_group: str
    proxy_url: str


@dataclass(frozen=True)
class Policy:
    prewarm: bool = False  # every start pins the runtime
    keep_warm: bool = True
    idle_timeout_s: float | None = None
    strike_limit: int = 3
