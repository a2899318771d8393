"""These actions start and stop the trainer, for runs and for the samples that vLLM declines."""

from statemachine.actions.answers import end_fallbacks
from statemachine.data import Data, TrainerPhase
from statemachine.effects import StartFallback, StartTrainer, StopTrainer
from statemachine.events import Event, NeedFallback
from statemachine.reports import Done, Failed
from statemachine.terms import Outcome


def start_trainer(data: Data, _: Event) -> None:
    data.trainer = TrainerPhase.STARTING
    data.begin(StartTrainer)


def note_trainer_up(data: Data, done: Done[StartTrainer | StartFallback]) -> None:
    data.end(done.effect)
    data.trainer = TrainerPhase.UP


def stop_trainer(data: Data, _: Event) -> None:
    data.trainer = TrainerPhase.STOPPING
    data.begin(StopTrainer)


def note_trainer_off(data: Data, done: Done[StopTrainer]) -> None:
    data.end(done.effect)
    data.trainer = TrainerPhase.OFF


def wait_for_trainer(data: Data, request: NeedFallback) -> None:
    data.fallbacks.append(request)


def start_fallback(data: Data, _: Event) -> None:
    data.trainer = TrainerPhase.STARTING
    data.begin(StartFallback)


def fail_fallbacks(data: Data, failed: Failed[StartFallback]) -> None:
    data.end(failed.effect)
    data.trainer = TrainerPhase.OFF
    end_fallbacks(data, Outcome.FAILED, failed.cause)
