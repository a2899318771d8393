"""The HTTP calls to one vLLM server."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio
import httpx
import msgspec

from engine.records.errors import ServerError
from engine.records.sampling import Progress, Sample, Samples
from engine.runtime.vllm.completions import REFUSED_ADAPTER, DeclinedError, Response, Transcript, request_body

# This is enough to keep vLLM's batch full. Each request costs httpx time in proportion to the open ones.
_OPEN_REQUESTS = 512
_WORK_METRICS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc")


class VllmClient:
    """A client of one vLLM server. Its calls raise `httpx.HTTPError` if the server or its engine has died."""

    def __init__(self, url: str, secret: str) -> None:
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {secret}"},
            timeout=None,
            # Keep-alive is off: a connection that vLLM closes just as it is reused would look like a lost server.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self._request_limit = anyio.Semaphore(_OPEN_REQUESTS)
        self._open_calls = self._answered_calls = 0
        self._last_work: object = None

    async def makes_progress(self) -> bool:
        """Returns whether the server has done any work since the last call, or has none to do.

        It reads the metrics, because `/health` stays fine while the engine hangs.
        """
        metrics = await self._http.get("/metrics" if self._open_calls else "/health")
        work = self._answered_calls, [line for line in metrics.text.splitlines() if line.startswith(_WORK_METRICS)]
        last_work, self._last_work = self._last_work, work
        return not self._open_calls or work != last_work

    async def register(self, name: str, folder: Path, stacks_experts: bool) -> None:
        body = {"lora_name": name, "lora_path": str(folder), "is_3d_lora_weight": stacks_experts}
        with self._calling():
            reply = await self._http.post("/v1/load_lora_adapter", json=body)
        if reply.is_error:
            # For example, vLLM takes `lm_head` weights for some architectures only.
            raise DeclinedError(f"{REFUSED_ADAPTER}: {await self._reason(reply)}")

    async def unregister(self, name: str) -> None:
        await self._http.post("/v1/unload_lora_adapter", json={"lora_name": name})

    async def complete(self, sample: Sample, model: str, user: str, report: Callable[[Progress], None]) -> Samples:
        """Returns a request's samples. Cancelling it closes the connection, so vLLM frees the sequences."""
        with self._calling():
            return await self._complete(sample, model, user, report)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._open_calls += 1
        try:
            yield
            self._answered_calls += 1
        finally:
            self._open_calls -= 1

    async def _complete(self, sample: Sample, model: str, user: str, report: Callable[[Progress], None]) -> Samples:
        transcript = Transcript(sample)
        body = request_body(sample, model, user)
        async with self._request_limit, self._http.stream("POST", "/v1/completions", json=body) as reply:
            if reply.is_error:
                raise DeclinedError(f"a request that it refuses: {await self._reason(reply)}")
            try:
                if sample.stream:
                    async for event in _events(reply):
                        for progress in transcript.add(event):
                            report(progress)
                else:
                    transcript.add(msgspec.json.decode(await reply.aread(), type=Response))
                return transcript.samples()
            except ServerError:
                await self._check_health()
                raise

    async def _reason(self, reply: httpx.Response) -> str:
        await reply.aread()
        if reply.is_server_error:
            await self._check_health()
        return " ".join(reply.text.split())

    async def _check_health(self) -> None:
        """Raises if the engine has died, so that the request is sent again instead of being failed."""
        (await self._http.get("/health")).raise_for_status()


async def _events(reply: httpx.Response) -> AsyncIterator[Response]:
    # `aiter_lines` would also split at the Unicode line breaks that sampled text may hold.
    rest = b""
    async for chunk in reply.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield msgspec.json.decode(line.removeprefix(b"data: "), type=Response)
