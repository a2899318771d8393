"""The machine's view of the live runtime's replicas. Each is a copy of the model that fails and restarts on its own."""

from dataclasses import dataclass
from enum import StrEnum, auto

from statemachine.terms import ReplicaId


class ReplicaPhase(StrEnum):
    """A replica that is lost goes through these in order, and is then up again."""

    UP = auto()
    RELEASING = auto()
    BACKING_OFF = auto()
    STARTING = auto()


@dataclass
class ReplicaState:
    id: ReplicaId
    phase: ReplicaPhase = ReplicaPhase.UP
    # This counts its failures since a run was last attached to it, and lengthens its backoff.
    faults: int = 0
