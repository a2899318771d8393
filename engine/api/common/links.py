"""Signed links, which the SDK fetches without its key. A link stands for its holder's key, for one file and a while."""

import hmac
import math
import time

import msgspec
from fastapi import HTTPException
from pydantic import BaseModel


class Link(BaseModel, extra="forbid"):
    """A link's query."""

    user: str
    path: str  # of the checkpoint, or the id of an upload
    expires: int
    signature: str

    @classmethod
    def signed(cls, secret: bytes, file: str, user: str, path: str, lifetime_s: float) -> "Link":
        expires = math.ceil(time.time() + lifetime_s)
        return cls(user=user, path=path, expires=expires, signature=_signature(secret, file, user, path, expires))

    def verify(self, secret: bytes, file: str) -> None:
        expected = _signature(secret, file, self.user, self.path, self.expires)
        if not hmac.compare_digest(self.signature.encode(), expected.encode()):
            raise HTTPException(403, "this link was not made by this server, has been changed, or its key was revoked")
        if time.time() > self.expires:
            raise HTTPException(403, "this link has expired; ask for a new one")


def _signature(secret: bytes, file: str, user: str, path: str, expires: int) -> str:
    return hmac.new(secret, msgspec.json.encode((file, user, path, str(expires))), "sha256").hexdigest()
