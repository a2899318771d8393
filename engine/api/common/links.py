"""Signs and verifies the links that the SDK fetches without its key.

A link stands for its holder's key, for one file and until it expires.
"""

import hmac
import math
import time
from typing import Self

import msgspec
from fastapi import HTTPException, Request
from pydantic import BaseModel


class SignedLink(BaseModel, extra="forbid"):
    """The query of a signed link."""

    user: str
    # This is the path of a checkpoint, or the id of an upload.
    path: str
    expires: int
    signature: str

    @classmethod
    def signed(cls, secret: bytes, file: str, user: str, path: str, lifetime_s: float) -> Self:
        expires = math.ceil(time.time() + lifetime_s)
        return cls(user=user, path=path, expires=expires, signature=_signature(secret, file, user, path, expires))

    def url(self, request: Request, route: str, file: str) -> str:
        """Returns the link to a file of the route with that name, under the host name that the client called."""
        return str(request.url_for(route, file=file).include_query_params(**self.model_dump()))

    def verify(self, secret: bytes, file: str) -> None:
        expected = _signature(secret, file, self.user, self.path, self.expires)
        if not hmac.compare_digest(self.signature.encode(), expected.encode()):
            raise HTTPException(403, "this link was not made by this server, has been changed, or its key was revoked")
        if time.time() > self.expires:
            raise HTTPException(403, "this link has expired; ask for a new one")


def _signature(secret: bytes, file: str, user: str, path: str, expires: int) -> str:
    return hmac.new(secret, msgspec.json.encode((file, user, path, str(expires))), "sha256").hexdigest()
