"""The routes that wait for a request's result (a long poll) and that cancel a request."""

from fastapi import APIRouter, Request, Response

from engine.api.common.access import Accessor
from engine.api.common.bodies import Body, json_reply, read_json
from engine.api.tinker import results
from engine.records.errors import Failure, OverloadedError

# The HTTP server puts this key into a request's ASGI scope when it is short of connections.
CROWDED = "warmloop.crowded"

# A client learns why its request is waiting only when a poll ends, so the first wait is short.
_FIRST_LOOK_S = 3
# Together with the first wait, this stays well within the SDK's timeout of 45 s.
_HOLD_S = 27

router = APIRouter()


class _FutureId(Body):
    request_id: str


class _Retrieve(_FutureId):
    # The client allows a reply without its payload. This server always sends the payload.
    allow_metadata_only: bool = False


@router.post("/retrieve_future")
async def retrieve(request: Request, access: Accessor) -> Response:
    """Answers with the request's result, or with a 408 that tells the SDK to poll again."""
    request_id = (await read_json(request, _Retrieve)).request_id
    futures = access.services.scheduler.futures
    is_crowded = CROWDED in request.scope
    future = await futures.wait(request_id, access.owner, 0 if is_crowded else _FIRST_LOOK_S)
    # The SDK backs off after a 429, whereas after a 408 it would poll again at once.
    if future.outcome is None and is_crowded:
        raise OverloadedError("the result is not there yet, and the server has too few open files to hold the poll")
    if future.outcome is None:
        has_news = future.waiting.state != "active" and request.headers.get("x-tinker-request-iteration", "0") == "0"
        if not has_news:
            future = await futures.wait(request_id, access.owner, _HOLD_S)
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
    access.services.scheduler.futures.cancel((await read_json(request, _FutureId)).request_id, access.owner)
