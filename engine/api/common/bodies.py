"""Reads and validates request bodies. A body stays within the size limit, and no field is silently ignored."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, TypeVar

import msgspec
import zstandard
from fastapi import HTTPException, Request, Response
from pydantic import BaseModel, Field, ValidationError, model_validator

from engine.records.errors import UserError

INT64_MAX = 2**63 - 1
# JSON has no minus infinity, and OpenAI writes this logprob in its place.
LOWEST_LOGPROB = -9999.0

Count = Annotated[int, Field(ge=0, le=INT64_MAX)]
Positive = Annotated[int, Field(ge=1)]
# Without fail_fast, a long list of wrong values would be answered by building an error for each.
Integers = Annotated[list[Annotated[int, Field(ge=-INT64_MAX, le=INT64_MAX)]], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]

# This matches the names that pydantic gives the members of a union in an error's path.
_UNION_MEMBER = re.compile(r"str|int|constrained-\w+|[\w-]+\[.*\]")

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 300
_brief.maxlevel = 2
brief = _brief.repr
"""Returns a client's value as text that is short enough for an error message."""


class Body(BaseModel, strict=True, extra="allow", allow_inf_nan=False, protected_namespaces=(), defer_build=True):
    """The base of JSON request bodies.

    An unknown field is refused unless it is empty, because newer clients send their new options switched off.
    """

    @model_validator(mode="after")
    def _refuse_unknown_fields(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            self.check_unknown(name, value)
        return self

    @classmethod
    def check_unknown(cls, name: str, value: Any) -> None:
        if value:
            raise ValueError(f"the field {brief(name)} is not supported")


B = TypeVar("B", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    limit_mb: int = request.app.state.max_body_mb
    limit = limit_mb << 20
    parts = []
    size = 0
    async for part in request.stream():
        parts.append(part)
        size += len(part)
        if size > limit:
            raise _too_large(limit_mb)
    body = b"".join(parts)

    encoding = request.headers.get("content-encoding", "identity")
    if encoding == "identity":
        return body
    if encoding != "zstd":
        raise HTTPException(415, f"Content-Encoding {brief(encoding)} is not supported; zstd is")
    try:
        body = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(limit + 1)
    except zstandard.ZstdError as error:
        raise UserError(f"the body is not valid zstd: {error}") from error
    if len(body) > limit:
        raise _too_large(limit_mb)
    return body


async def read_json(request: Request, kind: type[B]) -> B:
    return parse_json(await read_body(request), kind)


def parse_json(body: bytes, kind: type[B]) -> B:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise UserError(describe_fault(_first_fault(error.errors(include_url=False)))) from None


def json_reply(content: object, status: int = 200) -> Response:
    """Returns a JSON response without FastAPI's own encoding, which walks every value in Python."""
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def describe_fault(fault: Mapping[str, Any]) -> str:
    """Returns one of pydantic's errors as a line that names the field, its value and what is allowed."""
    parts = [part for part in fault["loc"] if not _is_union_member(part)]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in parts)
    field = path.removeprefix(".") or "the body"
    if fault["type"] == "missing":
        return f"{field} is missing"
    if fault["type"] in ("value_error", "json_invalid"):
        return f"{field}: {fault['ctx']['error']}"
    return f"{field} is {brief(fault['input'])}: {fault['msg']}"


def _first_fault(faults: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Returns the fault to report. A union has one for each member, and the member closest to the value is chosen."""
    *field, last = faults[0]["loc"] or [""]
    if not _is_union_member(last):
        return faults[0]
    members = [fault for fault in faults if list(fault["loc"][: len(field)]) == field]
    return max(members, key=lambda fault: (len(fault["loc"]), not fault["type"].endswith("_type")))


def _is_union_member(part: str | int) -> bool:
    return isinstance(part, str) and _UNION_MEMBER.fullmatch(part) is not None


def _too_large(limit_mb: int) -> HTTPException:
    return HTTPException(413, f"the request body is larger than {limit_mb} MB (--max-body-mb)")
