"""Runs a request's samples inside its HTTP response, so that they live exactly as long as its connection."""

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import anyio
import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from engine.api.common.bodies import json_reply
from engine.api.common.errors import openai_error, status_of
from engine.api.openai.replies import Replies
from engine.records.errors import WarmloopError
from engine.records.sampling import Progress, Sample, Samples

RunSample: TypeAlias = Callable[[Sample, Callable[[Progress], None] | None], Awaitable[Samples]]

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Generation(Response):
    """A response that samples, and sends the result whole or as a stream.

    A stream starts with its first token, so a request that fails before then gets an HTTP error.
    """

    def __init__(self, run: RunSample, replies: Replies[Any], *, include_usage: bool) -> None:
        super().__init__()
        self._run = run
        self._replies = replies
        self._include_usage = include_usage
        self._is_streaming = False
        self._post, self._events = anyio.create_memory_object_stream[tuple[int, Progress | Samples | WarmloopError]](
            math.inf
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending: list[Samples] | WarmloopError | None = None
        with self._post, self._events:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                for prompt, sample in enumerate(self._replies.samples):
                    tasks.start_soon(self._sample, prompt, sample)
                ending = await self._follow(send)
                tasks.cancel_scope.cancel()

        if ending is None:
            return
        if not self._is_streaming:
            if isinstance(ending, WarmloopError):
                raise ending
            # The reply is built in a thread, as the text of a thousand samples would hold up everyone else's requests.
            await json_reply(await anyio.to_thread.run_sync(self._replies.whole, ending))(scope, receive, send)
            return
        if isinstance(ending, WarmloopError):
            await self._send_event(send, openai_error(status_of(ending), str(ending)))
        elif self._include_usage:
            await self._send_event(send, self._replies.usage_chunk(ending))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _sample(self, prompt: int, sample: Sample) -> None:
        def post(event: Progress | Samples | WarmloopError) -> None:
            self._post.send_nowait((prompt, event))

        try:
            post(await self._run(sample, post if sample.stream else None))
        except WarmloopError as error:
            post(error)

    async def _follow(self, send: Send) -> list[Samples] | WarmloopError:
        """Streams progress to the client until the samples end. Returns their results, or the first error."""
        results: dict[int, Samples] = {}
        while len(results) < len(self._replies.samples):
            prompt, event = await self._events.receive()
            if isinstance(event, WarmloopError):
                return event
            if isinstance(event, Samples):
                results[prompt] = event
            else:
                await self._send_event(send, self._replies.chunk(prompt, event.index, event.gained))
        return [results[prompt] for prompt in sorted(results)]

    async def _send_event(self, send: Send, event: dict[str, Any]) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send(
            {"type": "http.response.body", "body": b"data: %b\n\n" % msgspec.json.encode(event), "more_body": True}
        )


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
