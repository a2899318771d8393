"""Stores responses, and reads them back for the requests that build on them."""

import re
import uuid
from typing import Any

import anyio
import msgspec
from pydantic import TypeAdapter

from engine.api.chat.callers import Caller
from engine.api.common.bodies import brief
from engine.api.openai.responses.items import Item, ItemReference, Items
from engine.api.openai.responses.request import ResponsesRequest
from engine.records.errors import NotFoundError, UserError

Json = dict[str, Any]

_ITEMS = TypeAdapter[list[Item]](Items, config={"defer_build": True})
_OUTPUT_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9]+")


def new_response_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Returns an item's id. It holds its response's, so that a reference to the item needs no table of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


class StoredResponse(msgspec.Struct, frozen=True):
    # This is the whole conversation, so a response stays usable after those that it followed have gone.
    input: list[Json]
    response: Json


class ResponseHistory:
    """The stored responses of one user's plain requests, or of one rollout."""

    def __init__(self, caller: Caller) -> None:
        services = caller.access.services
        self._responses = services.store.responses
        self._settings = services.settings
        self._owner = caller.access.owner
        self._rollout_id = caller.rollout_id

    async def get(self, response_id: str) -> StoredResponse:
        if (record := await self._responses.get(self._owner, self._rollout_id, response_id)) is None:
            raise _missing(response_id)
        return msgspec.json.decode(record, type=StoredResponse)

    async def add(self, items: list[Item], response: Json) -> None:
        given = _ITEMS.dump_python(items, by_alias=True, exclude_unset=True)
        await self._responses.add(
            owner=self._owner,
            rollout_id=self._rollout_id,
            response_id=response["id"],
            record=msgspec.json.encode(StoredResponse(given, response)),
            budget_bytes=self._settings.max_stored_responses_mb << 20,
        )

    async def delete(self, response_id: str) -> None:
        if not await self._responses.delete(self._owner, self._rollout_id, response_id):
            raise _missing(response_id)

    async def items_of(self, request: ResponsesRequest) -> dict[str, Item]:
        """Returns the items of the request's whole conversation, each under the name by which errors call it."""
        items: dict[str, Item] = {}
        # A conversation that is sent by reference has the limit of one that is sent whole.
        room = self._settings.max_body_mb << 20

        async def validated(stored: list[Json]) -> list[Item]:
            nonlocal room
            encoded = msgspec.json.encode(stored)
            if (room := room - len(encoded)) < 0:
                raise UserError(f"the stored items come to more than {self._settings.max_body_mb} MB (--max-body-mb)")
            return await anyio.to_thread.run_sync(_ITEMS.validate_json, encoded)

        if request.previous_response_id:
            previous = await self.get(request.previous_response_id)
            earlier = await validated(previous.input + previous.response["output"])
            items = {f"the previous response's items[{index}]": item for index, item in enumerate(earlier)}
        outputs: dict[str, list[Json]] = {}
        for index, item in enumerate(request.items):
            if isinstance(item, ItemReference):
                [item] = await validated([await self._referenced(item.id, f"input[{index}]", outputs)])
            items[f"input[{index}]"] = item
        return items

    async def _referenced(self, wanted: str, field: str, outputs: dict[str, list[Json]]) -> Json:
        """Returns an item of a stored response's output. `outputs` keeps those that this request has read."""
        response_id = f"resp_{found[1]}" if (found := _OUTPUT_ITEM_ID.fullmatch(wanted)) else ""
        if response_id not in outputs:
            try:
                outputs[response_id] = (await self.get(response_id)).response["output"]
            except NotFoundError:
                outputs[response_id] = []
        if item := next((item for item in outputs[response_id] if item["id"] == wanted), None):
            return item
        raise UserError(f"{field} refers to {brief(wanted)}, which is not in the output of any stored response")


def _missing(response_id: str) -> NotFoundError:
    return NotFoundError(f"you have no response {brief(response_id)}: it was not stored, was deleted or has expired")
