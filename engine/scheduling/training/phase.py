"""A training lane's phase says what it does with its queue. Only the lifecycle's effects open and close a lane.

    Closed --open--> Rebuilding --> Open --pause--> Paused --recall--> Closed

With nothing to replay, `Rebuilding` is skipped. A replay that fails leads to `Broken`. `recall` closes any phase.
"""

from dataclasses import dataclass
from typing import TypeAlias

from engine.records.errors import ServerError
from engine.runtime.interface import Link


@dataclass(frozen=True)
class Closed:
    """Requests queue up."""


@dataclass(frozen=True)
class Rebuilding:
    """Finished jobs are replayed, and new ones wait behind them."""

    link: Link


@dataclass(frozen=True)
class Open:
    """Requests are sent in order."""

    link: Link


@dataclass(frozen=True)
class Paused:
    """No more requests are sent, but answers still count, and a snapshot can be taken."""

    link: Link


@dataclass(frozen=True)
class Broken:
    """The run could not be rebuilt, so every request fails."""

    error: ServerError


TrainingPhase: TypeAlias = Closed | Rebuilding | Open | Paused | Broken
