"""Notices say in the log, once for each run, that it uses something whose hosted form is not published in full."""

from weakref import WeakKeyDictionary

import structlog

from engine.records.requests import TrainingRequest
from engine.records.training import STABLE_REINFORCE, ForwardBackward, OptimStep
from engine.scheduling.training.lane import TrainingLane

log = structlog.get_logger()


class Notices:
    def __init__(self) -> None:
        self._given: WeakKeyDictionary[TrainingLane, set[str]] = WeakKeyDictionary()

    def give(self, lane: TrainingLane, request: TrainingRequest) -> None:
        if (notice := _notice(request)) and notice not in (given := self._given.setdefault(lane, set())):
            given.add(notice)
            log.info(f"{notice}: hosted Tinker's numbers may differ", tenant=lane.tenant, user=lane.owner)


def _notice(request: TrainingRequest) -> str | None:
    if isinstance(request, ForwardBackward) and request.loss == STABLE_REINFORCE:
        return "stable_reinforce's gradient is unpublished, and this run uses score centering"
    if isinstance(request, OptimStep) and request.optimizer == "dimuon":
        return "Dimuon is published only in part, and this run uses warmloop's reading of it"
    return None
