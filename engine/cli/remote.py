"""The flags and the HTTP client of the commands that speak to a running server."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from engine.records.errors import ServerError

_CONNECT_TIMEOUT_S = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="The server. [TINKER_BASE_URL, or else port WARMLOOP_PORT or 8000 on 127.0.0.1]")
    parser.add_argument("--api-key", metavar="KEY", help="Needed if the server has a keys file. [TINKER_API_KEY]")
    parser.add_argument("--json", action="store_true", help="Print the server's reply as JSON.")


def add_model_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    add_arguments(parser)
    parser.add_argument("--model", metavar="NAME", help=f"Which of the server's base models. [{default}]")


def ask(arguments: argparse.Namespace, method: str, route: str, **content: Any) -> dict[str, Any]:
    """Sends a request to the server and returns its JSON reply. `content` is passed on to `httpx.request`."""
    with streamed(arguments, method, route, **content) as reply:
        body: dict[str, Any] = json.loads(reply.read()) if reply.status_code != 204 else {}
    return body


@contextmanager
def streamed(arguments: argparse.Namespace, method: str, route: str, **content: Any) -> Iterator[httpx.Response]:
    """Sends a request to the server, and yields its successful reply before the body has been read."""
    local = f"127.0.0.1:{os.environ.get('WARMLOOP_PORT') or 8000}"
    url = (arguments.url or os.environ.get("TINKER_BASE_URL") or local).strip().rstrip("/")
    url = url if "://" in url else f"http://{url}"
    key = (arguments.api_key or os.environ.get("TINKER_API_KEY") or "tml-local").strip()
    try:
        with httpx.stream(
            method,
            f"{url}/api/v1/{route}",
            headers={b"X-API-Key": key.encode()},
            # Only connecting has a timeout, since a prewarm may have a model to download.
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            **content,
        ) as reply:
            if not reply.is_success:
                way_out = "; pass --api-key" if reply.status_code in (401, 403) else ""
                raise ServerError(f"{url} answered {reply.status_code}: {_refusal(reply)}{way_out}")
            try:
                yield reply
            except httpx.TransportError as error:
                raise ServerError(f"the reply from {url} broke off ({error}): try again") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise ServerError(f"no warmloop answers at {url} ({error}): run `warmloop serve`, or pass --url") from None


def _refusal(reply: httpx.Response) -> str:
    """Returns the reason in an error reply. One from a proxy, as for too large an upload, is not in JSON."""
    try:
        return str(json.loads(reply.read())["detail"])
    except (ValueError, LookupError, TypeError):
        return f"{reply.reason_phrase}, which is not from warmloop: check --url and any proxy before the server"


def given(**values: Any) -> dict[str, Any]:
    """Returns the values that are set. The server has the defaults for the rest."""
    return {name: value for name, value in values.items() if value is not None}


def describe_models(runtime: dict[str, Any]) -> str:
    """Returns a line about the runtime, or one for each model if the server has several."""
    return "\n".join(f"{each['model']}: {describe(each)}" for each in runtime.get("models", ())) or describe(runtime)


def describe(runtime: dict[str, Any]) -> str:
    workers = ", ".join(map(str, runtime["worker_pids"])) or "none"
    waiting = f"; {runtime['waiting']}" if runtime.get("waiting") else ""
    return f"{runtime['state']}, epoch {runtime['epoch']}, tenants: {runtime['tenants']}, workers: {workers}{waiting}"
