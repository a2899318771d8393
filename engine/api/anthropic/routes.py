"""The routes for messages and for counting their tokens. They are also served under each rollout's URL."""

from fastapi import APIRouter, Request, Response

from engine.api.anthropic.replies import MessageWriter
from engine.api.anthropic.requests import CountRequest, MessageRequest
from engine.api.chat.callers import Calling
from engine.api.common.bodies import json_reply, read_json

router = APIRouter()


@router.post("/messages")
async def create_message(request: Request, caller: Calling) -> Response:
    body = await read_json(request, MessageRequest)
    return MessageWriter(body, await caller.prepare(body.call())).response()


@router.post("/messages/count_tokens")
async def count_tokens(request: Request, caller: Calling) -> Response:
    body = await read_json(request, CountRequest)
    return json_reply({"input_tokens": await caller.count_tokens(body.call())})
