"""These actions answer requests, and change nothing else but the lists of those that wait."""

from collections.abc import Iterable

from statemachine.data import Data
from statemachine.effects import Answer
from statemachine.events import Create, Event, NeedFallback, RequestEvent, Resume
from statemachine.terms import Outcome

CLOSING = "the server is shutting down"
_NOT_SERVING = "the runtime that the sample was sent to has stopped serving"
_IN_USE = (
    "full fine-tuning needs the model to itself, and {tenant} cannot share it with another client's work. "
    "Close the other client, or wait until its session times out"
)
_KEPT_OUT = "full fine-tuning needs the model to itself, and a full fine-tune keeps {tenant} out until it ends"


def answer_ok(data: Data, request: RequestEvent) -> None:
    answer_all(data, [request], Outcome.OK)


def answer_closing(data: Data, request: RequestEvent) -> None:
    answer_all(data, [request], Outcome.UNAVAILABLE, CLOSING)


def answer_gone(data: Data, request: Create | Resume) -> None:
    answer_all(data, [request], Outcome.GONE, f"{request.tenant} does not exist, or was deleted")


def answer_conflict(data: Data, request: Create | Resume) -> None:
    # The text does not name the other tenant, since it may be another user's.
    rival = next((other.id for other in data.tenants.present_full if other.id != request.tenant), None)
    data.emit(Answer(request, Outcome.CONFLICT, (_KEPT_OUT if rival else _IN_USE).format(tenant=request.tenant), rival))


def answer_prewarms(data: Data, _: Event) -> None:
    end_prewarms(data, Outcome.OK)


def answer_unloads(data: Data, _: Event) -> None:
    answer_all(data, data.unloads, Outcome.OK)
    data.unloads.clear()


def answer_stale(data: Data, request: NeedFallback) -> None:
    answer_all(data, [request], Outcome.UNAVAILABLE, _NOT_SERVING)


def answer_fallbacks(data: Data, _: Event) -> None:
    end_fallbacks(data, Outcome.OK)


def refuse_fallbacks(data: Data, _: Event) -> None:
    end_fallbacks(data, Outcome.UNAVAILABLE, _NOT_SERVING)


def answer_all(data: Data, requests: Iterable[RequestEvent], outcome: Outcome, detail: str = "") -> None:
    for request in requests:
        data.emit(Answer(request, outcome, detail))


def end_prewarms(data: Data, outcome: Outcome, detail: str = "") -> None:
    answer_all(data, data.prewarms, outcome, detail)
    data.prewarms.clear()


def end_fallbacks(data: Data, outcome: Outcome, detail: str = "") -> None:
    answer_all(data, data.fallbacks, outcome, detail)
    data.fallbacks.clear()


def end_waiters(data: Data, tenant_id: str, outcome: Outcome, detail: str = "") -> None:
    """Answers the requests that wait for this tenant to be attached, and clears its strikes."""
    answer_all(data, data.tenants[tenant_id].waiters, outcome, detail)
    data.tenants.change(tenant_id, waiters=(), strikes=0)
