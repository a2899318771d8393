"""The routes of the Responses API. They are also served under each rollout's URL."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from engine.api.chat.callers import Calling
from engine.api.common.bodies import brief, json_reply, read_json
from engine.api.openai.responses.history import Json, ResponseHistory, item_id
from engine.api.openai.responses.request import ResponsesRequest
from engine.api.openai.responses.writer import ResponseWriter
from engine.records.errors import NotFoundError, UserError

router = APIRouter(prefix="/responses")


@router.post("")
async def create(request: Request, caller: Calling) -> Response:
    body = await read_json(request, ResponsesRequest)
    history = ResponseHistory(caller)
    try:
        items = await history.items_of(body)
    except NotFoundError as error:
        # Clients know by this code to send the whole conversation instead.
        fault = {
            "type": "invalid_request_error",
            "param": "previous_response_id",
            "code": "previous_response_not_found",
        }
        return json_reply({"error": {"message": str(error), **fault}}, 400)
    offered = body.offered(items)
    prepared = await caller.prepare(body.call(items, offered))
    return ResponseWriter(prepared, body, list(items.values()), offered, history).response()


@router.post("/input_tokens")
async def count_tokens(request: Request, caller: Calling) -> Response:
    body = await read_json(request, ResponsesRequest)
    items = await ResponseHistory(caller).items_of(body)
    count = await caller.count_tokens(body.call(items, body.offered(items)))
    return json_reply({"object": "response.input_tokens", "input_tokens": count})


@router.get("/{response_id}")
async def retrieve(response_id: str, caller: Calling, stream: bool = False) -> Response:
    if stream:
        raise UserError("stream is not supported for a stored response")
    return json_reply((await ResponseHistory(caller).get(response_id)).response)


@router.delete("/{response_id}")
async def delete(response_id: str, caller: Calling) -> Response:
    await ResponseHistory(caller).delete(response_id)
    return json_reply({"id": response_id, "object": "response", "deleted": True})


@router.get("/{response_id}/input_items")
async def list_input_items(
    response_id: str,
    caller: Calling,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    stored = await ResponseHistory(caller).get(response_id)
    items = [_listed(item, item_id("item", response_id, index)) for index, item in enumerate(stored.input)]
    if order == "desc":
        items.reverse()
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        raise UserError(f"after is {brief(after)}, which is not among this response's input items")
    start = 0 if after is None else ids.index(after) + 1
    page = items[start : start + limit]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return json_reply({"object": "list", "data": page, **ends, "has_more": start + limit < len(items)})


def _listed(item: Json, listed_id: str) -> Json:
    """Returns an item in its full form. Its id is made here, since those from a client may repeat or be missing."""
    full = item | {"id": listed_id, "type": item.get("type") or "message"}
    if isinstance(text := item.get("content"), str):
        is_output = item["role"] == "assistant"
        part: Json = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        full["content"] = [part | {"text": text}]
    return full
