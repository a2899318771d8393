"""Turns errors into HTTP replies.

The Tinker SDK retries 408, 409, 429 and 5xx for minutes, so only an error that will pass by itself gets one of those.
"""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.api.common.bodies import describe_fault
from engine.records.errors import (
    ContextLengthError,
    NotFoundError,
    OverloadedError,
    ServerError,
    UserError,
    WarmloopError,
)

OPENAI_PREFIX = "/oai/api/v1"
ANTHROPIC_PREFIX = "/anthropic/api/v1"
ROLLOUT_PREFIX = "/rollouts"

_STATUSES = {NotFoundError: 404, UserError: 400, OverloadedError: 429, ServerError: 424, WarmloopError: 503}


def status_of(error: WarmloopError) -> int:
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))


def openai_error(status: int, message: str) -> dict[str, object]:
    kinds = {401: "authentication_error", 424: "server_error", 429: "rate_limit_error", 503: "server_error"}
    kind = kinds.get(status, "invalid_request_error")
    # The error is recognised by its words, since one that comes from a worker has lost its class.
    code = "context_length_exceeded" if ContextLengthError.PHRASE in message else None
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def anthropic_error(status: int, message: str) -> dict[str, object]:
    kinds = {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        424: "api_error",
        429: "rate_limit_error",
        503: "overloaded_error",
    }
    if ContextLengthError.PHRASE in message:
        # Claude Code and LiteLLM know this error by Anthropic's words for it, and then shorten the conversation.
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kinds.get(status, "invalid_request_error"), "message": message}}


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(WarmloopError)
    async def failed(request: Request, error: WarmloopError) -> JSONResponse:
        status = status_of(error)
        return error_reply(request, status, str(error), {"Retry-After": "1"} if status in (429, 503) else None)

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> JSONResponse:
        return error_reply(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        return error_reply(request, 400, describe_fault(error.errors()[0]))

    @app.exception_handler(ClientDisconnect)
    async def abandoned(request: Request, _error: ClientDisconnect) -> JSONResponse:
        return error_reply(request, 400, "the client went away")


def error_reply(request: Request, status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    """Returns an error in the format of the protocol that the request's path belongs to."""
    path = request.url.path
    is_rollouts = path.startswith(f"{ROLLOUT_PREFIX}/")
    body: dict[str, object] = {"detail": message}
    if path.startswith("/anthropic/") or (is_rollouts and "/v1/messages" in path):
        body = anthropic_error(status, message)
    elif path.startswith(OPENAI_PREFIX) or is_rollouts:
        body = openai_error(status, message)
    return JSONResponse(body, status, headers)
