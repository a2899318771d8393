"""The long poll for a request's result, and cancelling a request."""

from fastapi import APIRouter, Request, Response

from engine.api.common.access import Accessor
from engine.api.common.bodies import Body, json_reply, read_json
from engine.api.tinker import results
from engine.records.errors import Failure, OverloadedError

CROWDED = "warmloop.crowded"  # in a request's scope: the server is short of connections

_FIRST_LOOK_S = 3  # a client hears why it waits only when a poll ends
_HOLD_S = 27  # with the first look, well inside the SDK's timeout of 45 s

router = APIRouter()


class _Cancel(Body):
    request_id: str


class _Retrieve(_Cancel):
    allow_metadata_only: bool = False  # a permission that is never used


@router.post("/retrieve_future")
async def retrieve(request: Request, access: Accessor) -> Response:
    request_id, futures = (await read_json(request, _Retrieve)).request_id, access.services.scheduler.futures
    is_crowded = CROWDED in request.scope
    future = await futures.wait(request_id, access.owner, 0 if is_crowded else _FIRST_LOOK_S)
    if future.outcome is None and is_crowded:  # The SDK backs off from this. After a 408 it would be back at once.
        raise OverloadedError("the result is not there yet, and the server has too few open files to hold the poll")
    if future.outcome is None:
        has_news = future.waiting.state != "active" and request.headers.get("x-tinker-request-iteration", "0") == "0"
        future = future if has_news else await futures.wait(request_id, access.owner, _HOLD_S)
    if isinstance(future.outcome, Failure):
        for model in access.services.models:
            await model.lanes.training.wait_for_end_of_batch(request_id)
    if future.outcome is not None:
        return results.reply(future.outcome, future.note)
    state, reason = future.waiting
    again = {"type": "try_again", "request_id": request_id, "queue_state": state, "queue_state_reason": reason}
    return json_reply(again, 408)


@router.post("/cancel_future", status_code=204)
async def cancel(request: Request, access: Accessor) -> None:
    access.services.scheduler.futures.cancel((await read_json(request, _Cancel)).request_id, access.owner)
