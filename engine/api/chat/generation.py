"""Runs a request's samples inside its HTTP response, so that they live exactly as long as its connection."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import anyio
import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from engine.api.chat.callers import RunSample
from engine.api.common.bodies import json_reply
from engine.records.errors import WarmloopError
from engine.records.sampling import Progress, Sample, Samples

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
# Replies of up to this many tokens in all are read in less time than it takes to hand them to a thread.
_SHORT_REPLIES = 256

_Result = TypeVar("_Result")


async def read_replies(read: Callable[[], _Result], result: Samples) -> _Result:
    """Runs work that decodes and parses the result's replies, in a thread if it would hold up other requests."""
    if sum(len(completion.tokens) for completion in result.completions) <= _SHORT_REPLIES and result.scores is None:
        return read()
    return await anyio.to_thread.run_sync(read)


def event_bytes(data: object, name: str | None = None) -> bytes:
    """Returns a server-sent event whose data is JSON."""
    heading = b"event: %b\n" % name.encode() if name else b""
    return b"%bdata: %b\n\n" % (heading, msgspec.json.encode(data))


class Writer(Protocol):
    """Writes samples in a protocol's format: as one JSON body, or as the bytes of a stream."""

    async def whole(self, results: Sequence[Samples]) -> dict[str, Any]: ...

    def progress(self, prompt: int, progress: Progress) -> bytes: ...

    async def closing(self, results: Sequence[Samples]) -> bytes: ...

    def failure(self, error: WarmloopError) -> bytes: ...


class Generation(Response):
    """A response that samples, and sends the result whole or as a stream.

    A stream starts with its first token, so a request that fails before then gets an HTTP error.
    """

    def __init__(self, run: RunSample, samples: Sequence[Sample], writer: Writer) -> None:
        super().__init__()
        self._run = run
        self._samples = samples
        self._writer = writer
        self._is_streaming = False
        self._post, self._events = anyio.create_memory_object_stream[tuple[int, Progress | Samples | WarmloopError]](
            math.inf
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending: list[Samples] | WarmloopError | None = None
        with self._post, self._events:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                for prompt, sample in enumerate(self._samples):
                    tasks.start_soon(self._sample, prompt, sample)
                ending = await self._follow(send)
                tasks.cancel_scope.cancel()

        if ending is None:
            return
        if not self._is_streaming:
            if isinstance(ending, WarmloopError):
                raise ending
            await json_reply(await self._writer.whole(ending))(scope, receive, send)
            return
        try:
            if isinstance(ending, WarmloopError):
                raise ending
            last = await self._writer.closing(ending)
        except WarmloopError as error:
            last = self._writer.failure(error)
        await send({"type": "http.response.body", "body": last})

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
        while len(results) < len(self._samples):
            prompt, event = await self._events.receive()
            if isinstance(event, WarmloopError):
                return event
            if isinstance(event, Samples):
                results[prompt] = event
            else:
                await self._stream(send, self._writer.progress(prompt, event))
        return [results[prompt] for prompt in sorted(results)]

    async def _stream(self, send: Send, events: bytes) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if events:
            await send({"type": "http.response.body", "body": events, "more_body": True})


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
